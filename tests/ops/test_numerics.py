"""Accuracy where a fast formula loses it, and what becomes of NaN and infinity."""

import math

import pytest
import torch

from kge_kernels.definitions.forms import ACTIVATIONS
from kge_kernels.ops import Form
from kge_kernels.reference import forms
from tests.support.accuracy import assert_accurate
from tests.support.op_cases import (
    DISTANCES,
    DOT,
    FORMS,
    KL,
    L1,
    L2,
    LIKELIHOOD,
    NORMS,
    Size,
    arguments,
    cover,
    sample,
    scored,
)
from tests.support.op_oracle import OPS, ORACLES, check, differentiate, sweep, tables, widen

BOTH = ["sweep", "paired"]


def all_pairs(name, queries, candidates, weights, *form):
    """A sweep's arguments, or those for which ``paired`` gives the same scores."""
    if name == "sweep":
        return [queries, candidates, weights, *form]
    ids = torch.arange(len(candidates[0]), device=queries.device).repeat(len(queries), 1)
    return [[queries], candidates, weights, [None], ids, "row", *form]


def at_zero_distance(form, size, device):
    """Query i lies exactly on candidate i. Scales and projections are such that no product rounds."""
    queries, (table,), *_ = scored(form, device, size)
    if form.name == "dynamic_distance":
        queries = torch.randn(len(queries), table.shape[1], device=device)
        table[:, size.d :] = 0
        table /= 2
    elif form.name == "hyperplane_distance":
        queries[:, size.d :] = 0
    elif form.name.startswith("scaled"):
        queries[:, table.shape[1] :] = torch.tensor([2.0, 0.0 if "complex" in form.name else -0.5]).repeat(
            table.shape[1]
        )[: table.shape[1]]
    width = table.shape[1] // 2 if form.name == "dynamic_distance" else table.shape[1]
    queries[:, :width] = 0
    image = -forms.difference(form.name, queries, table[: len(queries)])
    queries[:, :width] = forms.as_real(image) if image.is_complex() else image
    return queries, table, width


@pytest.mark.parametrize(
    ("name", "distance", "variant", "gap", "queries"),
    cover(BOTH, DISTANCES, ["norm", "power"], [1e-1, 1e-2, 1e-4], [1, 7]),
)
def test_query_close_to_a_candidate(device, name, distance, variant, gap, queries):
    """The expanded square cancels here, so these pairs are judged apart from the distant ones."""
    form = Form(distance, variant, 2.0)
    rows, table, width = at_zero_distance(form, Size(queries, 21, 37), device)
    rows[:, :width] += gap * rows[:, :width].std() * torch.randn(queries, width, device=device)
    args = all_pairs(name, rows, [table], None, *form)
    ours, exact, plain = (
        differentiate(lambda *args, f=f: f(*args).diagonal(), a)
        for f, a in [
            (getattr(OPS, name), args),
            (ORACLES[name], widen(args, torch.float64)),
            (ORACLES[name], args),
        ]
    )
    for i, results in enumerate(zip(ours, exact, plain, strict=True)):
        assert_accurate(*results, name=f"gradient {i - 1}" if i else "scores")


@pytest.mark.parametrize("name", ["sweep", "sweep_rank", "sweep_topk", "sweep_loss"])
def test_rows_far_from_the_origin(device, name):
    """All pairs are close, compared with their norms."""
    queries, (table,), *rest = arguments(name, device, L2)
    check(name, [queries + 300, [table + 300], *rest])


@pytest.mark.parametrize(("name", "distance", "norm"), cover(BOTH, DISTANCES, NORMS))
def test_zero_distance_has_zero_gradient(device, name, distance, norm):
    form = Form(distance, *norm)
    queries, table, _ = at_zero_distance(form, Size(7, 9, 19), device)
    op = getattr(OPS, name)
    for result in differentiate(
        lambda *args: op(*args).diagonal(), all_pairs(name, queries, [table], None, *form)
    ):
        assert not result.any(), result


@pytest.mark.parametrize("name", BOTH)
def test_tied_largest_coordinates_share_the_gradient(device, name):
    queries = torch.tensor([[2.0, -2.0, 1.0] * 7], device=device)
    table = torch.zeros(2, 21, device=device)
    check(name, all_pairs(name, queries, [table], None, *Form("distance", "norm", math.inf)))


def through_activation(name, form, x):
    """Arguments for which candidate j scores ``activation(x[j])``."""
    query = [1.0, 0.0, 1.0] if form.name == "slices" else [0.0, 1.0]
    return all_pairs(name, x.new_tensor([query] * 2), [x[:, None]], None, *form)


@pytest.mark.parametrize(("name", "network"), cover(BOTH, ["slices", "hidden"]))
def test_tanh_is_relatively_accurate_near_zero(device, name, network):
    x = torch.logspace(-20, 1, 64, device=device) * torch.tensor([1, -1], device=device).repeat(32)
    scores = getattr(OPS, name)(*through_activation(name, Form(network, "tanh"), x))[0]
    exact = x.double().tanh()
    assert_accurate((scores / exact).float(), torch.ones_like(exact), x.tanh() / exact)


