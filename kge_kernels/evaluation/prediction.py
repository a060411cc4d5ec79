"""The best-scoring answers of queries, and the best-scoring triples of a whole graph."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..definitions.arguments import Sweep
from ..known import Answers, KnownTriples, as_known, filter_sets
from ..models import Model
from ..ops import chunks
from ..ops.tracing import is_readable
from ..plans import planned
from ..targets import Target, layout
from .driver import (
    CHUNK,
    Driver,
    check_model,
    checked_batch,
    checked_subset,
    driving,
    rankable,
    refuse_nan,
    sets_of,
)

#: Sorts missing places after real triples that score -inf.
_NO_PAIR = torch.iinfo(torch.int64).max


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class TopTriples(NamedTuple):
    values: Tensor
    triples: Tensor


def topk(
    model: Model | torch.nn.Module,
    pairs: Tensor,
    k: int,
    target: Target = "tail",
    known: KnownTriples | Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    progress: bool | None = None,
) -> TopK:
    """The ``(B, k)`` best scores of ``(B, 2)`` pairs and their ids, best first, ties by lower id.

    Pairs are (h, r) for tails, (r, t) for heads and (h, t) for relations. Answers in ``known`` are left out,
    and so are ids outside ``(K,)`` ``candidates``. Where fewer than k remain, the rest are -inf and -1.
    """
    model = rankable(model)
    parts, k = layout(target), checked_k(k)
    pairs = checked_batch(model, "pairs", pairs, parts.pair_kinds)
    candidates = checked_subset(model, "candidates", candidates, parts.kind)
    known = None if known is None else as_known(known, model)
    arguments: Any = (pairs, k, target, candidates, progress, *(() if known is None else known.index(target)))
    # A replay shows no progress, and one chunk has none to show.
    is_short = len(pairs) <= CHUNK and (progress is None or progress is False)
    values, indices, nan = planned(_topk, model, *arguments) if is_short else _topk(model, *arguments)
    refuse_nan(nan)
    return TopK(values, indices)


def _topk(
    model: Model,
    pairs: Tensor,
    k: int,
    target: Target,
    candidates: Tensor | None,
    progress: bool | None,
    *index: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Values, ids, and whether a score was NaN. ``index`` is empty, or the fields of ``Answers``."""
    with driving(model, "Top-k", len(pairs), progress) as driver:
        pairs = pairs.to(driver.device)
        candidates = None if candidates is None else candidates.to(driver.device)
        sets = filter_sets(Answers(*index), pairs, candidates) if index else None
        tables, shape = driver.tables(target, candidates), (len(pairs), k)
        width = min(k, len(tables[0]))
        found: list[TopK] = []

        def results() -> TopK:
            if not found:
                found.append(
                    TopK(pairs.new_full(shape, -torch.inf, dtype=driver.dtype), pairs.new_full(shape, -1))
                )
            return found[0]

        def step(sweep: Sweep, queries: slice | Tensor) -> Tensor:
            best, places, nan = ops.sweep_topk(*sweep.flat(*sets_of(sets, queries), None, width))
            if best.shape == shape and isinstance(queries, slice):
                found.append(TopK(best, places))
            else:
                results().values[queries, :width], results().indices[queries, :width] = best, places
            return nan

        if width:
            driver.run(target, pairs, tables, step)
        values, indices = results()
        # A place of -1 selects the padding.
        ids = indices if candidates is None else pad(candidates, (0, 1), value=-1)[indices]
        return values, ids, driver.take_nan()


