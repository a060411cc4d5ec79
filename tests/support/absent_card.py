"""Compile the kernels that an op would launch on a card that is not there.

A worker process, away from the interpreter, calls the ops on CPU tensors. Its Triton driver names the card,
and each launch only compiles.
"""

import contextlib
import functools
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from kge_kernels.ops import Form, library
from kge_kernels.ops.checks import COMPUTE_DTYPES
from kge_kernels.ops.sampled_loss import sampled_loss
from kge_kernels.ops.updates import constrain_rows, update_rows
from tests.support import op_cases as cases
from tests.support.op_cases import DOT, Size
from tests.support.op_oracle import outcome

triton = pytest.importorskip("triton")

#: A batch that takes the largest tiles, with rows that load as vectors, and one query with rows that do not.
BATCH, SINGLE = Size(300, 200, 200), Size(1, 1, 51)


class Case(NamedTuple):
    op: str
    form: Form = DOT
    size: Size = BATCH
    dtype: torch.dtype = torch.float32
    #: A loss's link, a k, a fold program, a rule, ``transpose``, ``tf32`` or ``deterministic``.
    #: With a leading ``+``, the sweep is as if large enough for halves.
    option: str = ""
    #: Leaves out the kernels whose names start otherwise.
    only: str = ""


class Kernel(NamedTuple):
    name: str
    shared_bytes: int
    spills: int
    matrix_instructions: int
    asserts: bool
    contracts_products: bool


def _run(case):
    """Forward and backward."""
    op, _, size, dtype, option, _ = case
    table, ids = torch.ones(size.queries, size.d, dtype=dtype), torch.zeros(size.queries, dtype=torch.int64)
    # Only a single query is filtered, and only a batch names its rows.
    named, sets = (None, [ids.expand(1, 2), ids]) if size == SINGLE else (ids, [None, None])
    if op == "sampled_loss":
        sampled_loss(table, None, ids, ids[:1].repeat(size.d - 1), *sets, option, 1.0, 1.0)
    elif op == "update_rows":
        wide = table.to(COMPUTE_DTYPES[dtype])
        state = {"sgd": [], "adagrad": [wide], "rowwise_adagrad": [wide[:, :1]], "adam": [wide, wide]}[option]
        update_rows(table, state, named, table, option, 0.1, weight_decay=float(named is None))
    elif op == "constrain_rows":
        constrain_rows(table, named, option, case.form.parameter or 2.0)
    else:
        outcome(op, _arguments(case))


def _arguments(case):
    op, form, size, dtype, option, _ = case._replace(option=case.option.removeprefix("+"))
    if op == "propagate":
        widths = size.d, size.d * (5 if option == "blocks" else size.d)
        edge = [torch.tensor(ids) for ids in ([0], [0, 1, 2], [0, 1])]
        tables = [torch.randn(2, width).to(dtype) for width in widths]
        return [*tables, None, *edge, torch.ones(2, dtype=COMPUTE_DTYPES[dtype]), 1]
    split = "last_column" if form.candidate_bias else "whole"
    link = "sigmoid" if option == "sigmoid" else "softmax"
    args = cases.arguments(op, "cpu", form, size, dtype, split, link)
    if form.name == "slices" and op != "paired":
        # With four slices, a query loads as vectors wherever a candidate does.
        args[0] = torch.randn(size.queries, 4 * (size.d + 2)).to(dtype)
    rows, ids = torch.randn(size.candidates, size.d).to(dtype), torch.zeros(size.queries, dtype=torch.int32)
    if option.startswith("row"):
        count = option.split().count("row")
        if op == "fold":
            return [[rows] * count, [ids] * count, option]
        return [[rows] * count, [rows], None, [ids] * count, ids, option, *form]
    if option.isdigit():
        return cases.replace(op, args, k=int(option), floor=torch.zeros((), dtype=COMPUTE_DTYPES[dtype]))
    if op == "relation_matmul":
        return [rows, torch.randn(1, 2 * size.d**2).to(dtype), ids, ids, 1, option == "transpose"]
    return args


def _dump(compiled, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        # It calls nvdisasm, which lies beside it.
        return subprocess.check_output([tool, option, cubin.name], text=True, env={"PATH": str(tool.parent)})


def query_layout(compiled):
    """Of the load of a thin tile's queries: the elements for each thread, and the threads of a warp."""
    text = compiled.asm["ttgir"]
    name = re.search(r"tt.load .*tensor<\d\d+x1x4x!tt.ptr<f32>, (#\w+)>", text)[1]
    return re.search(name + r" = .*sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\]", text).groups()


def epilogue_length(compiled):
    """The instructions from the last matrix instruction to the end of its loop, less a branch that stores."""
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", _dump(compiled, "-sass"))
    first = max(i for i, text in enumerate(code) if "MMA" in text)
    # An instruction takes 16 bytes.
    jumps = [
        (i, int(text.split()[-1], 16) // 16) for i, text in enumerate(code) if "BRA" in text and i > first
    ]
    last = min(i for i, target in jumps if target < first)
    skipped = [target - i for i, target in jumps if i < last and any("STG" in x for x in code[i:target])]
    return last - first - max(skipped, default=0)


@functools.cache
def _inspect(compiled):
    usage = _dump(compiled, "-res-usage")
    ptx = compiled.asm["ptx"]
    return Kernel(
        compiled.name,
        compiled.metadata.shared,
        int(re.search(r"STACK:(\d+)", usage)[1]),
        len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx)),
        "__assertfail" in ptx,
        "contractions._products" in compiled.asm["source"],
    )


