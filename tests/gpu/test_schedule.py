"""The paths that the Triton back end takes only at scale: chunks, large tiles, hubs and ordered sums."""

import dataclasses
import importlib
import math

import pytest
import torch

from kge_kernels.ops import Form
from tests.support.accuracy import assert_accurate
from tests.support.op_cases import (
    BAD_VALUES,
    DOT,
    FILTERS,
    GIVEN,
    HIDDEN,
    KL,
    L1,
    L2,
    LAYOUTS,
    SLICES,
    Size,
    arguments,
    as_sets,
    label,
    random_ids,
    replace,
    scored,
    with_bad_value,
)
from tests.support.op_oracle import OPS, check, check_loss_sum, outcome, sweep, widen

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize(
    "device", ["cuda" if torch.cuda.is_available() else "triton"], indirect=True
)
SE, TRANSR = Form("matrix_distance", "norm", 1.0), Form("clamped_distance:0.9", "norm", 2.0)
PROJE, ERMLPE = Form("activated_dot", "tanh", query_bias=True), Form("layer_hidden", "relu")
BIASED_L2 = L2._replace(query_bias=True, candidate_bias=True)


@pytest.fixture
def small_chunks(device, monkeypatch):
    for name in ("paired", "losses", "projecting", "sweep", "sweep_gradients", "topk"):
        monkeypatch.setattr(
            importlib.import_module(f"kge_kernels.gpu.{name}"),
            "CHUNK_ELEMENTS",
            16 if name == "sweep" else 256,
        )


@pytest.fixture
def halves(device, monkeypatch):
    for name in ("HALVES_QUERIES", "HALVES_WORK"):
        monkeypatch.setattr(f"kge_kernels.gpu.sweep_plan.{name}", 0)


@pytest.fixture(params=[False, True], ids=["atomic", "deterministic"])
def either_order(request, use_deterministic):
    """In deterministic mode torch also fills empty tensors with NaN, which shows what is never written."""
    use_deterministic(request.param)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("sweep", DOT),
        ("sweep", FILTERS),
        ("sweep_loss", BIASED_L2),
        ("sweep_loss", SLICES),
        ("sweep_loss", L1),
        ("paired", FILTERS),
    ],
    ids=label,
)
def test_backward_in_chunks(device, small_chunks, either_order, name, form):
    check(name, arguments(name, device, form, Size(19, 70, 3), split="halves"))


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("form", "fewest"), [(DOT, 1), (L2, 1), (GIVEN, 1), (DOT, 128)], ids=label)
def test_summed_loss_in_chunks(device, small_chunks, either_order, monkeypatch, form, fewest, link):
    """Two queries' scores fit a chunk. Where that is too few, it scores twice."""
    monkeypatch.setattr("kge_kernels.gpu.losses._FEWEST_KEPT", fewest)
    check_loss_sum(arguments("sweep_loss", device, form, Size(5, 70, 3), link=link))


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
def test_loss_of_long_rows_and_strided_sets(device, link):
    *common, spans, members, link, on, off = arguments(
        "sweep_loss", device, GIVEN, Size(4, 4200, 1), link=link
    )
    common[0] += torch.linspace(-30, 30, 4200, device=device)
    args = [*common, LAYOUTS["column_major"](spans), LAYOUTS["every_other"](members), link, on, off]
    check("sweep_loss", args)
    check_loss_sum(args)


