"""With no GPU: the kernels that each op launches compile, fit the card, and use its tensor cores.

A worker process, away from the interpreter, calls the ops on CPU tensors. Its Triton driver names a card that
is not there, and each launch only compiles.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import math
import multiprocessing
import re
import subprocess
import sys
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
#: A batch that takes the largest tiles, with rows that load as vectors, and one query with rows that do not.
BATCH, SINGLE = Size(300, 200, 200), Size(1, 1, 51)
#: For the tiles in between: those of 16 or 32 rows, of 128, and of 256.
SOME, MANY, MORE = (BATCH._replace(queries=count) for count in (20, 100, 200))
RAGGED = BATCH._replace(d=51)


class Case(NamedTuple):
    op: str
    form: Form = DOT
    size: Size = BATCH
    dtype: torch.dtype = torch.float32
    #: A loss's link, a k, a fold program, ``transpose``, ``tf32`` or ``deterministic``.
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
    stores_planes: bool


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


@functools.cache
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


@contextlib.contextmanager
def _card(case, architecture, on_launch):
    """In the worker: the ops see this card, and call ``on_launch(kernel, arguments, options)`` to launch."""
    from triton.backends.compiler import GPUTarget

    from kge_kernels.gpu import launch

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)

    def run(kernel, *args, grid, warmup, **options):
        if kernel.__name__.startswith(case.only):
            on_launch(kernel, args, options)

    torch.set_float32_matmul_precision("high" if case.option.endswith("tf32") else "highest")
    torch.use_deterministic_algorithms(case.option == "deterministic")
    # These plans hold the tiles of the last card.
    for module in ("fold", "paired"):
        sys.modules[f"kge_kernels.gpu.{module}"]._plan.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", run)
        patch.setitem(library.BACKENDS, "cpu", library.BACKENDS["cuda"])
        if case.option.startswith("+"):
            patch.setattr("kge_kernels.gpu.sweep_plan.HALVES_WORK", 0)
        patch.setattr(launch, "_before_hopper", lambda: architecture < 90)
        # No kernel has run to fill the ids that this would read.
        patch.setattr(torch.Tensor, "index_add_", lambda self, *_: self)
        yield patch


def compile_case(case, architecture):
    """Run the case forward and backward, and describe each kernel that it would launch."""
    kernels, run = {}, triton.JITFunction.run

    def only_compile(kernel, args, options):
        compiled = run(kernel, *args, grid=None, warmup=True, **options)
        kernels[compiled.hash] = compiled

    with _card(case, architecture, only_compile):
        outcome(case.op, _arguments(case))
    return [_inspect(compiled) for compiled in kernels.values()]


def _entries(table):
    return {(kind, tile) for kind, tiles in table.items() for tile in tiles}


def entries_left_out(some_cases, architecture):
    """Those of this card's launch tables with which none of the cases launches a kernel. Compiles nothing."""
    from kge_kernels.gpu import launch

    own, chosen = launch.TILES if architecture >= 90 else launch.AMPERE_TILES, {}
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
            outcome(case.op, _arguments(case))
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
            outcome(case.op, _arguments(case))
        redundant += [case] * (len(seen) == before)
    return redundant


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
    *(Form(name, *norm) for name in cases.DISTANCES for norm in [("power", 1.5), ("norm", math.inf)]),
    *(Form(name, activation, 0.1) for name in ("slices", "hidden") for activation in ACTIVATIONS),
    *(Form(name, "norm", p) for name in cases.PIECEWISE for p in (1.0, 2.0, 1.5, math.inf)),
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

SCALED, COMPLEX = Form("scaled_distance", "norm", 2.0), Form("complex_distance", "norm", 1.0)
HYPERPLANE, DYNAMIC = PROJECTED


def _spread(sizes, *some_cases):
    """Each size on each card, which reaches a row of the launch table. The cases take turns."""
    places = itertools.product(sizes, SHARED_BYTES)
    assert len(some_cases) <= len(sizes) * len(SHARED_BYTES)
    return [
        (case._replace(size=size), card) for (size, card), case in zip(places, itertools.cycle(some_cases))
    ]


