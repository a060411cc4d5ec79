"""With no GPU: the kernels that each op launches compile, fit the card, and use its tensor cores."""

import itertools
import math

import pytest
import torch

from kge_kernels.definitions.forms import ACTIVATIONS
from kge_kernels.ops import Form
from tests.support import op_cases as cases
from tests.support.absent_card import (
    BATCH,
    SINGLE,
    Case,
    compile_case,
    entries_left_out,
    epilogue_length,
    query_layout,
    redundant_cases,
)
from tests.support.op_cases import DOT, FILTERS, GIVEN, HIDDEN, KL, L1, L2, LIKELIHOOD, SLICES

#: The most shared memory that one block may use.
SHARED_BYTES = {
    card: 1024 * size for card, size in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
#: The other cards take the tiles of sm_86, or nearly.
CARDS, OTHER_CARDS = (80, 86, 90), (75, 89, 100, 120)
#: For the tiles in between: those of 16 or 32 rows, of 128, and of 256.
SOME, MANY, MORE = (BATCH._replace(queries=count) for count in (20, 100, 200))
RAGGED = BATCH._replace(d=51)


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


PROJECTING = [
    Form("activated_dot", "tanh", query_bias=True),
    Form("clamped_distance:1.0", "power", 1.0),
    Form("matrix_distance", "norm", 1.0),
    Form("layer_hidden", "relu"),
]


def _spread(sizes, *some_cases):
    """Each size on each card, which reaches a row of the launch table. The cases take turns."""
    places = itertools.product(sizes, CARDS)
    assert len(some_cases) <= len(sizes) * len(CARDS)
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
    *_spread([BATCH], Case("sweep", BIASED, option="+"), Case("sweep", DOT, option="+", only="sweep")),
    *_spread([BATCH], _rank(SLICES, option="+")),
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
    *_spread([BATCH], Case("sweep", HYPERPLANE, option="+"), Case("sweep", DYNAMIC, option="+")),
    (Case("sweep", DYNAMIC, option="+"), 90),
    # Other sweeps on tensor cores.
    (_rank(BIASED), 90),
    *_spread([BATCH, SOME], _rank(DOT)),
    *_spread([BATCH, SOME], _rank(SLICES), _rank(L2)),
    (Case("sweep", COMPLEX._replace(parameter=2.0), only="sweep"), 90),
    (_rank(DOT, size=SOME, option="tf32"), 90),
    *_spread([BATCH], Case("sweep_loss", L2, option="sigmoid")),
    *_spread([SOME], Case("sweep", SLICES, only="sweep")),
    *_spread([BATCH], Case("sweep_topk", DOT, option="32")),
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
    # Sweeps that project their candidates.
    *_spread(
        [SOME._replace(d=d) for d in (125, 197, 397)],
        *(Case("sweep", form, only="projecting") for form in PROJECTING[:-1]),
    ),
    *_spread([SOME], _rank(PROJECTING[-1], only="projecting")),
    # Sweeps in float64.
    *_spread([RAGGED], Case("sweep", PROJECTING[1], dtype=F64, only="projecting")),
    *_spread([SINGLE], Case("sweep_topk", L1, dtype=F64, option="32")),
    *_spread([BATCH], Case("sweep", L2, dtype=F64)),
    *_spread([RAGGED], _rank(L2, dtype=F64)),
    *_spread([BATCH], _rank(DOT, dtype=F64)),
    *_spread([BATCH], Case("sweep_topk", DOT, dtype=F64, option="32")),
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
    *((Case("fold", option=program), card) for program, card in zip(FOLDS, itertools.cycle(CARDS))),
    (Case("fold", size=BATCH._replace(d=2), option="row row dropout:0.9"), 90),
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
    # Sampled losses, optimisers and constraints.
    *_spread(
        [SINGLE, BATCH],
        Case("sampled_loss", option="softmax"),
        Case("sampled_loss", dtype=F64, option="adversarial"),
        Case("sampled_loss", option="margin"),
        Case("sampled_loss", option="adversarial"),
    ),
    *_spread(
        [BATCH, RAGGED, SINGLE],
        Case("update_rows", option="adagrad"),
        Case("update_rows", dtype=BF16, option="rowwise_adagrad"),
        Case("update_rows", dtype=F64, option="adam"),
        Case("update_rows", dtype=F16, option="sgd"),
    ),
    *_spread(
        [BATCH, BATCH._replace(d=50)],
        Case("constrain_rows", option="unit_norm"),
        Case("constrain_rows", dtype=BF16, option="unit_modulus"),
        Case("constrain_rows", L2._replace(parameter=1.5), dtype=F64, option="clamp_norm"),
        Case("constrain_rows", L2._replace(parameter=math.inf), option="clamp_norm"),
        Case("constrain_rows", option="clamp"),
    ),
]


