"""What ranks, top-k and the losses make of ties, filters, NaN and extreme scores."""

import math

import pytest
import torch

from kge_kernels.ops import Form
from tests.support.op_cases import (
    DOT,
    FORMS,
    GIVEN,
    L1,
    L2,
    SLICES,
    SMALL,
    Size,
    arguments,
    as_sets,
    cover,
    random_ids,
    random_sets,
    replace,
    sample,
    scored,
)
from tests.support.op_oracle import OPS, check, membership, sweep

INF, NAN = math.inf, math.nan


def given(scores, device):
    return [torch.as_tensor(scores, dtype=torch.float32).to(device), [], None, *GIVEN]


def small_integers(form, size, device):
    """Arguments whose scores are exact in any order of summation, and tie often."""
    queries, candidates, *rest = scored(form, device, size)
    return [queries.round(), [table.round() for table in candidates], *rest]


EXACT = cover(
    [DOT, L1, Form("distance", "power", 2.0), GIVEN],
    [Size(7, 131, 3), Size(1, 70, 3), Size(35, 5, 2)],
    ["filtered", "unfiltered"],
) + [
    pytest.param(DOT, size, "filtered", marks=pytest.mark.large, id=f"large-{size.queries}")
    for size in (Size(50, 4001, 9), Size(1, 50_001, 9))
]


@pytest.mark.parametrize(("form", "size", "sets"), EXACT)
def test_rank_counts_exactly(device, two_threads, form, size, sets):
    common = small_integers(form, size, device)
    sets = random_sets(size, device) if sets == "filtered" else [None, None]
    targets, scores = random_ids(size.candidates, size.queries, device), sweep(*common)
    target_scores = scores.gather(1, targets[:, None])
    others = ~membership(*sets, scores.shape).to(device).scatter(1, targets[:, None], True)
    for competitors in (size.candidates, size.candidates * 2 // 3, 0):
        expected = torch.stack([scores > target_scores, scores == target_scores], 1) & others[:, None]
        counts, nan = OPS.sweep_rank(*common, targets, *sets, competitors)
        assert counts.tolist() == expected[..., :competitors].sum(2).tolist()
        assert not nan


@pytest.mark.parametrize(("form", "size", "sets"), EXACT)
@pytest.mark.parametrize(("k", "floor"), [(10, None), pytest.param(150, -2.0, marks=pytest.mark.large)])
def test_topk_equals_a_stable_sort(device, two_threads, form, size, sets, k, floor):
    common = small_integers(form, size, device)
    sets = random_sets(size, device) if sets == "filtered" else [None, None]
    scores = sweep(*common).cpu()
    out = membership(*sets, scores.shape) | (scores < (floor or -INF))
    padded = torch.nn.functional.pad(scores.masked_fill(out, -INF), (0, k), value=-INF)
    best = padded.sort(stable=True, descending=True)
    values, ids, nan = OPS.sweep_topk(*common, *sets, floor and torch.tensor(floor, device=device), k)
    assert values.tolist() == best.values[:, :k].tolist()
    assert ids.tolist() == best.indices.masked_fill(best.values == -INF, -1)[:, :k].tolist()
    assert not nan


@pytest.mark.parametrize("k", [0, 1, 21, 70])
def test_any_k(device, k):
    check("sweep_topk", replace("sweep_topk", arguments("sweep_topk", device, DOT), k=k))


@pytest.mark.parametrize("k", [1, 2, 33, 1000, 9000])
def test_topk_of_scores_in_any_order(cpp_device, two_threads, k):
    rising = torch.arange(20_000.0)
    scores = torch.stack([rising, -rising, 0 * rising, rising % 7, -(rising - 9e3).abs(), rising.sin()])
    values, ids, _ = OPS.sweep_topk(*given(scores, cpp_device), None, None, None, k)
    expected = scores.sort(stable=True, descending=True)
    assert torch.equal(values, expected.values[:, :k])
    assert torch.equal(ids, expected.indices[:, :k])


def test_topk_keeps_scores_at_the_floor(device):
    floor = torch.tensor(2.0, device=device)
    values, ids, _ = OPS.sweep_topk(*given([[1, 2, 3, 2], [0, 1, 1, 0]], device), None, None, floor, 4)
    assert values.tolist() == [[3, 2, 2, -INF], [-INF] * 4]
    assert ids.tolist() == [[2, 1, 3, -1], [-1] * 4]


def test_infinite_scores_are_ranked_like_any_other(device):
    common = given([[-INF, 1, INF, -INF, INF]] * 3, device)
    counts, nan = OPS.sweep_rank(*common, torch.tensor([0, 1, 2], device=device), None, None, 5)
    assert (counts.tolist(), nan.item()) == ([[3, 1], [2, 0], [0, 1]], False)
    values, ids, nan = OPS.sweep_topk(*common, None, None, None, 6)
    assert values[0].tolist() == [INF, INF, 1, -INF, -INF, -INF]
    assert (ids[0].tolist(), nan.item()) == ([2, 4, 1, 0, 3, -1], False)


def test_zeros_of_either_sign_tie(device):
    common = given([[-0.0, 0.0, -0.0]], device)
    assert OPS.sweep_rank(*common, torch.tensor([0], device=device), None, None, 3)[0].tolist() == [[0, 2]]
    assert OPS.sweep_topk(*common, None, None, None, 3)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("form", "queries", "dtype"),
    cover([*FORMS, DOT._replace(candidate_bias=True)], [1, 7], [torch.float32, torch.bfloat16]),
)
def test_equal_rows_tie_exactly_in_any_tile(device, interpreted, two_threads, form, queries, dtype):
    """Three distinct rows fill the table, so each is met in every lane, tile, block and remainder."""
    n = 71 if interpreted else 1301
    rows, (table,), *rest = scored(form, device, Size(queries, 3, 19), dtype)
    kind = random_ids(3, n, device)
    common, targets = [rows, [table[kind]], *rest], random_ids(n, queries, device)
    targets[0] = n - 1

    scores = OPS.sweep(*common)
    target_scores = scores.gather(1, targets[:, None])
    same = kind == kind[targets, None]
    assert torch.equal(scores == target_scores, same)
    counts, _ = OPS.sweep_rank(*common, targets, None, None, n)
    assert counts.tolist() == torch.stack([(scores > target_scores).sum(1), same.sum(1) - 1], 1).tolist()
    if not interpreted:
        _, ids, _ = OPS.sweep_topk(*common, None, None, None, 500)
        assert torch.equal(ids, scores.argsort(stable=True, descending=True)[:, :500])


