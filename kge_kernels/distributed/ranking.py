"""Ranks and top-k over all shards: owners send the queries' rows, and each process sweeps its own."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import pad

from .. import ops
from ..definitions.arguments import Sweep
from ..evaluation.driver import Driver, Step, check_model, driving, sets_of
from ..evaluation.prediction import TopK, checked_k
from ..evaluation.ranking import Evaluation, Ranks, check_evaluated, evaluation
from ..known import KnownTriples, Sets, as_known, filter_sets
from ..losses.options import Side, check_side
from ..nn import Rows
from ..targets import entity_and_relation, layout
from .collectives import stacked, summed
from .model import ShardedModel, checked_batch

#: A shard is swept in blocks of this many elements, since ranking copies them.
BLOCK_ELEMENTS = 1 << 24


def rank(
    model: ShardedModel,
    triples: Tensor,
    target: Side = "tail",
    known: KnownTriples | Tensor | None = None,
    *,
    progress: bool | None = None,
) -> Ranks:
    """``kk.rank`` of the whole model. Of ``known``, a process needs the triples whose answer it holds."""
    check_side(target)
    triples = checked_batch(model, "triples", triples, "ere", target=target)
    with _sweeping(model, known, "Ranking", len(triples), progress) as shard:
        return _rank(shard, triples, target, filter_own=False)


def evaluate(
    model: ShardedModel,
    triples: Tensor,
    known: KnownTriples | Tensor | None = None,
    *,
    progress: bool | None = None,
) -> Evaluation:
    """``kk.evaluate`` of the whole model."""
    triples = checked_batch(model, "triples", triples, "ere")
    check_evaluated(triples)
    with _sweeping(model, known, "Evaluating", 2 * len(triples), progress) as shard:
        heads = _rank(shard, triples, "head", filter_own=True)
        return evaluation(heads, _rank(shard, triples, "tail", filter_own=True))


def topk(
    model: ShardedModel,
    pairs: Tensor,
    k: int,
    target: Side = "tail",
    known: KnownTriples | Tensor | None = None,
    *,
    progress: bool | None = None,
) -> TopK:
    """``kk.topk`` of the whole model."""
    check_side(target)
    k = checked_k(k)
    pairs = checked_batch(model, "pairs", pairs, layout(target).pair_kinds, k=k, target=target)
    with _sweeping(model, known, "Top-k", len(pairs), progress) as shard:
        sets, best = shard.filters(target, pairs), shard.no_answers(len(pairs), k)
        for numbers, chunk in shard.chunks(target, pairs):
            own = shard.no_answers(len(numbers), k)
            for block in shard.blocks():
                found = _topk_of_block(shard, chunk, block, _within(sets, numbers, block), k)
                own = _best(*[torch.stack(both) for both in zip(own, found, strict=True)])
            best.values[numbers], best.indices[numbers] = _best(*[stacked(x, model.group) for x in own])
        return best


class _Chunk:
    """Some queries, whose entities' rows have been fetched."""

    def __init__(self, driver: Driver, target: Side, pairs: Tensor, entities: Sequence[Rows]) -> None:
        self.driver, self.target, self.pairs = copy.copy(driver), target, pairs
        self.driver.entities, self.driver.advance = entities, lambda _: None

    def run(self, candidates: Sequence[Rows], step: Step) -> None:
        tables = self.driver.model.shared_candidates(self.target == "head", candidates)
        self.driver.run(self.target, self.pairs, tables, step)


