"""A formula that is no matrix product, for each query against every row of a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.expert import tricks
from bench.expert.paired import Formula, row_gradients
from bench.expert.tricks import chunk_elements, fused, strided, varying

LANES = 16
UNROLL = 8


def by_lanes(table: Tensor) -> Tensor:
    """``(N / LANES, d, LANES)``: a vector then spans entities, and needs no horizontal sum."""
    return (
        functional.pad(table.detach(), (0, 0, 0, -len(table) % LANES))
        .unflatten(0, (-1, LANES))
        .mT.contiguous()
    )


def tile(
    formula: Formula,
    queries: Sequence[Tensor],
    constants: Sequence[Tensor],
    table: Tensor,
    lanes: Tensor | None,
) -> Tensor:
    """``(B, N)`` scores. ``formula(*queries, *constants, table)`` broadcasts, and reduces dimension 2."""
    return _Tile.apply(formula, len(queries), lanes, *queries, *constants, table)


@fused
def _scores(formula: Formula, queries: list[Tensor], constants: list[Tensor], table: Tensor) -> Tensor:
    """Queries come in groups. Inductor fuses a group's sums into one loop, which loads each row once."""

    def spread(x: Tensor) -> Tensor:
        return x[:, None, :, None] if table.ndim == 3 else x[:, None]

    parts = [
        formula(*(spread(x[:, i]) for x in queries), *map(spread, constants), table[None])
        for i in range(queries[0].shape[1])
    ]
    return torch.stack(parts, 1).flatten(0, 1).flatten(1)


def _eager_shape(query: Tensor, table: Tensor) -> tuple[int, int]:
    """Queries and entities per step when the broadcast is really built."""
    pairs = max(1, chunk_elements(table) // 8 // query[0].numel())
    return max(1, pairs // len(table)), pairs


def _windows(scores: Tensor, height: int, width: int) -> Iterator[tuple[slice, slice]]:
    for top in range(0, scores.shape[0], height):
        for left in range(0, scores.shape[1], width):
            yield slice(top, top + height), slice(left, left + width)


class _Tile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, count: int, lanes: Tensor | None, *operands: Tensor) -> Tensor:
        *others, table = (x.detach() for x in operands)
        queries, constants = others[:count], others[count:]
        ctx.arguments = formula, queries, constants, table
        batch = len(queries[0])
        if "compile" not in tricks.enabled:
            height, width = _eager_shape(queries[0], table)
            scores = table.new_empty(batch, len(table))
            for rows, columns in _windows(scores, height, width):
                scores[rows, columns] = _scores(
                    formula, [x[rows, None] for x in queries], constants, table[columns]
                )
            return scores
        unroll = UNROLL if batch > UNROLL else 1
        padded = (torch.cat([x, x[: -batch % unroll]]) for x in queries)
        groups = [varying(x.unflatten(0, (-1, unroll))) for x in padded]
        return _scores(formula, groups, constants, table if lanes is None else lanes)[:batch, : len(table)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        formula, queries, constants, table = ctx.arguments
        operands = [*queries, *constants, table]
        needed = ctx.needs_input_grad[3:]
        totals = [torch.zeros_like(x) if wanted else None for x, wanted in zip(operands, needed, strict=True)]
        height, width = _eager_shape(queries[0], table)
        if "compile" in tricks.enabled:
            # Each query walks the table column by column, so its part should stay in the L2 cache.
            height, width = len(grad), chunk_elements(table) // 32 // table.shape[1]
        for rows, columns in _windows(grad, height, width):
            windows = [*[rows] * len(queries), *[slice(None)] * len(constants), columns]
            parts = [varying(x[window, None]) for x, window in zip(operands[:-1], windows, strict=False)]
            parts.append(varying(table[columns][None], dims=2))
            incoming = varying(strided(grad[rows, columns]), dims=2)
            gradients = row_gradients(formula, parts, [None] * len(parts), incoming, needed)
            for total, window, gradient in zip(totals, windows, gradients, strict=True):
                if total is not None and gradient is not None:
                    total[window] += gradient.flatten(0, 1)
        return None, None, None, *totals