@pytest.mark.parametrize(
    ("name", "form", "relations"),
    [
        ("sweep", SE, 3),
        ("sweep", TRANSR, 30),
        ("sweep_loss", TRANSR._replace(query_bias=True), 3),
        ("sweep_loss", PROJE, 30),
        ("sweep_rank", TRANSR, 3),
        ("sweep_topk", ERMLPE, 3),
    ],
    ids=label,
)
def test_projections_in_chunks(device, small_chunks, either_order, monkeypatch, name, form, relations):
    """The slots are relations, of which one is idle, or else queries."""
    monkeypatch.setattr("kge_kernels.gpu.projecting._GRADIENT_ELEMENTS", 1)
    args = arguments(name, device, form, Size(5, 70, 5), split="halves")
    first = len(args[2]) - 5
    args[2] = torch.cat([args[2][:first], args[2][first:].repeat(6, 1)[:relations] * 0.9])
    args[-1] = first + torch.tensor([2, 0, 2, relations - 1, 0], device=device)
    check(name, args)
    if name == "sweep_loss":
        check_loss_sum(args, frozen=(1,))


@pytest.mark.parametrize("form", [SE, TRANSR, PROJE, ERMLPE], ids=label)
def test_equal_rows_tie_after_a_projection(device, form):
    queries, (table,), *rest, relation_ids = scored(form, device, Size(4, 5, 12))
    ids = random_ids(70, 4, device)
    counts, _ = OPS.sweep_rank(queries, [table.repeat(14, 1)], *rest, ids, None, None, 70, relation_ids)
    assert (counts % 14 == torch.tensor([0, 13], device=device)).all()


@pytest.mark.parametrize("width", [130, 300, 513])
def test_projections_of_each_width(device, width):
    queries, table, weights = (
        torch.randn(shape, device=device) for shape in [(2, width), (33, 3), (2, 3 * width)]
    )
    check("sweep", [queries, [table], weights, *TRANSR, torch.tensor([1, 1], device=device)])


@pytest.mark.parametrize("k", [1, 7, 32])
def test_spans_and_stretches_merge_ties_by_id(device, small_chunks, k):
    scores = torch.randint(3, (9, 300), device=device).float().log()
    scores[0], scores[1, 4:] = 0, -math.inf
    left_out = torch.rand(9, 300, device=device) < torch.linspace(0, 1, 9, device=device).unsqueeze(1) ** 0.1
    values, ids, _ = OPS.sweep_topk(scores, [], None, *GIVEN, *as_sets(left_out), None, k)
    keys, order = (-scores).masked_fill(left_out, math.nan).sort(dim=1, stable=True)
    assert torch.equal(ids, order.masked_fill(keys.isnan(), -1)[:, :k])
    assert torch.equal(values, (-keys).masked_fill(keys.isnan(), -math.inf)[:, :k])


@pytest.mark.parametrize("form", [DOT, GIVEN], ids=label)
def test_large_k_in_chunks(device, small_chunks, form):
    check("sweep_topk", replace("sweep_topk", arguments("sweep_topk", device, form, Size(11, 150, 3)), k=40))


@pytest.mark.parametrize("name", ["sweep_rank", "sweep_topk", "sweep_loss"])
@pytest.mark.parametrize("form", [DOT, L2], ids=label)
def test_blocks_of_queries_in_the_large_tile(device, name, form):
    check(name, arguments(name, device, form, Size(139, 141, 3)))


@pytest.mark.parametrize(
    ("name", "form", "d"),
    [
        ("sweep_rank", L1, 8),
        ("sweep_rank", Form("distance", "norm", math.inf), 3),
        ("sweep_topk", Form("scaled_distance", "norm", 2.0), 6),
        ("sweep_loss", Form("complex_distance", "norm", 1.0), 2),
        ("sweep", KL._replace(query_bias=True), 4),
        ("sweep", HIDDEN, 5),
        ("sweep_rank", FILTERS, 4),
        ("sweep_rank", Form("dynamic_distance", "norm", 1.0), 4),
    ],
    ids=label,
)
def test_thin_tiles(device, name, form, d):
    check(name, arguments(name, device, form, Size(139, 37, d)))


def test_a_long_top_k_in_its_thin_tile(device):
    *common, _ = arguments("sweep_topk", device, L1, Size(70, 30, 8))
    check("sweep_topk", [*common, 20])


