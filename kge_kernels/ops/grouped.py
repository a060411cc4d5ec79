"""The projecting forms where they have no kernel: project the candidates once for each group of queries.

The functions stand in for a back end's, and are made of other ops. Their pieces depend on the data, which an
op hides from ``torch.compile``. Backward projects again, so no projected rows are kept. Ranks and top-k read
the ids to find the groups. Scores and losses do so only where that costs no wait.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..definitions import recording
from ..definitions.arguments import Pairs, Sweep
from . import chunks
from .calls import add_gradients, totals_of
from .checks import widen
from .fold import Fold, gather
from .library import traits
from .projections import OPS, unpack

#: A processor does best on pieces that fit its cache.
_PIECES_IN_A_CHUNK = 4
#: Up to so many queries for each relation, a GPU projects for every query sooner than it launches each group.
_FEW_FOR_EACH = 4
#: The fewest queries for which a padded group has room: a tile of the sweep.
_PADDED_SIZE = 128


class _Piece(NamedTuple):
    """Some of the queries, and the rows of the relations that they read: None for all."""

    positions: Tensor
    relation_rows: Tensor | None
    #: For each query, its place among those rows; None where there is one.
    places: Tensor | None = None
    #: Each query's own candidates, if it has any.
    candidate_rows: Tensor | None = None
    #: Which of the positions are no repeats; None for all.
    real: Tensor | None = None


def unique_rows(table: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows, and the ids that pick ``table`` from them."""
    # Bits have a total order even where there is a NaN.
    wide = widen(table.detach()).contiguous()
    bits, ids = torch.unique(wide.view(torch.int32), dim=0, return_inverse=True)
    return bits.view(wide.dtype), ids