@pytest.mark.parametrize(
    ("form", "dtype", "width", "count"),
    cover(
        [DOT, L1, L2, DOT._replace(query_bias=True), L1._replace(candidate_bias=True)],
        [torch.float32, torch.bfloat16, torch.float64],
        [1, 16, 35, 70],
        [1, 17, 1301],
    ),
)
def test_a_query_has_the_same_scores_alone_as_in_a_batch(cpp_device, two_threads, form, dtype, width, count):
    queries, (table,), *rest = scored(form, cpp_device, Size(7, count, width), dtype)
    table[::5, :width] = queries[0, :width] * 1.01
    assert torch.equal(OPS.sweep(queries[:1], [table], *rest), OPS.sweep(queries, [table], *rest)[:1])


@pytest.mark.parametrize("form", [DOT, L1, L2])
@pytest.mark.parametrize(("stride", "start", "width"), [(70, 0, 70), (72, 2, 66), (72, 1, 66), (71, 0, 66)])
def test_one_query_reads_a_view_of_bfloat16_rows_as_their_float32_copy(
    cpp_device, form, stride, start, width
):
    queries, _, *rest = scored(form, cpp_device, Size(1, 1, width), torch.float32)
    table = torch.randn(601, stride).bfloat16()[:, start : start + width]
    table[::5] = queries * 1.01
    assert torch.equal(OPS.sweep(queries, [table], *rest), OPS.sweep(queries, [table.float()], *rest))


@pytest.mark.parametrize("form", sample(FORMS, L2))
def test_rows_equal_to_the_query_tie_exactly(device, form):
    """The target must take the same exact path for near pairs as its copies do."""
    queries, (table,), *rest = scored(form, device, Size(7, 70, 19))
    width = min(queries.shape[1], table.shape[1])
    table[::3, :width] = queries[0, :width] * (1 + 1e-4)
    table[::3] = table[0].clone()
    counts, _ = OPS.sweep_rank(queries, [table], *rest, torch.full((7,), 69, device=device), None, None, 70)
    assert counts[:, 1].tolist() == [23] * 7