@contextlib.contextmanager
def _absent(architecture, multiprocessors, on_launch):
    """The ops take CPU tensors to this card, and call ``on_launch(kernel, arguments, options)`` to launch."""
    from triton.backends.compiler import GPUTarget

    from kge_kernels.gpu import launch

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def run(kernel, *args, grid, warmup, **options):
        on_launch(kernel, args, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", run)
        patch.setitem(library.BACKENDS, "cpu", library.BACKENDS["cuda"])
        patch.setattr(launch, "card", lambda device: launch.Card(architecture, multiprocessors))
        # No kernel has run to fill the ids that this would read.
        patch.setattr(torch.Tensor, "index_add_", lambda self, *_: self)
        yield patch


def compiling(architecture):
    """Each launch only fills Triton's cache."""
    run = triton.JITFunction.run
    return _absent(
        architecture, 132, lambda kernel, args, options: run(kernel, *args, grid=None, warmup=True, **options)
    )


@contextlib.contextmanager
def _card(case, architecture, on_launch):
    """In the worker: the absent card, with the case's settings."""

    def chosen(kernel, args, options):
        if kernel.__name__.startswith(case.only):
            on_launch(kernel, args, options)

    torch.set_float32_matmul_precision("high" if case.option.endswith("tf32") else "highest")
    torch.use_deterministic_algorithms(case.option == "deterministic")
    with _absent(architecture, 1, chosen) as patch:
        if case.option.startswith("+"):
            patch.setattr("kge_kernels.gpu.sweep_plan.HALVES_WORK", 0)
        yield patch


def compile_case(case, architecture, describe=None):
    """Run the case forward and backward, and describe each kernel that it would launch."""
    kernels, run = {}, triton.JITFunction.run

    def only_compile(kernel, args, options):
        compiled = run(kernel, *args, grid=None, warmup=True, **options)
        kernels[compiled.hash] = compiled

    with _card(case, architecture, only_compile):
        _run(case)
    return [(describe or _inspect)(compiled) for compiled in kernels.values()]


def _entries(table):
    return {(kind, tile) for kind, tiles in table.items() for tile in tiles}


def entries_left_out(some_cases, architecture):
    """Those of this card's launch tables with which none of the cases launches a kernel. Compiles nothing."""
    from kge_kernels.gpu import launch

    own, chosen = launch.table_for(architecture), {}
    left = _entries(own) | (_entries(launch.FLOAT64_TILES) - _entries(launch.TILES))
    choose_tile, launch_kernel, launching = launch.choose_tile, launch.launch, []

    def shape(tile):
        # A plan may change the rest.
        return tile.rows, tile.others, tile.warps

    def choose(kind, *args):
        tile = choose_tile(kind, *args)
        chosen[shape(tile)] = kind, tile
        return tile

    def start(kernel, programs, tile, *args, **options):
        # Some kernels have one tile for every card, and do not choose.
        fixed = [(kind, tile) for kind, tiles in own.items() if len(tiles) == 1 and tiles[0] is tile]
        launching[:] = fixed or [chosen[shape(tile)]]
        launch_kernel(kernel, programs, tile, *args, **options)

    for case in some_cases:
        with _card(case, architecture, lambda *_: left.difference_update(launching)) as patch:
            for module in [
                module for name, module in sys.modules.items() if name.startswith(launch.__package__)
            ]:
                for name, old, new in (
                    ("choose_tile", choose_tile, choose),
                    ("launch", launch_kernel, start),
                ):
                    if vars(module).get(name) is old:
                        patch.setattr(module, name, new)
            _run(case)
    return left


def redundant_cases(some_cases, architecture):
    """Those that launch only the very kernels of earlier ones. Compiles nothing."""
    seen, redundant = set(), []

    def note(kernel, args, options):
        bind = kernel.device_caches[architecture][-1]
        seen.add(repr((kernel.__name__, bind(*args, **options)[1:])))

    for case in some_cases:
        before = len(seen)
        with _card(case, architecture, note):
            _run(case)
        redundant += [case] * (len(seen) == before)
    return redundant