PROJECTED = [Form("hyperplane_distance", "norm", 2.0), Form("dynamic_distance", "power", 2.0)]


@pytest.mark.parametrize(
    ("name", "form", "dtype"),
    [
        *(("sweep", form, torch.float32) for form in (DOT, SLICES, BIASED_L2, *PROJECTED)),
        *(("sweep_rank", form, torch.bfloat16) for form in (DOT, L2, PROJECTED[0])),
        ("sweep_topk", SLICES, torch.float16),
        ("sweep_loss", L2, torch.float32),
        ("sweep_loss", PROJECTED[0]._replace(query_bias=True, candidate_bias=True), torch.float32),
        ("sweep_loss", PROJECTED[1]._replace(variant="norm"), torch.bfloat16),
    ],
    ids=label,
)
def test_products_of_halves(device, halves, name, form, dtype):
    check(name, arguments(name, device, form, Size(9, 71, 37), dtype, split="halves"))


@pytest.mark.parametrize("name", ["sweep", "sweep_rank", "sweep_topk", "sweep_loss"])
def test_candidates_in_stretches(device, halves, small_chunks, name):
    check(name, arguments(name, device, DOT, Size(9, 150, 3)))


def test_halves_keep_rows_and_elements_of_any_size(device, halves):
    sizes = torch.logspace(-15, 15, 7)[:, None]
    queries, table = torch.randn(7, 40) * sizes, torch.randn(7, 40) * sizes
    # Every term matters, though each row spans seven orders of magnitude.
    columns = torch.logspace(-3.5, 3.5, 40)
    queries, table = queries * columns, table / columns
    scores = OPS.sweep(queries.to(device), [table.to(device)], None, *DOT).cpu()
    scale = (sizes * sizes.T).double()
    assert_accurate(
        (scores / scale).float(), queries.double() @ table.double().T / scale, queries @ table.T / scale
    )


def test_halves_keep_infinity_and_nan(device, halves):
    queries, table = torch.randn(3, 5), torch.randn(4, 5)
    table[0, 1], table[1, 2], table[2, 0] = math.inf, math.nan, -math.inf
    queries[2] = 0
    torch.testing.assert_close(
        OPS.sweep(queries.to(device), [table.to(device)], None, *DOT).cpu(), queries @ table.T, equal_nan=True
    )


@pytest.mark.parametrize("form", [L2, *PROJECTED], ids=label)
def test_halves_recompute_near_pairs(device, halves, form):
    queries, (table,), *rest = scored(form, device, Size(9, 20, 6))
    queries[:, 6:] *= 1e-4
    table *= 0.5
    queries[:, :6] = table[:9, :6] + 1e-4 * torch.randn(9, 6, device=device)
    args = [queries, [table], *rest]
    exact, plain = (sweep(*widen(args, dtype)) for dtype in (torch.float64, torch.float32))
    assert_accurate(*(scores.diagonal() for scores in (OPS.sweep(*args), exact, plain)))
    check("sweep", args)


@pytest.mark.parametrize("form", PROJECTED, ids=label)
@pytest.mark.parametrize("frozen", [(), (0,)])
def test_projected_gradients_of_near_and_far_pairs(device, halves, either_order, form, frozen):
    """Most pairs are near, and some of TransD's projections are clamped. The widths are equal."""
    queries, (table,), *rest = scored(form, device, Size(5, 38, 6))
    table[:, :6] = table[0, :6] + 0.3 * table[:, :6] * torch.logspace(-2, 1, 38, device=device).unsqueeze(1)
    queries[:, :6] = table[:5, :6] + 0.01 * queries[:, :6]
    queries[:, 6:] *= 0.3
    check("sweep", [queries, [table], *rest], frozen)