ON_OTHER_CARDS = [(case, other) for case, card in SAMPLE if card == 86 for other in OTHER_CARDS]


def _product(size, dtype):
    """Every case that compiles to a kernel of its own."""
    # Given scores have the compute dtype. float64 has no halves or TF32.
    forms = VARIANTS + [GIVEN] * (dtype != BF16)
    yield from ((*reduction, form) for reduction in REDUCTIONS for form in forms)
    for op, option in REDUCTIONS if size != SINGLE and dtype != F64 else ():
        yield from ((op, "+" + option, form) for form in [DOT, L2, SLICES, *PROJECTED])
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
            return case.option.startswith("+") and case.size.queries >= 96
        return (form.name == "dot" or is_l2) and case.size.queries > 2
    if kernel.name == "projecting_kernel":
        return form.name != "activated_dot"
    if kernel.name == "contract_kernel":
        return kernel.contracts_products
    return kernel.name in ("relation_matmul_kernel", "relation_outer_kernel")


@pytest.mark.parametrize(
    ("case", "architecture"),
    _parameters(SAMPLE + ON_OTHER_CARDS[::21])
    + _parameters((pair for i, pair in enumerate(ON_OTHER_CARDS) if i % 21), pytest.mark.exhaustive)
    + _parameters(
        (pair for pair in itertools.product(PRODUCT, CARDS) if pair not in SAMPLE),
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
        if case.dtype != F64 and architecture >= 80:
            assert (kernel.matrix_instructions > 0) == _on_tensor_cores(case, kernel), kernel
    if case.op == "sweep" and case.form in PROJECTED and case.option == "+":
        assert any(kernel.contracts_products for kernel in kernels)
    if case.op == "sweep_rank" and not case.only:
        sweeps = [kernel for kernel in kernels if kernel.name == "sweep_kernel"]
        assert len(sweeps) == 1, "targets and candidates must be scored by the same code"
    reads_no_ids = case.op in ("sampled_loss", "update_rows") and (case.size == SINGLE) == ("rows" in case.op)
    if case.op not in ("sweep", "propagate") and not (case.only or reads_no_ids):
        assert any(kernel.asserts for kernel in kernels), "no kernel checks the ids"


@pytest.mark.parametrize("architecture", CARDS)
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
        # A single step of the loop, which the compiler cannot unroll differently. Ranks would change tiles.
        case = Case("sweep", size=BATCH._replace(d=16), option=halves + option, only="sweep")
        return sum(kernel.matrix_instructions for kernel in worker.submit(compile_case, case, 80).result())

    assert matrix_instructions("") == 3 * matrix_instructions("tf32") > 0


def test_filtered_dot_ranks_take_few_instructions_after_their_products(worker):
    from kge_kernels.gpu.launch import TILES

    (tile,), case = TILES["sweep halves rank"], _rank(DOT, option="+", only="sweep")
    (length,) = worker.submit(compile_case, case, 90, epilogue_length).result()
    assert 8 < length / (tile.rows * tile.others / (32 * tile.warps)) <= 15


def test_a_warp_loads_its_queries_from_one_stretch_of_memory(worker):
    """Threads take neighbouring rows, and four columns each. In a band those follow each other."""
    layouts = worker.submit(compile_case, _rank(L1, only="sweep"), 90, query_layout).result()
    assert layouts == [("1, 1, 4", "32, 1, 1")]
