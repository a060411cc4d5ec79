"""The reductions that store a sweep's scores and that count ranks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .checks import prepare
from .projecting import any_sweep, reduce_ordinarily
from .sets import as_mask, only
from .sweep import Block, Reduction, Scored, Sweep


def sweep(out: Tensor, x: SweepArguments) -> None:
    if out.numel():
        any_sweep(x, "scores").store(out, slice(0, out.shape[0]), slice(0, out.shape[1]))


@triton.jit
def raise_flag(flag: tl.tensor, counts: tl.tensor) -> None:
    """Programs may race here, but all write the same value."""
    if tl.max(counts) > 0:
        tl.store(flag, True)


@triton.jit
def has_nan(tile: Scored) -> tl.tensor:
    """For each query. Pairs that are not live repeat live ones, or score zero."""
    sizes = tl.sum(tl.abs(tile.scores), 1, keep_dims=True)
    return (sizes != sizes).to(tl.int32)


class _Rank(NamedTuple):
    counts: Any
    nan: Any
    targets: Any
    target_scores: Any
    candidates: Any


@triton.jit
def _start_rank(rank: _Rank, block: Block, F: tl.constexpr) -> tl.tuple:
    target = tl.load(rank.targets + block.b, block.live, 0).to(tl.int64)
    target_score = tl.where(block.leading, 0.0, tl.load(rank.target_scores + block.b, block.live, 0.0))
    none = tl.full(block.b.shape, 0, tl.int32)
    return target, target_score, none, none, none


@triton.jit
def _count(state: tl.tuple, tile: Scored, rank: _Rank, block: Block, F: tl.constexpr) -> tl.tuple:
    target, target_score, above, level, nans = state
    if block.leading:
        own = tl.sum(tl.where(tile.pairs.live, tile.scores, 0.0), 1, keep_dims=True)
        tl.store(rank.target_scores + block.b, own, tile.live != 0)
    else:
        left_out = tile.members | only(target - tile.position, F.tile.others)
        rivals = tl.where(as_mask(tile.live & ~left_out, F.tile.others), tile.scores, float("nan"))
        # A comparison gives a float in one instruction, and an integer in two.
        above += tl.sum(tl.where(rivals > target_score, 1.0, 0.0), 1, keep_dims=True).to(tl.int32)
        level += tl.sum(tl.where(rivals >= target_score, 1.0, 0.0), 1, keep_dims=True).to(tl.int32)
        nans |= has_nan(tile)
    return target, target_score, above, level, nans


@triton.jit
def _finish_rank(state: tl.tuple, rank: _Rank, block: Block, F: tl.constexpr) -> None:
    _, target_score, above, level, nans = state
    # Integers add to the same sum in any order.
    tl.atomic_add(rank.counts + 2 * block.b, above.to(tl.int64), above > 0, sem="relaxed")
    tl.atomic_add(rank.counts + 2 * block.b + 1, (level - above).to(tl.int64), level > above, sem="relaxed")
    raise_flag(rank.nan, nans + (target_score != target_score).to(tl.int32))


_RANK = Reduction(_count, _start_rank, _finish_rank, targets=True)


def sweep_rank(
    counts: Tensor,
    nan: Tensor,
    x: SweepArguments,
    targets: Tensor,
    spans: Tensor | None,
    members: Tensor | None,
    competitors: int,
) -> None:
    candidates = x.candidates[0].shape[0] if x.candidates else x.queries.shape[1]
    prepare(nan, (targets, candidates), zeroed=[counts, nan])

    def count(x: SweepArguments, counts: Tensor, targets: Tensor, spans: Tensor | None) -> None:
        problem = Sweep(x, "rank").with_sets(spans, members)
        rank = _Rank(counts, nan, targets.contiguous(), x.queries.new_empty(targets.shape), candidates)
        for ids in problem.stretches(slice(0, competitors)):
            problem.run(_RANK, rank, ids)

    reduce_ordinarily(count, x, [counts], targets, spans)
