"""With no GPU: the kernels that each op launches compile, fit the card, and use its tensor cores.

A worker process, away from the interpreter, calls the ops on CPU tensors. Its Triton driver names a card that
is not there, and each launch only compiles.
"""

import concurrent.futures
import itertools
import multiprocessing
import re
import subprocess
import tempfile
import types
from typing import NamedTuple

import pytest
import torch

from kge_kernels.ops import Form, library
from kge_kernels.ops.checks import COMPUTE_DTYPES
from kge_kernels.ops.forms import ACTIVATIONS
from tests import op_cases as cases
from tests.op_cases import DOT, FILTERS, GIVEN, HIDDEN, KL, L1, L2, LIKELIHOOD, SLICES, Size
from tests.op_oracle import outcome

triton = pytest.importorskip("triton")

#: The most shared memory that one block may use.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
#: A batch that takes the large tiles, with rows that load as vectors, and one query with rows that do not.
BATCH, SINGLE = Size(300, 200, 200), Size(1, 1, 51)
#: For the tiles in between.
SOME, MORE = Size(20, 200, 200), Size(200, 200, 200)


class Case(NamedTuple):
    op: str
    form: Form = DOT
    size: Size = BATCH
    dtype: torch.dtype = torch.float32
    #: A loss's link, a k, a fold program, ``transpose``, ``tf32`` or ``deterministic``.
    #: With a leading ``+``, the sweep is as if large enough for halves.
    option: str = ""


class Kernel(NamedTuple):
    name: str
    shared_bytes: int
    spills: int
    matrix_instructions: int
    asserts: bool
    stores_planes: bool


def _arguments(case):
    op, form, size, dtype, option = case._replace(option=case.option.removeprefix("+"))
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


