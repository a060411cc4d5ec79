"""Interactions that pass head and relation through layers, and multiply the result with the tail."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ..definitions.arguments import Sweep
from ..ops import Form
from ..query.broadcast import Batch, Shape, broadcast_shapes
from ..query.layers import is_dynamic
from ..query.query import Fused, Query, Reduction, candidates_each
from ..query.rows import Expression, Rows, concat
from .interaction import Interaction


class NetworkInteraction(Interaction, ABC):
    """``<network(h, r), t>``, plus the tail's bias if it has one.

    While dropout or BatchNorm is training, the layers run on each pair of head and relation, as they do
    in PyKEEN. Otherwise they are a fixed function, which a subclass may rearrange.
    """

    @abstractmethod
    def layers(self) -> Iterable[nn.Module | None]:
        """All that ``network`` calls."""

    @abstractmethod
    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        """One row for each position of ``shape``, to which the two batches broadcast."""

    @abstractmethod
    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        """The same for equally many heads and relations, while no layer is dynamic."""

    @abstractmethod
    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query: ...

    @property
    def has_dynamic_layers(self) -> bool:
        return any([is_dynamic(layer) for layer in self.layers()])

    def network_rows(self, h: Rows, r: Rows) -> Rows:
        shape = (h.size,)
        return Rows(self.network(Batch(h, shape), Batch(r, shape), shape))

    def tail_query(self, h: Rows, r: Rows) -> Query:
        rows = self.network_rows(h, r) if self.has_dynamic_layers else self.fixed_network(h, r)
        return self._product.tail_query(rows, ())

    def head_query(self, r: Rows, t: Any) -> Query:
        tails = [t] if isinstance(t, Rows) else t
        if not self.has_dynamic_layers:
            return self.fixed_head_query(r, tails)
        shape = (r.size, 1)
        known = [Batch(r, shape)], [Batch(rows, shape) for rows in tails]
        return EachPair(r.size, lambda heads: self.broadcast_scores([heads], *known))

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        if not self.has_dynamic_layers:
            return super().broadcast_scores(h, r, t)
        # Checked first, so that bad shapes leave the statistics as they are.
        broadcast_shapes([batch.shape for batch in (*h, *r, *t)])
        shape = broadcast_shapes([h[0].shape, r[0].shape])
        return self._product.broadcast_scores([Batch(Rows(self.network(h[0], r[0], shape)), shape)], [], t)

    @property
    def _product(self) -> "_Product":
        return PRODUCTS[len(self.entity_shape) - 1]


class _Product(Interaction):
    """What is left after the network."""

    def __init__(self, biased: bool) -> None:
        super().__init__()
        self.biased = biased

    def tail_query(self, h: Expression, r: tuple[()]) -> Query:
        return Fused(Form("dot", candidate_bias=self.biased), h)

    def head_query(self, r: tuple[()], t: Any) -> Query:
        return Fused(Form("dot", query_bias=self.biased), concat(*t) if self.biased else t)


PRODUCTS = (_Product(biased=False), _Product(biased=True))


class EachPair(Query):
    """Queries that are scored in one piece, because BatchNorm takes its statistics over all pairs."""

    def __init__(self, size: int, scores: Callable[[Batch], Tensor]) -> None:
        self.size, self.scores = size, scores

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        return self.scores(Batch(candidates[0], (self.size, candidates_each(candidates, self.size))))

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        return self.scores(Batch(Rows(candidates[0]), (1, candidates[0].shape[0])))

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        return reduction(Sweep.given(self.sweep(candidates)), slice(None))