class _Groups:
    def __init__(self, x: Sweep, candidate_ids: Tensor | None = None) -> None:
        assert x.weights is not None and x.relation_ids is not None
        recording.refuse()
        self.x, self.ids, self.candidate_ids = x, x.relation_ids, candidate_ids
        self.form, self.count = unpack(x.form, x.weights, x.queries.shape[1]), len(x.candidates[0])
        self.synchronous, self.room = traits(x.queries).synchronous, chunks.elements(x.queries)

    def sweeps(self, wait: bool) -> Iterator[tuple[Tensor, Sweep]]:
        """Each piece's positions and ordinary sweep."""
        form, count = self.form, len(self.ids)
        readable = (wait or self.synchronous) and self.candidate_ids is None
        if readable and len(form.relations) >= count > 1 and len(self.ids.unique()) == count:
            # The caller may have gathered the relations.
            relations, self.ids = unique_rows(gather(form.relations, self.ids))
            self.form = form._replace(relations=relations)
        for piece in self._pieces(wait):
            yield piece.positions, self._sweep(piece, self._gathered(piece))

    def scores(self, out: Tensor) -> None:
        for positions, part in self.sweeps(wait=False) if out.numel() else ():
            out.index_copy_(0, positions, _scores(part))

    def backward(self, grads: list[Tensor], slots: list[int], grad: Tensor) -> None:
        *totals, of_weights = totals_of(grads, slots)
        if of_weights is None:
            totals += [None] * (1 + len(self.form.shared))
        else:
            views = unpack(self.x.form, of_weights, self.x.queries.shape[1])
            totals += [views.relations, *views.shared]
        for piece in self._pieces(wait=False) if grad.numel() else ():
            upstream = grad[piece.positions]
            upstream = upstream if piece.real is None else upstream.where(piece.real.unsqueeze(1), 0)

            def again(tables: list[Tensor], piece: _Piece = piece, upstream: Tensor = upstream) -> Any:
                return _scores(self._sweep(piece, tables)), upstream

            add_gradients(totals, self._gathered(piece), again, self._rows(piece))

    def _rows(self, piece: _Piece) -> list[Tensor | None]:
        candidates = [piece.candidate_rows] * len(self.x.candidates)
        return [piece.positions, *candidates, piece.relation_rows, *[None] * len(self.form.shared)]

    def _gathered(self, piece: _Piece) -> list[Tensor]:
        tables = [self.x.queries, *self.x.candidates, self.form.relations, *self.form.shared]
        return [widen(gather(table, ids)) for table, ids in zip(tables, self._rows(piece), strict=True)]

    def _sweep(self, piece: _Piece, tables: list[Tensor]) -> Sweep:
        at = 1 + len(self.x.candidates)
        (queries, *candidates), (relations, *shared) = tables[:at], tables[at:]
        form = self.form._replace(relations=relations, shared=shared)
        if self.candidate_ids is None or piece.places is None:
            return form.sweep(queries, candidates, piece.places)
        rows, count = Fold([queries], [None], "row"), self.candidate_ids.shape[1]
        return Sweep.given(form.pairs(rows, candidates, None, piece.places, count))

    def _pieces(self, wait: bool) -> Iterator[_Piece]:
        (ids, order), each = self.ids.sort(stable=True), self.count * self.form.width
        if self.candidate_ids is not None:
            share = _PIECES_IN_A_CHUNK if self.synchronous else 1
            each = self.candidate_ids.shape[1] * self.form.width * share
            for some in chunks.slices(len(ids), each, ids):
                rows, places, own = None, ids[some], self.candidate_ids[order[some]].flatten()
                if self.synchronous:
                    rows, places = places.unique_consecutive(return_inverse=True)
                yield _Piece(order[some], rows, places, own)
        elif wait or self.synchronous:
            used, places, sizes = ids.unique_consecutive(return_inverse=True, return_counts=True)
            for groups, some in self._batches(sizes.tolist()):
                several = groups.stop - groups.start > 1
                yield _Piece(order[some], used[groups], places[some] - groups.start if several else None)
        elif 2 * each <= self.room and len(ids) <= _FEW_FOR_EACH * len(self.form.relations):
            for some in chunks.slices(len(ids), each, ids):
                yield _Piece(order[some], ids[some], torch.arange(len(ids[some]), device=ids.device))
        else:
            yield from _padded(ids, order, len(self.form.relations))

    def _batches(self, sizes: list[int]) -> Iterator[tuple[slice, slice]]:
        """The groups that are projected together, and their queries. A small one costs a GPU its launches."""
        room = 0 if self.synchronous else self.room // max(1, self.count)
        first = start = stop = 0
        for group, size in enumerate(sizes):
            # Each pair of a batch takes an id and a score, and reads its candidate from the cache.
            if group and max((group - first + 1) * self.form.width, 2 * (stop + size - start)) > room:
                yield slice(first, group), slice(start, stop)
                first, start = group, stop
            stop += size
        if sizes:
            yield slice(first, len(sizes)), slice(start, stop)


def _scores(x: Sweep) -> Tensor:
    return OPS.sweep(*x.flat()) if x.candidates else x.queries