def _inspect(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = compiled.asm["ptx"]
    return Kernel(
        compiled.name,
        compiled.metadata.shared,
        int(re.search(r"STACK:(\d+)", usage)[1]),
        len(re.findall(r"\bw?g?mma\.(?:sync|mma_async)", ptx)),
        "__assertfail" in ptx,
        "store_planes" in compiled.asm["source"],
    )


def compile_case(case, architecture):
    """In the worker: run the case forward and backward, and describe each kernel that it would launch."""
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels, run = {}, triton.JITFunction.run

    def only_compile(self, *args, warmup, **options):
        compiled = run(self, *args, warmup=True, **options)
        kernels[compiled.hash] = compiled

    torch.set_float32_matmul_precision("high" if case.option.endswith("tf32") else "highest")
    torch.use_deterministic_algorithms(case.option == "deterministic")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", only_compile)
        patch.setitem(library.BACKENDS, "cpu", library.BACKENDS["cuda"])
        if case.option.startswith("+"):
            patch.setattr("kge_kernels.gpu.sweep_plan.HALVES_WORK", 0)
        patch.setattr("kge_kernels.gpu.launch._before_hopper", lambda: architecture < 90)
        # No kernel has run to fill the ids that this would read.
        patch.setattr(torch.Tensor, "index_add_", lambda self, *_: self)
        outcome(case.op, _arguments(case))
    return [_inspect(compiled) for compiled in kernels.values()]


@pytest.fixture(scope="module")
def worker():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield pool


BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
BIASED = DOT._replace(query_bias=True, candidate_bias=True)
PROJECTED = [Form(name, "norm", 2.0) for name in ("hyperplane_distance", "dynamic_distance")]
ROTATION = "row row unit conjugate complex_multiply"
FOLDS = [
    ROTATION,
    "row row subtract row row multiply precision",
    "row normalize row clamp_norm:3:1 add",
    "row row hyperplane row row row dynamic clamp_norm:inf:1",
    "row row quaternion_multiply",
]
#: One of each variant that compiles to different code.
VARIANTS = [
    BIASED,
    *(Form(name, "norm", p) for name in cases.DISTANCES for p in (1.0, 2.0)),
    *(Form(name, *norm) for name in cases.DISTANCES for norm in [("power", 1.5), ("norm", float("inf"))]),
    *(Form(name, activation, 0.1) for name in ("slices", "hidden") for activation in ACTIVATIONS),
    *(Form(name, "norm", p) for name in cases.PIECEWISE for p in (1.0, 2.0, 1.5, float("inf"))),
    KL,
    LIKELIHOOD,
    FILTERS,
]
REDUCTIONS = [
    ("sweep", ""),
    ("sweep_rank", ""),
    ("sweep_topk", "32"),
    ("sweep_topk", "100"),
    ("sweep_loss", "softmax"),
    ("sweep_loss", "sigmoid"),
]

#: Every kernel, form, step, reduction and tile, on the architectures in turn.
SAMPLE = [
    *(
        Case(op, form, option=option)
        for (op, option), form in zip(REDUCTIONS, [BIASED, L2, DOT, L1, SLICES, L2], strict=True)
    ),
    *(Case("sweep_rank", form) for form in [DOT, SLICES, *cases.FORMS[3:8], HIDDEN, KL, LIKELIHOOD]),
    Case("sweep", L1, dtype=BF16, option="deterministic"),
    Case("sweep", FILTERS),
    Case("sweep", Form("dynamic_distance", "norm", 1.0), SINGLE),
    Case("sweep_loss", GIVEN),
    Case("sweep_loss", L2, SINGLE, F64),
    Case("sweep_topk", SLICES, SINGLE, F16, "10"),
    Case("sweep_topk", DOT, SINGLE, option="100"),
    Case("sweep_loss", GIVEN, SINGLE),
    Case("sweep_loss", KL, dtype=F64),
    Case("sweep_rank", Form("complex_distance", "norm", 1.0), SINGLE),
    Case("sweep_rank", Form("distance", "norm", 1.5), dtype=F64),
    Case("sweep_rank", Form("hidden", "gelu")),
    Case("sweep_rank", DOT, option="tf32"),
    *(
        Case(op, form, option="+" + option)
        for (op, option), form in zip(REDUCTIONS, [BIASED, DOT, L2, DOT, SLICES, L2], strict=True)
    ),
    *(Case("sweep_rank", form, option="+") for form in [L2, SLICES, *PROJECTED]),
    Case("sweep_rank", DOT, BATCH._replace(d=51), BF16, "+"),
    *(Case("sweep_rank", form, size) for size in (SOME, MORE) for form in (L1, L2)),
    *(
        Case("paired", form)
        for form in [BIASED, SLICES, KL, FILTERS, Form("hyperplane_distance", "norm", float("inf"))]
    ),
    Case("paired", Form("complex_distance", "norm", 1.0), dtype=BF16, option=ROTATION),
    Case("paired", L2, SINGLE, F64, "deterministic"),
    *(Case("fold", option=program) for program in FOLDS),
    Case("relation_matmul"),
    Case("relation_matmul", size=SINGLE, dtype=BF16, option="transpose"),
    Case("relation_matmul", dtype=F64),
    Case("propagate", option="deterministic"),
    Case("propagate", dtype=BF16, option="blocks"),
    Case("propagate", size=SINGLE, dtype=F64, option="blocks"),
    *(Case(op, form) for op in ("sweep", "paired") for form in (cases.TORUS, cases.BOX)),
]
SHAPES = [(BATCH, torch.float32), (SINGLE, torch.float32), (BATCH._replace(d=51), BF16), (BATCH, F64)]
PRODUCT = [
    Case(op, form, size, dtype, option)
    for size, dtype in SHAPES
    for op, option, form in [
        *((*reduction, form) for reduction in REDUCTIONS for form in [*VARIANTS, GIVEN]),
        *((op, "+" + option, form) for op, option in REDUCTIONS for form in [DOT, L2, SLICES, *PROJECTED]),
        *(("paired", option, form) for option in ("", "deterministic") for form in VARIANTS),
        *(("fold", program, DOT) for program in (FOLDS[1:-1] if size.d % 2 else FOLDS)),
        *(("relation_matmul", option, DOT) for option in ("", "transpose", "tf32")),
    ]
]


def _parameters(pairs, *marks):
    return [pytest.param(*pair, marks=marks, id=f"{cases.label(pair[0])}-sm_{pair[1]}") for pair in pairs]


def _on_tensor_cores(case, kernel):
    form = case.form
    is_l2 = form.name in ("distance", "complex_distance") and form.parameter == 2
    if kernel.name == "sweep_kernel":
        if form.name == "slices":
            return True
        if form in PROJECTED:
            halves = case.option.startswith("+") and case.size.queries >= 96
            return halves and case.op != "sweep_loss" and not kernel.stores_planes
        return (form.name == "dot" or is_l2) and case.size.queries > 2
    return kernel.name in ("contract_products_kernel", "relation_matmul_kernel", "relation_outer_kernel")


@pytest.mark.parametrize(
    ("case", "architecture"),
    _parameters(zip(SAMPLE, itertools.cycle(SHARED_BYTES)))
    + _parameters(itertools.product(PRODUCT, SHARED_BYTES), pytest.mark.exhaustive),
)
def test_kernels_compile_and_fit_the_card(worker, case, architecture):
    kernels = worker.submit(compile_case, case, architecture).result()
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[architecture], kernel
        assert kernel.spills == 0, kernel
        # Only some cards have matrix instructions for float64.
        if case.dtype != F64:
            assert (kernel.matrix_instructions > 0) == _on_tensor_cores(case, kernel), kernel
    if case.op == "sweep_rank":
        sweeps = [kernel for kernel in kernels if kernel.name == "sweep_kernel"]
        assert len(sweeps) == 1, "targets and candidates must be scored by the same code"
    if case.op not in ("sweep", "propagate"):
        assert any(kernel.asserts for kernel in kernels), "no kernel checks the ids"


@pytest.mark.parametrize("halves", ["", "+"])
def test_float32_takes_three_products_unless_tf32_is_allowed(worker, halves):
    def matrix_instructions(option):
        # A single step of the loop, which the compiler cannot unroll differently.
        case = Case("sweep_rank", size=BATCH._replace(d=16), option=halves + option)
        return sum(kernel.matrix_instructions for kernel in worker.submit(compile_case, case, 80).result())

    assert matrix_instructions("") == 3 * matrix_instructions("tf32") > 0