@pytest.mark.parametrize("form", [DOT, L1, L2, SLICES, *PROJECTED], ids=label)
def test_equal_rows_tie_in_large_tiles(device, halves, small_chunks, form):
    queries, (table,), *rest = scored(form, device, Size(131, 5, 12))
    counts, _ = OPS.sweep_rank(
        queries, [table.repeat(14, 1)], *rest, random_ids(70, 131, device), None, None, 70
    )
    assert (counts % 14 == torch.tensor([0, 13], device=device)).all()


@pytest.mark.parametrize("form", [DOT, L1, L2], ids=label)
def test_few_queries_split_their_gradient_over_candidates(device, either_order, form):
    check("sweep", scored(form, device, Size(2, 300, 3)))


@pytest.mark.parametrize("count", [1, 3, 20])
def test_hubs_and_few_relations(device, either_order, count):
    """One entity has most of the rows, as head and as tail, and two relations have them all."""
    queries = 300 // count
    entities, relations = torch.randn(50, 6, device=device), torch.randn(2, 6, device=device)
    heads, tails = random_ids(50, queries, device), random_ids(50, (queries, count), device)
    heads, tails = (ids.masked_fill(torch.rand(ids.shape, device=device) < 0.7, 7) for ids in (heads, tails))
    ids = [heads, random_ids(2, queries, device)]
    check("paired", [[entities, relations], [entities], None, ids, tails, "row normalize row add", *L1])


def test_gathered_rows_in_chunks(device, small_chunks, either_order):
    queries, candidates = torch.randn(9, 5, device=device), torch.randn(9 * 20, 5, device=device)
    check("paired", [[queries], [candidates], None, [None], None, "row", *L2])


@pytest.mark.parametrize(
    "counts", [[600], [256, 256, 3], [0, 300, 0, 1, 290], [5] * 60], ids=["one", "aligned", "skewed", "many"]
)
def test_relations_longer_than_a_piece(device, either_order, counts):
    # Rows of four load as vectors.
    d = 3 + len(counts) % 2
    relations = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))].to(device)
    x, matrices = torch.randn(sum(counts), d, device=device), torch.randn(len(counts), 4 * d, device=device)
    check("relation_matmul", [x, matrices, None, relations, 2, False])


@pytest.mark.parametrize("form", [DOT, Form("hidden", "tanh"), Form("slices", "tanh")], ids=label)
@pytest.mark.parametrize("d", [3, 4])
def test_complex_steps_at_odd_columns(device, form, d):
    """A tile that starts inside a complex number cannot fold it."""
    odd, a, b = (torch.randn(5, width, device=device) for width in (1, 2 * d, 2 * d))
    width = {"dot": 2 * d + 2, "hidden": d + 1, "slices": d - 1}[form.name]
    tables = [odd, a, b, odd], [torch.randn(5, width, device=device)]
    check("paired", [*tables, None, [None] * 4, None, "row row row complex_multiply row", *form])


@pytest.mark.parametrize("rate", [0.0, 0.3, 0.9])
def test_dropout_across_the_parts_of_a_query(device, rate):
    """Its mask counts columns from its own start, and its keys get a gradient of zero."""
    odd, keys, a, b = (torch.rand(5, width, device=device) for width in (1, 2, 70, 70))
    program, table = f"row row row row complex_multiply dropout:{rate} row", torch.randn(5, 36, device=device)
    args = [[odd, keys, a, b, odd], [table], None, [None] * 5, None, program, *HIDDEN]
    check("paired", args, frozen=[1])
    assert not outcome("paired", args)[2].any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize("value", [-(2**40), 2**40])
@pytest.mark.parametrize(("name", "argument"), BAD_VALUES)
def test_bad_ids_are_masked_and_fail_an_assertion(device, monkeypatch, name, argument, value):
    from triton.runtime import errors, interpreter

    args = with_bad_value(name, argument, value, device)
    # The interpreter skips assertions, and would crash on an address this far away.
    assert outcome(name, args)[0].isfinite().any()
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True))
    with pytest.raises(errors.InterpreterError, match="kge_kernels: "):
        outcome(name, args)