def _rank(form, **fields):
    return Case("sweep_rank", form, **fields)


#: Every entry of the launch tables on every card; and every kernel, form, step and reduction on some card.
SAMPLE = [
    # Sweeps of halves.
    *_spread([BATCH], _rank(DOT, option="+")),
    (_rank(DOT, size=RAGGED, dtype=BF16, option="+"), 90),
    *_spread([BATCH], Case("sweep", BIASED, option="+"), _rank(SLICES, option="+")),
    *_spread(
        [BATCH],
        _rank(L2, option="+"),
        Case("sweep_loss", L2, option="+sigmoid"),
        _rank(HYPERPLANE, option="+"),
    ),
    *_spread(
        [BATCH],
        Case("sweep_topk", L2, option="+32"),
        _rank(DYNAMIC, option="+"),
        Case("sweep_loss", SLICES, option="+softmax"),
    ),
    (_rank(BIASED, option="+"), 90),
    # Other sweeps on tensor cores.
    (_rank(BIASED), 90),
    *_spread([BATCH, SOME], _rank(DOT)),
    *_spread([BATCH, SOME], _rank(SLICES), _rank(L2)),
    (Case("sweep", COMPLEX._replace(parameter=2.0), only="sweep"), 90),
    (_rank(DOT, size=SOME, option="tf32"), 90),
    *_spread([BATCH], Case("sweep_loss", L2, option="sigmoid"), Case("sweep_topk", DOT, option="32")),
    *_spread([SOME], Case("sweep_topk", DOT, option="100")),
    *_spread([SINGLE], Case("sweep_topk", SLICES, dtype=F16, option="10"), _rank(SLICES)),
    # Elementwise sweeps.
    *_spread([BATCH, MORE, MANY, SOME, SINGLE], _rank(L1)),
    *_spread([BATCH], Case("sweep", L1), Case("sweep", L1, dtype=BF16, option="deterministic")),
    *_spread([MANY, SOME, SINGLE], Case("sweep", L1, only="sweep")),
    *_spread([BATCH, MANY, SOME, SINGLE], _rank(SCALED), _rank(HIDDEN), _rank(COMPLEX), _rank(HIDDEN)),
    *_spread([BATCH], Case("sweep", FILTERS), Case("sweep", cases.TORUS), Case("sweep", cases.BOX)),
    *_spread([SOME], _rank(LIKELIHOOD), _rank(Form("hidden", "gelu")), _rank(HYPERPLANE)),
    *_spread(
        [SINGLE],
        _rank(Form("scaled_complex_distance", "norm", 2.0)),
        _rank(KL),
        Case("sweep", DYNAMIC._replace(parameter=1.0)),
    ),
    *_spread(
        [BATCH, SINGLE], _rank(GIVEN), Case("sweep_loss", GIVEN), Case("sweep_topk", GIVEN, option="10")
    ),
    *_spread([BATCH, SOME, SINGLE], Case("sweep_topk", L1, option="32")),
    # Sweeps in float64.
    *_spread([SINGLE], Case("sweep_topk", L1, dtype=F64, option="32")),
    *_spread([BATCH], Case("sweep", L2, dtype=F64)),
    *_spread([RAGGED], _rank(L2, dtype=F64)),
    *_spread([BATCH], _rank(DOT, dtype=F64)),
    *_spread([SINGLE], Case("sweep", L1, dtype=F64)),
    *_spread([SINGLE], _rank(L1, dtype=F64)),
    *_spread([SINGLE], _rank(HIDDEN, dtype=F64)),
    *_spread([SINGLE], _rank(GIVEN, dtype=F64)),
    *_spread([BATCH], Case("sweep", cases.TORUS, dtype=F64), Case("sweep_loss", KL, dtype=F64)),
    # Pairs and folds.
    *_spread([BATCH], *(Case("paired", form) for form in (BIASED, SLICES, KL))),
    *_spread(
        [BATCH],
        *(Case("paired", form) for form in (cases.TORUS, cases.BOX, HYPERPLANE._replace(parameter=math.inf))),
    ),
    *_spread([BATCH], Case("paired", FILTERS, only="filter"), Case("paired", FILTERS)),
    *_spread(
        [BATCH, SINGLE], Case("paired", DOT, dtype=F64), Case("paired", L2, dtype=F64, option="deterministic")
    ),
    *_spread([BATCH._replace(d=333)], Case("paired", DYNAMIC._replace(parameter=1.5), dtype=BF16)),
    *_spread([RAGGED], Case("paired", cases.TORUS, dtype=F64)),
    (Case("paired", COMPLEX, dtype=BF16, option=ROTATION), 90),
    (Case("paired", size=SINGLE, option="row row multiply row multiply"), 90),
    *((Case("fold", option=program), card) for program, card in zip(FOLDS, itertools.cycle(SHARED_BYTES))),
    # Products by relation.
    *_spread([BATCH], Case("relation_matmul")),
    *_spread(
        [SOME, BATCH._replace(queries=1), RAGGED, SINGLE],
        Case("relation_matmul", dtype=BF16, option="transpose", only="relation_matmul"),
    ),
    *_spread([BATCH, SINGLE], Case("relation_matmul", dtype=F64)),
    (Case("propagate", option="deterministic"), 80),
    (Case("propagate", dtype=BF16, option="blocks"), 86),
    (Case("propagate", size=SINGLE, dtype=F64, option="blocks"), 90),
]


