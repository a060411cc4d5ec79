"""The extension in its process: what an import loads, the instruction set, and the heap."""

import ctypes
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kge_kernels import cpu, ops
from tests.support.op_oracle import loss_sum

SCORE_AND_REPORT = """
import sys, torch, kge_kernels as kk
model = kk.models.NTN(num_entities=5, num_relations=2, embedding_dim=3)
triples = torch.tensor([[0, 1, 2]])
(model.score_hrt(triples) + model.score_t(triples[:, :2])).sum().backward()
kk.evaluate(model, triples)
print(kk.cpu.instruction_set(), *(name for name in ("triton", "pykeen") if name in sys.modules))
"""


def python(code, isa):
    environment = {key: value for key, value in os.environ.items() if key != "KGE_KERNELS_ISA"}
    return subprocess.run(
        [sys.executable, "-c", code],
        env=environment | ({"KGE_KERNELS_ISA": isa} if isa else {}),
        cwd=Path(cpu.__file__).parents[2],
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("isa", [None, "baseline"])
def test_the_cpu_path_picks_its_kernels_and_imports_neither_triton_nor_pykeen(isa):
    process = python(SCORE_AND_REPORT, isa)
    assert process.stdout.split() == [isa or cpu.instruction_sets()[0]], process.stderr


def test_a_bad_instruction_set_fails_the_import():
    process = python("import kge_kernels", "avx1024")
    assert process.returncode == 1
    assert all(word in process.stderr for word in ("KGE_KERNELS_ISA", "avx1024", "baseline"))


def test_instruction_sets_are_listed_best_first():
    assert cpu.instruction_sets() == ["avx512", "avx2", "baseline"][-len(cpu.instruction_sets()) :]


def test_the_instruction_set_can_be_changed(cpp_device, request):
    chosen = request.node.callspec.params["cpp_device"]
    assert cpu.instruction_set() == chosen
    with pytest.raises((RuntimeError, ValueError), match="avx1024"):
        cpu.use_instruction_set("avx1024")
    assert cpu.instruction_set() == chosen


def test_a_missing_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "kge_kernels._C", None)
    with pytest.raises(ImportError, match=r"extension is missing.*pip install"):
        runpy.run_path(cpu.__file__, run_name=f"{cpu.__name__}.__init__")


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc's heap statistics")
def test_calls_leak_no_memory():
    """Even a few bytes a call keep the allocator from reusing the tensors that were freed around them."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = type("Heap", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    table, ids = torch.randn(4, 6, requires_grad=True), torch.arange(4)
    spans, form = torch.stack([ids, ids + 1], 1), ops.Form("distance", "norm", 2.0)

    def bytes_in_use_after(calls):
        for _ in range(calls):
            queries = ops.fold([table], [ids], "row")
            scores = ops.paired([table], [table], None, [ids], ids, "row", *form)
            (scores.sum() + loss_sum(queries, [table], None, *form, spans, ids, "softmax", 1, 0)).backward()
        return mallinfo2().sizes[7]

    before = bytes_in_use_after(100)
    assert bytes_in_use_after(1000) - before < 16 * 1000
