"""The few shapes that scoring against every entity takes, cut into blocks of queries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bench.expert import tricks
from bench.expert.paired import Formula
from bench.expert.products import Relations, product
from bench.expert.tiles import by_lanes, tile
from bench.expert.tricks import chunk_elements, fused, varying


class Block(NamedTuple):
    """Scores of some queries. ``raw`` orders the entities, which is all that ranking needs."""

    raw: Tensor
    finish: Callable[[Tensor], Tensor] = lambda raw: raw


@dataclass
class Sweep:
    """``function(*part)`` scores each part in turn. If ``order`` is set, the queries come in that order."""

    function: Callable[..., "Block | Sweep"]
    parts: list[tuple[Tensor, ...]]
    order: Tensor | None = None
    offset: Tensor | None = None

    def shifted(self, offset: Tensor) -> "Sweep":
        """Add a number per query. It changes neither a ranking nor a softmax, so those leave it out."""
        return replace(self, offset=offset.reshape(-1, 1))

    def blocks(self) -> Iterator[Block]:
        for part in self.parts:
            result = self.function(*part)
            yield from result.blocks() if isinstance(result, Sweep) else [result]

    def backward(self, gradient: Callable[[Tensor], Tensor]) -> None:
        """Backpropagate ``gradient(scores)`` while each block is in the cache, then once through the fold."""
        inputs = {id(x): x for part in self.parts for x in part if x.requires_grad}
        leaves = {key: x.detach().requires_grad_() for key, x in inputs.items()}
        for part in self.parts:
            result = self.function(*(leaves.get(id(x), x) for x in part))
            if isinstance(result, Sweep):
                result.backward(gradient)
            else:
                scores = result.finish(result.raw)
                scores.backward(gradient(scores.detach()))
        reached = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
        torch.autograd.backward([inputs[key] for key in reached], list(reached.values()))


def in_blocks(
    function: Callable[..., Block], queries: Sequence[Tensor], shared: Sequence[Tensor], width: int = 1
) -> Sweep:
    """``shared[0]`` has a row per entity, and ``function`` holds ``width`` numbers per score."""
    size = max(64, chunk_elements(shared[0]) // len(shared[0]) // width // 32 * 32)
    if size >= len(queries[0]):
        return Sweep(function, [(*queries, *shared)])
    return Sweep(function, [(*rows, *shared) for rows in zip(*(x.split(size) for x in queries), strict=True)])


def per_relation(
    function: Callable[..., Sweep], query: Tensor, relations: Relations, shared: Sequence[Tensor]
) -> Sweep:
    """``function(queries, *relation rows, *shared)`` transforms the entities once for each relation."""
    order, counts = None, [1] * len(query)
    if relations.ids is not None:
        relations = relations.distinct()
        assert relations.ids is not None
        order, counts = relations.ids.argsort(stable=True), relations.ids.bincount().tolist()
        query = query.index_select(0, order)
    groups = zip(query.split(counts), *(table.unbind() for table in relations.tables), strict=True)
    return Sweep(function, [(*group, *shared) for group in groups], order)


def dot(query: Tensor, table: Tensor, *bias: Tensor) -> Sweep:
    return in_blocks(lambda *operands: Block(product(*operands)), [query], [table, *bias])


def l1_formula(query: Tensor, entity: Tensor) -> Tensor:
    return -(query - entity).abs().sum(2)


def l2_formula(query: Tensor, entity: Tensor) -> Tensor:
    return -(query - entity).square().sum(2).sqrt()


def elementwise(
    formula: Formula, queries: Sequence[Tensor], table: Tensor, constants: Sequence[Tensor] = ()
) -> Sweep:
    count = len(queries)
    lanes = lanes_if_worthwhile(queries[0], table)

    def block(*operands: Tensor) -> Block:
        return Block(tile(formula, operands[:count], operands[count + 1 :], operands[count], lanes))

    return in_blocks(block, queries, [table, *constants])


def lanes_if_worthwhile(query: Tensor, table: Tensor) -> Tensor | None:
    repaid = len(query) >= 256 and query.ndim == 2 and table.is_cpu and "compile" in tricks.enabled
    return by_lanes(table) if repaid else None


def negative_root(raw: Tensor, query: Tensor) -> Tensor:
    """Negative distances, from ``2 <q, e> - |e|^2``."""
    return _negative_root(varying(raw), varying(query))


@fused
def _negative_root(raw: Tensor, query: Tensor) -> Tensor:
    return -(query.square().sum(1, keepdim=True) - raw).clamp_min(1e-30).sqrt()


@fused
def squared_norms(table: Tensor) -> Tensor:
    return table.square().sum(-1)


def l2(query: Tensor, table: Tensor) -> Sweep:
    """The expanded square. For one query, the table's norms would cost as much as the distances."""
    if len(query) == 1:
        return elementwise(l2_formula, [query], table)

    def block(query: Tensor, table: Tensor, bias: Tensor) -> Block:
        return Block(product(2 * query, table, bias), lambda raw: negative_root(raw, query))

    return in_blocks(block, [query], [table, -squared_norms(table)])


def tanh_layer(dots: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return _tanh_layer(varying(dots), varying(bias), varying(weight))


@fused
def _tanh_layer(dots: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    # A sigmoid costs one exponential, far less than Sleef's tanh.
    terms = weight[..., None] * (2 * torch.sigmoid(2 * (dots + bias[..., None])) - 1)
    return terms.sum(1)


def slices(query: Tensor, bias: Tensor, weight: Tensor, table: Tensor) -> Sweep:
    """``sum_k weight_k tanh(<query_k, e> + bias_k)``."""

    def block(query: Tensor, bias: Tensor, weight: Tensor, table: Tensor) -> Block:
        dots = product(query.flatten(0, 1), table).unflatten(0, bias.shape)
        return Block(tanh_layer(dots, bias, weight))

    return in_blocks(block, [query, bias, weight], [table], width=query.shape[1])


def relation_dots(direction: Tensor, ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """``direction @ table.T`` for each distinct relation of a block, and each query's row in it."""
    used, row = ids.unique(return_inverse=True)
    example = torch.empty_like(used).scatter_(0, row, torch.arange(len(ids), device=ids.device))
    return product(direction.index_select(0, example), table), row