def _product(size, dtype):
    """Every case that compiles to a kernel of its own."""
    # Given scores have the compute dtype. float64 has no halves or TF32, nor has a projection in a loss.
    forms = VARIANTS + [GIVEN] * (dtype != BF16)
    yield from ((*reduction, form) for reduction in REDUCTIONS for form in forms)
    for op, option in REDUCTIONS if size != SINGLE and dtype != F64 else ():
        yield from ((op, "+" + option, form) for form in [DOT, L2, SLICES, *PROJECTED * (op != "sweep_loss")])
    yield from (("paired", option, form) for option in ("", "deterministic") for form in VARIANTS)
    yield from (("fold", program, DOT) for program in (FOLDS[1:-1] if size.d % 2 else FOLDS))
    yield from (("relation_matmul", option, DOT) for option in ["", "transpose"] + ["tf32"] * (dtype != F64))


SHAPES = [(BATCH, torch.float32), (SINGLE, torch.float32), (RAGGED, BF16), (BATCH, F64)]
PRODUCT = [Case(op, form, *shape, option) for shape in SHAPES for op, option, form in _product(*shape)]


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
    _parameters(SAMPLE)
    + _parameters(
        (pair for pair in itertools.product(PRODUCT, SHARED_BYTES) if pair not in SAMPLE),
        pytest.mark.exhaustive,
    ),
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
    if case.op not in ("sweep", "propagate") and not case.only:
        assert any(kernel.asserts for kernel in kernels), "no kernel checks the ids"


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_the_sample_reaches_every_entry_of_the_launch_tables(worker, architecture):
    own = [case for case, card in SAMPLE if card == architecture]
    assert not worker.submit(entries_left_out, own, architecture).result()
    gaps = worker.submit(
        entries_left_out, [case for case in own if case.op != "paired"], architecture
    ).result()
    assert "candidates" in dict(gaps)


@pytest.mark.exhaustive
def test_each_case_of_the_product_has_a_kernel_of_its_own(worker):
    assert not worker.submit(redundant_cases, PRODUCT, 90).result()


@pytest.mark.parametrize("halves", ["", "+"])
def test_float32_takes_three_products_unless_tf32_is_allowed(worker, halves):
    def matrix_instructions(option):
        # A single step of the loop, which the compiler cannot unroll differently.
        case = Case("sweep_rank", size=BATCH._replace(d=16), option=halves + option)
        return sum(kernel.matrix_instructions for kernel in worker.submit(compile_case, case, 80).result())

    assert matrix_instructions("") == 3 * matrix_instructions("tf32") > 0