def _padded(ids: Tensor, order: Tensor, relations: int) -> Iterator[_Piece]:
    """Groups of sorted queries, whose number and size follow from the shapes alone."""
    size = max(1, min(len(ids), max(_PADDED_SIZE, len(ids) // relations)))
    count = relations + len(ids) // size
    if len(ids) <= count:
        return map(_Piece, order.split(1), ids.split(1))
    numbers = torch.arange(len(ids), device=ids.device)
    opens = (numbers - torch.searchsorted(ids, ids)) % size == 0
    starts = torch.searchsorted(opens.cumsum(0) - 1, numbers[: count + 1]).unsqueeze(1)
    places = starts[:-1] + numbers[:size]
    members = places.minimum(starts[1:] - 1)
    groups = zip(order[members], ids[members[:, :1]], places == members, strict=True)
    return (_Piece(positions, row, real=real) for positions, row, real in groups)


def _of_pairs(x: Pairs) -> _Groups:
    """The op has folded its queries."""
    return _Groups(Sweep(x.operands[0], x.candidates, x.weights, x.relation_ids, x.form), x.candidate_ids)


def paired(out: Tensor, x: Pairs) -> None:
    _of_pairs(x).scores(out)


def paired_backward(grads: list[Tensor], slots: list[int], grad: Tensor, x: Pairs) -> None:
    _of_pairs(x).backward(grads, slots, grad)


def sweep(out: Tensor, x: Sweep) -> None:
    _Groups(x).scores(out)


def sweep_backward(grads: list[Tensor], slots: list[int], grad: Tensor, x: Sweep) -> None:
    _Groups(x).backward(grads, slots, grad)


def _at(x: Tensor | None, positions: Tensor) -> Tensor | None:
    return None if x is None else x[positions]


def sweep_rank(
    counts: Tensor, nan: Tensor, x: Sweep, targets: Tensor, spans: Tensor | None, *rest: Any
) -> None:
    nan.zero_()
    for at, part in _Groups(x).sweeps(wait=True):
        counts[at], found = OPS.sweep_rank(*part.flat(targets[at], _at(spans, at), *rest))
        nan |= found


def sweep_topk(values: Tensor, ids: Tensor, nan: Tensor, x: Sweep, spans: Tensor | None, *rest: Any) -> None:
    nan.zero_()
    for at, part in _Groups(x).sweeps(wait=True):
        values[at], ids[at], found = OPS.sweep_topk(*part.flat(_at(spans, at), *rest, values.shape[1]))
        nan |= found


def _chunks(x: Sweep) -> list[Tensor]:
    """The queries whose scores a loss holds at once. Sorted, few relations are in two chunks."""
    assert x.relation_ids is not None
    order = x.relation_ids.argsort(stable=True)
    return [order[some] for some in chunks.slices(len(order), len(x.candidates[0]), order)]


def sweep_loss(losses: Tensor, normalizers: Tensor, x: Sweep, spans: Tensor, *labels: Any) -> None:
    for at in _chunks(x):
        losses[at], normalizers[at] = OPS.sweep_loss(
            *Sweep.given(_scores(x.part(at))).flat(spans[at], *labels)
        )


def _through_scores(
    grads: list[Tensor], slots: list[int], x: Sweep, gradient: Callable[[Tensor, Sweep], Tensor]
) -> None:
    """Fill ``grads``, given the ``gradient`` of the scores at some positions."""
    assert x.weights is not None and x.relation_ids is not None
    totals, relation_ids = totals_of(grads, slots), x.relation_ids
    for at in _chunks(x):

        def again(tables: list[Tensor], at: Tensor = at) -> tuple[Tensor, Tensor]:
            queries, *candidates, weights = tables
            scores = _scores(Sweep(queries, candidates, weights, relation_ids[at], x.form))
            return scores, gradient(at, Sweep.given(scores.detach()))

        add_gradients(totals, [x.queries[at], *x.candidates, x.weights], again, [at])


def sweep_loss_backward(
    grads: list[Tensor],
    slots: list[int],
    grad: Tensor,
    normalizers: Tensor,
    x: Sweep,
    spans: Tensor,
    *labels: Any,
) -> None:
    def gradient(at: Tensor, given: Sweep) -> Tensor:
        return OPS.sweep_loss_backward(grad[at], normalizers[at], *given.flat(spans[at], *labels, [0]))[0]

    _through_scores(grads, slots, x, gradient)


def sweep_loss_gradients(
    total: Tensor, grads: list[Tensor], slots: list[int], x: Sweep, spans: Tensor, *rest: Any
) -> None:
    *labels, divisor = rest

    def gradient(at: Tensor, given: Sweep) -> Tensor:
        share, of_scores = OPS.sweep_loss_gradients(*given.flat(spans[at], *labels, [0], divisor))
        total.add_(share)
        return of_scores

    total.zero_()
    _through_scores(grads, slots, x, gradient)