@pytest.mark.parametrize(("name", "network", "activation"), cover(BOTH, ["slices", "hidden"], ACTIVATIONS))
def test_activations_from_zero_to_saturation(device, name, network, activation):
    form = Form(network, activation, 0.2 * (activation == "leaky_relu"))
    check(name, through_activation(name, form, torch.linspace(-8, 8, 65, device=device)))
    check(name, through_activation(name, form, torch.tensor([-1e4, -100, -30, 30, 100, 1e4], device=device)))


@pytest.mark.parametrize(("name", "form", "variance"), cover(BOTH, [KL, LIKELIHOOD], [1e-5, 1e12]))
def test_products_of_variances_stay_in_range(device, name, form, variance):
    queries, (table,), *rest = scored(form, device, Size(3, 5, 70))
    queries[:, 70:] *= variance
    table[:, 70:] *= variance
    queries[:, :70] *= variance**0.5
    table[:, :70] *= variance**0.5
    check(name, all_pairs(name, queries, [table], *rest))


@pytest.mark.parametrize("form", [KL, LIKELIHOOD], ids=["kl", "likelihood"])
@pytest.mark.parametrize(("variance", "of_relation"), [(1.0, 1.0), (2.0**15, 2.0**15), (0.0, 2.0**-8)])
def test_a_huge_variance_leaves_other_scores_alone(cpp_device, form, variance, of_relation):
    """Without it, the C++ tile multiplies several factors before it moves their exponent."""
    queries, (table,), *rest = scored(form, cpp_device, Size(3, 5, 70))
    queries[:, 70:140], queries[:, 140:], table[:, 70:] = variance, of_relation, variance
    scores = OPS.sweep(queries, [table], *rest)
    table[0, -1] = 1e20
    assert torch.equal(OPS.sweep(queries, [table], *rest)[:, 1:], scores[:, 1:])


@pytest.mark.parametrize(("name", "form"), cover(BOTH, [KL, LIKELIHOOD]))
def test_variances_have_a_floor(device, name, form):
    # The floor depends on the dtype, so float64 is no reference here.
    queries, (table,), *rest = scored(form, device, Size(3, 5, 3))
    queries[:, 3:6] = table[:2, 3:] = 0
    queries[:, 6:] *= form == KL
    args = all_pairs(name, queries, [table], *rest)
    ours, plain = differentiate(getattr(OPS, name), args), differentiate(ORACLES[name], args)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"), cover(["sweep", "paired", "relation_matmul"], [torch.bfloat16, torch.float16])
)
def test_half_tables_are_summed_in_float32(device, name, dtype):
    """The sums are past float16's range and bfloat16's precision."""
    args = arguments(name, device, DOT, Size(2, 3, 301), dtype)
    for table in tables(args):
        table.fill_(33)
    assert getattr(OPS, name)(*args).unique().tolist() == [33 * 33 * 301]


NAN_FORMS = [
    *FORMS,
    *(Form("distance", "norm", p) for p in (0.5, 3.0, math.inf)),
    *(Form(network, name, 0.2) for network, name in zip(["slices", "hidden"] * 3, ACTIVATIONS, strict=True)),
    Form("slices", "relu"),
]


@pytest.mark.parametrize("form", sample(NAN_FORMS, *FORMS[::2], Form("distance", "norm", math.inf)))
@pytest.mark.parametrize("name", BOTH)
def test_nan_reaches_its_row_and_column_only(device, name, form):
    queries, (table,), *rest = scored(form, device, Size(7, 9, 19))
    queries[2, 0] = table[5, 0] = table[8, -1] = math.nan
    expected = torch.zeros(7, 9, dtype=torch.bool)
    expected[2] = expected[:, 5] = expected[:, 8] = True
    assert torch.equal(getattr(OPS, name)(*all_pairs(name, queries, [table], *rest)).isnan().cpu(), expected)


@pytest.mark.parametrize(("name", "form"), cover(BOTH, [DOT, L1, L2]))
def test_infinite_and_huge_coordinates(device, name, form):
    """The expanded square would give ``inf - inf`` where the difference is finite or plainly infinite."""
    queries, (table,), *rest = scored(form, device, Size(7, 9, 19))
    queries[2, 0] = table[5, 1] = math.inf
    if form != DOT:
        queries[3, 4] = table[6, 4] = 1e30
    actual = getattr(OPS, name)(*all_pairs(name, queries, [table], *rest))
    torch.testing.assert_close(actual, sweep(queries, [table], *rest), equal_nan=True)


@pytest.mark.parametrize("name", ["fold", "relation_matmul", "relation_outer"])
def test_nan_propagates_through_rows(device, name):
    args = arguments(name, device, size=Size(7, 2, 19))
    tables(args)[0][1, 3] = math.nan
    (result,) = check(name, args, gradients=False)
    assert result.isnan().any()


@pytest.mark.parametrize("d", [4096, 16384])
def test_transd_clamps_the_lengths_that_are_just_above_one(cpp_device, d):
    """Its gradient jumps at 1, and at a large d all of a new model's lengths lie close to that."""
    lengths = 1 + 6e-7 * torch.tensor([-1, 1], dtype=torch.float64).repeat(100).unsqueeze(1)
    rows = (torch.nn.functional.normalize(torch.rand(200, d).double() - 0.5) * lengths).float()
    form = Form("dynamic_distance", "power", 2.0)
    args = [torch.randn(1, 2 * d) / d**0.5, [rows, torch.zeros(200, d)], None, *form]
    ours, exact = differentiate(OPS.sweep, args)[2], differentiate(sweep, widen(args, torch.float64))[2]
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-5