def topk_triples(
    model: Model | torch.nn.Module,
    k: int,
    known: KnownTriples | Tensor | None = None,
    *,
    relations: Tensor | None = None,
    progress: bool | None = None,
) -> TopTriples:
    """The ``(k,)`` best scores of all triples outside ``known``, and those ``(k, 3)`` triples, best first.

    ``(K,)`` ``relations`` narrows the search. Ties go to the lower head, then relation, then tail. Where
    fewer than k remain, the rest are -inf and -1.
    """
    model = rankable(model)
    check_model(model)
    k, entities = checked_k(k), model.num_entities
    relations = checked_subset(model, "relations", relations, "r")
    relations = torch.arange(model.num_relations) if relations is None else relations
    known = None if known is None else as_known(known, model)
    queries = len(relations) * entities if k else 0
    with driving(model, "Top-k triples", queries, progress) as driver:
        relations = relations.to(driver.device)
        best = _BestTriples(driver, k, None if known is None else known.to(driver.device))
        for start in range(0, queries, driver.chunk):
            numbers = torch.arange(start, min(start + driver.chunk, queries), device=driver.device)
            best.search(torch.stack([numbers % entities, relations[numbers // entities]], dim=1))
        return best.result()


def checked_k(k: int) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, got {k!r}")
    if k < 0:
        raise ValueError(f"k must not be negative, got {k}")
    return operator.index(k)


class _BestTriples:
    """The k best triples so far. The worst of them is a floor, below which the kernel keeps nothing."""

    def __init__(self, driver: Driver, k: int, known: KnownTriples | None) -> None:
        self.driver, self.k, self.known = driver, k, known
        self.tables = driver.tables("tail", None)
        self.values = torch.full((k,), -torch.inf, dtype=driver.dtype, device=driver.device)
        #: ``head * num_relations + relation``
        self.keys = torch.full((k,), _NO_PAIR, device=driver.device)
        self.tails = torch.full((k,), -1, device=driver.device)
        self.waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self.waiting_count = 0

    def search(self, pairs: Tensor) -> None:
        model = self.driver.model
        sets = None if self.known is None else self.known.answers("tail", pairs)
        keys, width = pairs[:, 0] * model.num_relations + pairs[:, 1], min(self.k, model.num_entities)

        def step(sweep: Sweep, queries: slice | Tensor) -> Tensor:
            values, tails, nan = ops.sweep_topk(*sweep.flat(*sets_of(sets, queries), self.values[-1], width))
            self._offer(values, keys[queries], tails)
            return nan

        self.driver.run("tail", pairs, self.tables, step, most=max(1, chunks.CHUNK_ELEMENTS // width))

    def result(self) -> TopTriples:
        self._merge()
        relations = self.driver.model.num_relations
        triples = torch.stack([self.keys // relations, self.keys % relations, self.tails], dim=1)
        return TopTriples(self.values, triples.masked_fill(self.tails.unsqueeze(1) < 0, -1))

    def _offer(self, values: Tensor, keys: Tensor, tails: Tensor) -> None:
        if is_readable(values):
            # Nearly all places are empty. A GPU sorts them sooner than the host could wait for their count.
            (rows,) = (tails[:, 0] >= 0).nonzero(as_tuple=True)
            some, places = (tails[rows] >= 0).nonzero(as_tuple=True)
            rows = rows[some]
            values, keys, tails = values[rows, places], keys[rows], tails[rows, places]
        else:
            keys = torch.where(tails < 0, _NO_PAIR, keys.unsqueeze(1))
        if values.numel():
            self.waiting.append((values.flatten(), keys.flatten(), tails.flatten()))
            self.waiting_count += values.numel()
        # A merge sorts the k that are kept, so it waits for as many new ones.
        if self.waiting_count >= self.k:
            self._merge()

    def _merge(self) -> None:
        parts = zip((self.values, self.keys, self.tails), *self.waiting, strict=True)
        values, keys, tails = map(torch.cat, parts)
        # The sorts are stable, and one pair's tied tails come from the kernel in order.
        order = keys.argsort(stable=True)
        order = order[values[order].argsort(descending=True, stable=True)[: self.k]]
        self.values, self.keys, self.tails = values[order], keys[order], tails[order]
        self.waiting, self.waiting_count = [], 0
