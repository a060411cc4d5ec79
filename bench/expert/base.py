"""What the expert's models share. Each reads the weights of a PyKEEN model with PyKEEN's default formula."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from bench.expert import sweeps
from bench.expert.paired import Rows, paired
from bench.expert.products import Relations, sampled_dots, sampled_squares
from bench.expert.sweeps import Sweep

Tables = list[Tensor]


class Expert:
    """Complex vectors are real and interleaved, as PyKEEN stores them."""

    def __init__(self, model: Any) -> None:
        self.layers = model.interaction
        self.entities, self.relations = (
            [_stored(representation) for representation in representations]
            for representations in (model.entity_representations, model.relation_representations)
        )

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        raise NotImplementedError

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        raise NotImplementedError

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        """``(B, 1)`` scores of three ``(B, 1)`` columns of ids."""
        raise NotImplementedError

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        """``(B, K)`` scores of the tails ``ids``."""
        raise NotImplementedError

    def entity_tables(self) -> Tables:
        return self.entities

    def rows(self, h: Tensor, r: Tensor, t: Tensor) -> list[Rows]:
        parts = (self.entities, h), (self.relations, r), (self.entities, t)
        return [Rows(table, ids) for tables, ids in parts for table in tables]

    def heads_and_tails(self, h: Tensor, t: Tensor) -> Tensor:
        """One gather for both, so that backward fills one gradient."""
        return self.entities[0].index_select(0, torch.cat([h, t])[:, 0])


def _stored(representation: Any) -> Tensor:
    (weight,) = representation.parameters()
    return weight if len(representation.shape) == 1 else weight.view(len(weight), *representation.shape)


class Folded(Expert):
    """A model whose two known parts fold into one vector, which is compared with an entity's."""

    metric: ClassVar[str] = "dot"

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        raise NotImplementedError

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        raise NotImplementedError

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(self.tail_query(h, r), table)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(self.head_query(r, t), table)

    def _sweep(self, query: Tensor, table: Tables) -> Sweep:
        if self.metric == "l1":
            return sweeps.elementwise(sweeps.l1_formula, [query], table[0])
        return sweeps.l2(query, table[0]) if self.metric == "l2" else sweeps.dot(query, *table)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        head, tail = self.heads_and_tails(h, t).chunk(2)
        return paired(dot_formula, self.tail_query([head], Relations(self.relations, r[:, 0])), tail)

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query = self.tail_query(h, r)
        if self.metric == "dot":
            return sampled_dots(query, table[0], ids)
        if self.metric == "l2":
            return -sampled_squares(query, table[0], ids).sqrt()
        return paired(sweeps.l1_formula, query, Rows(table[0], ids))


def dot_formula(query: Tensor, entity: Tensor) -> Tensor:
    return (query * entity).sum(2)


def on_distinct(function: Callable[[Tensor], Tensor], table: Tensor, *ids: Tensor) -> list[Rows]:
    """``function(table)[i]`` for each ``i`` in ``ids``, computed once for each row in use."""
    used, inverse = torch.stack(ids).unique(return_inverse=True)
    transformed = function(table.index_select(0, used))
    return [Rows(transformed, i) for i in inverse]
