"""With many queries, the C++ ranks and top-k decide most pairs from estimates. That must change nothing."""

import math

import pytest
import torch

from kge_kernels.ops import Form
from tests.op_cases import DOT, HIDDEN, L1, L2, SLICES, Size, cover, label, random_ids, random_sets, scored
from tests.op_oracle import OPS, membership

ESTIMATED = [
    DOT,
    DOT._replace(query_bias=True, candidate_bias=True),
    L1,
    L2,
    L2._replace(variant="power", candidate_bias=True),
    Form("scaled_distance", "norm", 1.0),
    Form("scaled_complex_distance", "norm", 2.0),
    Form("hyperplane_distance", "norm", 2.0),
    Form("dynamic_distance", "power", 2.0),
    SLICES,
    HIDDEN._replace(query_bias=True),
]
SIZE = Size(43, 1571, 37)


def some_rows(x, share):
    return torch.rand(len(x), 1) < share


def near_copies(x):
    """Rows at every distance from one another, down to the last bit."""
    return x[torch.randint(len(x) // 8, (len(x),))] * (
        1 + torch.randn_like(x) * 10 ** -(8 * torch.rand(len(x), 1))
    )


def level(x):
    """All elements of a row round the same way, which is the worst case of the margins."""
    return (0.5 + torch.rand(len(x), 1)).expand_as(x) / x.shape[1] ** 0.5


def spoil(value):
    def change(x):
        x[len(x) // 2, 3] = x[-1, -1] = value
        return x

    return change


def keep(x):
    return x


#: What to do to the queries, and to the candidates.
INPUTS = {
    "random": (keep, keep),
    "near_copies": (keep, near_copies),
    "level": (level, level),
    "level_and_opposed": (lambda q: -level(q), level),
    "level_queries": (level, keep),
    "integers": (lambda q: (3 * q).round(), lambda e: (3 * e).round()),
    "crowded": (lambda q: 1 + q / 1000, lambda e: 1 + e / 1000),
    "constant": (keep, torch.ones_like),
    "zero_rows": (lambda q: q * some_rows(q, 0.9), lambda e: e * some_rows(e, 0.9)),
    "sparse": (lambda q: q * (torch.rand_like(q) < 0.05), lambda e: e * (torch.rand_like(e) < 0.05)),
    "all_lengths": (
        lambda q: q * 10 ** (4 * torch.randn(len(q), 1)).clamp(-8, 8),
        lambda e: e * torch.randn(len(e), 1).exp(),
    ),
    "all_elements": (
        lambda q: q * (3 * torch.randn_like(q)).exp(),
        lambda e: e * (2 * torch.randn_like(e)).exp(),
    ),
    "far_queries": (lambda q: q * 30, keep),
    "tiny": (lambda q: q * 1e-21, lambda e: e * 1e-21),
    "small": (lambda q: q * 1e-11, lambda e: e * 1e-11),
    "large": (lambda q: q * 1e8, lambda e: e * 1e8),
    "overflowing": (lambda q: q * 1e19, lambda e: e * 1e19),
    "huge_candidate": (keep, spoil(1e12)),
    "infinite_candidate": (keep, spoil(math.inf)),
    "infinite_query": (spoil(-math.inf), keep),
    "nan_candidate": (keep, spoil(math.nan)),
    "nan_query": (spoil(math.nan), keep),
}


def assert_agrees_with_scores(common, sets, k=10, floor=None):
    scores = OPS.sweep(*common)
    queries, count = scores.shape
    out, any_nan = membership(*sets, scores.shape), scores.isnan().any()
    targets = torch.where(torch.rand(queries) < 0.3, scores.argmax(1), random_ids(count, queries, "cpu"))
    counts, rank_nan = OPS.sweep_rank(*common, targets, *sets, count)
    values, ids, topk_nan = OPS.sweep_topk(*common, *sets, floor, k)
    assert rank_nan == any_nan and topk_nan == any_nan
    if any_nan:
        return
    own, others = scores.gather(1, targets[:, None]), ~out.scatter(1, targets[:, None], True)
    assert torch.equal(counts, (torch.stack([scores > own, scores == own], 1) & others[:, None]).sum(2))
    if floor is not None:
        out |= scores < floor
    best = (
        scores.double()
        .nan_to_num(neginf=-1e300)
        .masked_fill(out, -math.inf)
        .sort(stable=True, descending=True)
    )
    found = best.values[:, :k] > -math.inf
    assert torch.equal(ids, best.indices[:, :k].where(found, -1))
    assert torch.equal(values, scores.gather(1, best.indices[:, :k]).where(found, -math.inf))


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("form", ESTIMATED, ids=label)
def test_hard_inputs(cpp_device, form, inputs):
    queries, (table,), *rest = scored(form, cpp_device, SIZE)
    of_queries, of_table = INPUTS[inputs]
    assert_agrees_with_scores([of_queries(queries), [of_table(table)], *rest], [None, None])


@pytest.mark.parametrize(
    ("form", "d", "dtype", "split", "k"),
    cover(ESTIMATED, [16, 33, 130], [torch.float32, torch.bfloat16], ["whole", "halves"], [0, 1, 10, 35]),
)
def test_repeated_queries_with_sets(cpp_device, two_threads, form, d, dtype, split, k):
    size = Size(33, 9601, d)
    queries, *rest = scored(form, cpp_device, size, dtype, split=split)
    spans, members = random_sets(size, cpp_device)
    repeats = torch.arange(size.queries).repeat_interleave(torch.randint(1, 3, (size.queries,)))
    common = [queries[repeats], *rest]
    floor = OPS.sweep(*common).amax(1).median() if k == 10 else None
    assert_agrees_with_scores(common, [spans[repeats], members], k, floor)


@pytest.mark.parametrize("form", [DOT, L2], ids=label)
def test_a_filter_that_holds_the_best_candidates(cpp_device, form):
    common = scored(form, cpp_device, SIZE)
    members = OPS.sweep(*common).topk(12).indices.sort().values.flatten()
    starts = torch.arange(SIZE.queries) * 12
    assert_agrees_with_scores(common, [torch.stack([starts, starts + 12], 1), members], k=3)


@pytest.mark.parametrize("name", ["hyperplane_distance", "dynamic_distance"])
def test_queries_that_share_a_direction_keep_their_scores(cpp_device, name):
    queries, *rest = scored(Form(name, "norm", 2.0), cpp_device, SIZE)
    directions = queries[:, queries.shape[1] // 2 :]
    directions.copy_(directions[torch.tensor([0] * 20 + [1, 2, 2] + [3] * 17 + [0, 2, 1])])
    alone = torch.cat([OPS.sweep(query[None], *rest) for query in queries])
    assert torch.equal(OPS.sweep(queries, *rest), alone)
    assert_agrees_with_scores([queries, *rest], [None, None])
