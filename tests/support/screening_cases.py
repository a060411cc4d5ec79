"""Inputs that strain the estimates' margins, and the check that ranks and top-k follow the stored scores."""

import math

import torch

from tests.support.op_cases import random_ids
from tests.support.op_oracle import OPS, joined, membership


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
    counts, rank_nan = OPS.sweep_rank(*joined(common, targets, *sets, count))
    values, ids, topk_nan = OPS.sweep_topk(*joined(common, *sets, floor, k))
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