@pytest.mark.parametrize(
    ("name", "form", "place"),
    cover(["sweep_rank", "sweep_topk"], [DOT, L1, L2, SLICES], ["query", "first", "last", "target"]),
)
def test_a_nan_score_sets_the_flag(device, name, form, place):
    queries, (table,), *rest = scored(form, device, Size(7, 70, 5))
    row = queries[6] if place == "query" else table[{"first": 0, "last": 69, "target": 33}[place]]
    row[-1] = NAN
    extra = (
        [torch.full((7,), 33, device=device), None, None, 70] if name == "sweep_rank" else [None] * 3 + [2]
    )
    assert getattr(OPS, name)(queries, [table], *rest, *extra)[-1].item() is True


def test_a_nan_target_that_does_not_compete_sets_the_flag(device):
    target = torch.tensor([2], device=device)
    assert OPS.sweep_rank(*given([[1, 2, NAN]], device), target, None, None, 2)[1].item() is True


def test_an_infinite_query_does_not_make_nan_of_a_tile_s_padding(device):
    common = [torch.full((1, 3), INF, device=device), [torch.ones(5, 3, device=device)], None, *DOT]
    counts, nan = OPS.sweep_rank(*common, torch.tensor([1], device=device), None, None, 5)
    assert (counts.tolist(), nan.item()) == ([[0, 4]], False)
    assert not OPS.sweep_topk(*common, None, None, None, 2)[-1]


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
@pytest.mark.parametrize("form", sample([GIVEN, DOT], DOT))
def test_losses_at_scores_of_ten_thousand(device, form, link):
    size = Size(7, 131, 3)
    queries, *rest = small_integers(form, size, device)
    queries *= 4096
    assert sweep(queries, *rest).abs().max() >= 8192
    losses, *_ = check("sweep_loss", [queries, *rest, *random_sets(size, device), link, 0.9, 0.001])
    assert losses.isfinite().all()


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_softmax_gradient_at_a_large_common_offset(device, offset):
    """Rounding ``logsumexp`` to the scores' precision would cost the probabilities three digits."""
    scores = (torch.randn(7, 131) + offset).to(device).requires_grad_()
    sets = as_sets(torch.eye(7, 131, dtype=torch.bool, device=device))
    losses, _ = OPS.sweep_loss(scores, [], None, *GIVEN, *sets, "softmax", 1.0, 0.0)
    (gradient,) = torch.autograd.grad(losses.sum(), scores)
    exact = scores.double().softmax(1) - torch.eye(7, 131, device=device)
    torch.testing.assert_close(gradient.double(), exact, rtol=1e-5, atol=1e-7)


def test_sigmoid_loss_of_very_negative_scores_keeps_its_digits(device):
    sets = as_sets(torch.zeros(3, 21, dtype=torch.bool, device=device))
    check("sweep_loss", [*given(torch.randn(3, 21) - 25, device), *sets, "sigmoid", 1.0, 0.0])


def test_softmax_normalizers(device):
    args = arguments("sweep_loss", device, DOT)
    scores = sweep(*args[:8])
    largest, total = OPS.sweep_loss(*args)[1].unbind(1)
    torch.testing.assert_close(largest, scores.amax(1))
    torch.testing.assert_close(total, (scores - scores.amax(1, keepdim=True)).exp().sum(1))


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
def test_nan_reaches_only_its_own_loss(device, link):
    args = arguments("sweep_loss", device, GIVEN, link=link)
    args[0][3, 20] = NAN
    assert OPS.sweep_loss(*args)[0].isnan().tolist() == [i == 3 for i in range(SMALL.queries)]


@pytest.mark.parametrize("name", ["sweep_rank", "sweep_topk", "sweep_loss"])
def test_queries_may_share_a_set(device, name):
    spans = torch.tensor([[1, 4]] * 5 + [[0, 5], [5, 5]], device=device)
    members = torch.tensor([0, 3, 15, 16, 20], device=device)
    check(name, replace(name, arguments(name, device, DOT), spans=spans, members=members))