class _Shard:
    """This process's entities, encoded once."""

    def __init__(self, model: ShardedModel, driver: Driver, known: KnownTriples | None) -> None:
        self.model, self.driver, self.known = model, driver, known
        self.tables = [rows.table for rows in driver.entities]
        width = sum(table.shape[1] for table in self.tables)
        self.block_size = min(max(model.sizes), max(1, BLOCK_ELEMENTS // width))

    def blocks(self) -> list[range]:
        rows = range(len(self.model.entities))
        return [rows[start : start + self.block_size] for start in rows[:: self.block_size]]

    def fetch(self, ids: Tensor) -> list[Rows]:
        fetched = self.model.fetch(ids, self.driver.select(self.model.places(ids)))
        return [Rows(rows.table.to(table.dtype)) for rows, table in zip(fetched, self.tables, strict=True)]

    def chunks(self, target: Side, pairs: Tensor) -> Iterator[tuple[Tensor, _Chunk]]:
        """The positions of some of the pairs, and their queries. A relation's stay together."""
        order = entity_and_relation(target, pairs)[1].argsort(stable=True)
        for start in range(0, len(pairs), self.driver.chunk):
            numbers = order[start : start + self.driver.chunk]
            some = pairs[numbers]
            entities = entity_and_relation(target, some)[0]
            distinct, places = entities.unique(return_inverse=True)
            entities.copy_(places)
            yield numbers, _Chunk(self.driver, target, some, self.fetch(distinct))
            self.driver.advance(len(numbers))

    def filters(self, target: Side, pairs: Tensor, also_known: Tensor | None = None) -> Sets | None:
        """What each query leaves out, as local rows."""
        if self.known is None:
            return None
        own = torch.arange(self.model.entities.start, self.model.entities.stop, device=pairs.device)
        return filter_sets(self.known.index(target), pairs, own, also_known)

    def no_answers(self, queries: int, k: int) -> TopK:
        values = self.tables[0].new_full((queries, k), -torch.inf, dtype=self.driver.dtype)
        return TopK(values, torch.full_like(values, -1, dtype=torch.int64))


@contextmanager
def _sweeping(
    model: ShardedModel, known: KnownTriples | Tensor | None, title: str, queries: int, progress: bool | None
) -> Iterator[_Shard]:
    """A NaN score in one shard raises on every process. Only the first shows progress."""
    check_model(model.local)
    model.check_alike(use_of_known=known is None)
    known = None if known is None else as_known(known, model)  # type: ignore[arg-type]
    with driving(
        model.local, title, queries, progress if dist.get_rank(model.group) == 0 else False
    ) as driver:
        yield _Shard(model, driver, known)
        driver.nans.append(summed(driver.take_nan().int(), model.group) > 0)


def _within(sets: Sets | None, numbers: Tensor, block: range) -> Sets | None:
    """The sets of these queries, as rows of the block."""
    if sets is None:
        return None
    inside = (sets.members >= block.start) & (sets.members < block.stop)
    return Sets(pad(inside.cumsum(0), (1, 0))[sets.spans[numbers]], sets.members[inside] - block.start)


def _rank(shard: _Shard, triples: Tensor, target: Side, filter_own: bool) -> Ranks:
    pairs, answers = layout(target).split(triples)
    sets, counts = shard.filters(target, pairs, answers if filter_own else None), torch.zeros_like(pairs)
    for numbers, chunk in shard.chunks(target, pairs):
        # Each process scores the true answers beside its own entities, so that equal rows tie exactly.
        distinct, places = answers[numbers].unique(return_inverse=True)
        true, rows = shard.fetch(distinct), answers[numbers] - shard.model.entities.start
        for block in shard.blocks():
            inside = (rows >= block.start) & (rows < block.stop)
            candidates = [
                Rows(torch.cat([table[block.start : block.stop], more.table]))
                for table, more in zip(shard.tables, true, strict=True)
            ]
            targets = torch.where(inside, rows - block.start, len(block) + places)
            counts[numbers] += _count(chunk, candidates, len(block), targets, _within(sets, numbers, block))
    above, tied = summed(counts, shard.model.group).unbind(1)
    return Ranks(above + 1, above + tied + 1)


def _count(
    chunk: _Chunk, candidates: Sequence[Rows], competitors: int, targets: Tensor, sets: Sets | None
) -> Tensor:
    counts = torch.empty_like(chunk.pairs)

    def step(sweep: Sweep, queries: slice | Tensor) -> Tensor:
        counts[queries], nan = ops.sweep_rank(
            *sweep.flat(targets[queries], *sets_of(sets, queries), competitors)
        )
        return nan

    chunk.run(candidates, step)
    return counts


def _topk_of_block(shard: _Shard, chunk: _Chunk, block: range, sets: Sets | None, k: int) -> TopK:
    # The number of candidates can choose the kernel, and with it the rounding. So short blocks are padded,
    # and equal rows of different shards tie exactly.
    count, found = len(block), shard.no_answers(len(chunk.pairs), k)
    padded = torch.arange(shard.block_size, device=shard.model.device).clamp(max=count - 1)
    candidates = [table[block.start : block.stop] for table in shard.tables]

    def step(sweep: Sweep, queries: slice | Tensor) -> Tensor:
        tables = [table[:count] for table in sweep.candidates]
        unpadded = sweep._replace(candidates=tables) if tables else Sweep.given(sweep.queries[:, :count])
        found.values[queries], found.indices[queries], nan = ops.sweep_topk(
            *unpadded.flat(*sets_of(sets, queries), None, k)
        )
        return nan

    chunk.run([Rows(table if count == shard.block_size else table[padded]) for table in candidates], step)
    first = shard.model.entities.start + block.start
    return TopK(found.values, torch.where(found.indices < 0, -1, found.indices + first))


def _best(values: Tensor, indices: Tensor) -> TopK:
    """Merge ``(parts, B, k)`` lists, whose parts come in the order of their ids."""
    k = values.shape[2]
    values, indices = values.transpose(0, 1).flatten(1), indices.transpose(0, 1).flatten(1)
    # Missing places go after real answers that score -inf.
    order = (indices < 0).byte().argsort(dim=1, stable=True)
    order = order.gather(1, values.gather(1, order).argsort(dim=1, descending=True, stable=True)[:, :k])
    return TopK(values.gather(1, order), indices.gather(1, order))
