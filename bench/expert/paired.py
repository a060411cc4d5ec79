"""A formula on gathered rows: the gather is fused, and gradients are added to the tables chunk by chunk."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench.expert.products import product
from bench.expert.tricks import chunk_elements, fused, strided, varying

Formula = Callable[..., Tensor]
Derivative = Callable[..., Sequence[Tensor]]

# ``derivative(grad, *operands)`` for the formulas where it beats what autograd derives.
DERIVATIVES: dict[Formula, Derivative] = {}


class Rows(NamedTuple):
    """``table[ids]``, not yet gathered. The ids are ``(B, 1)`` or ``(B, K)``."""

    table: Tensor
    ids: Tensor


def paired(formula: Formula, *operands: Rows | Tensor) -> Tensor:
    """``(B, K)`` scores. A tensor holds one row per query, or a single row for all of them.

    The formula sees every operand as ``(B or 1, K or 1, ...)``.
    """
    tables = [x.table if isinstance(x, Rows) else x[:, None] for x in operands]
    ids = [x.ids if isinstance(x, Rows) else None for x in operands]
    batch = max(len(table if i is None else i) for table, i in zip(tables, ids, strict=True))
    width = sum(t[0].numel() * (1 if i is None else i.shape[1]) for t, i in zip(tables, ids, strict=True))
    step = max(1, chunk_elements(tables[0]) // 2 // width)
    if not tables[0].is_cpu:
        return _score(formula, tables, ids)
    return _Chunked.apply(formula, ids, batch, step, *tables)


def _gather(tables: Sequence[Tensor], ids: Sequence[Tensor | None]) -> list[Tensor]:
    return [
        table if i is None else functional.embedding(i, table.flatten(1)).unflatten(-1, table.shape[1:])
        for table, i in zip(tables, ids, strict=True)
    ]


@fused
def _score(formula: Formula, tables: Sequence[Tensor], ids: Sequence[Tensor | None]) -> Tensor:
    return formula(*_gather(tables, ids))


def row_gradients(
    formula: Formula,
    tables: Sequence[Tensor],
    ids: Sequence[Tensor | None],
    grad: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each gathered operand that needs one."""
    return _row_gradients(formula, DERIVATIVES.get(formula), tables, ids, grad, needed)


@fused
def _row_gradients(
    formula: Formula,
    derivative: Derivative | None,
    tables: Sequence[Tensor],
    ids: Sequence[Tensor | None],
    grad: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    operands = _gather(tables, ids)
    gradients = derivative(grad, *operands) if derivative else torch.func.vjp(formula, *operands)[1](grad)
    return [gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)]


def _chunks(
    tables: Sequence[Tensor], ids: Sequence[Tensor | None], batch: int, step: int
) -> Iterator[tuple[slice, list[Tensor], list[Tensor | None]]]:
    tables = [table.detach() for table in tables]
    for start in range(0, batch, step):
        rows = slice(start, start + step)
        yield (
            rows,
            [
                t if i is not None or len(t) == 1 else varying(t[rows])
                for t, i in zip(tables, ids, strict=True)
            ],
            [None if i is None else varying(i[rows]) for i in ids],
        )


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, formula: Formula, ids: list[Tensor | None], batch: int, step: int, *tables: Tensor
    ) -> Tensor:
        ctx.arguments = formula, [None if i is None else strided(i) for i in ids], batch, step, tables
        chunks = _chunks(tables, ctx.arguments[1], batch, step)
        return torch.cat([_score(formula, parts, part_ids) for _, parts, part_ids in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        formula, ids, batch, step, tables = ctx.arguments
        grad = strided(grad)
        # Heads and tails add into one gradient where they read one table.
        totals = {key: torch.zeros_like(table) for key, table in {id(t): t for t in tables}.items()}
        for rows, parts, part_ids in _chunks(tables, ids, batch, step):
            gradients = row_gradients(formula, parts, part_ids, varying(grad[rows]), ctx.needs_input_grad[4:])
            for table, i, gradient in zip(tables, part_ids, gradients, strict=True):
                total = totals[id(table)]
                if gradient is None:
                    continue
                if i is None:
                    (total if len(total) == 1 else total[rows]).add_(gradient)
                else:
                    total.index_add_(0, i.flatten(), gradient.flatten(0, 1))
        return None, None, None, None, *(totals.pop(id(table), None) for table in tables)


def projected(formula: Formula, query: Tensor, matrices: Tensor, relations: Tensor, rows: Rows) -> Tensor:
    """``formula(query, matrices[relations] @ rows)``, with one product for the rows that share a relation."""
    if query.is_cpu:
        return _Projected.apply(formula, query, matrices, relations, *rows)
    return _score(
        formula, [query[:, None], functional.embedding(*rows[::-1]) @ matrices[relations].mT], [None] * 2
    )


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        formula: Formula,
        query: Tensor,
        matrices: Tensor,
        relations: Tensor,
        table: Tensor,
        ids: Tensor,
    ) -> Tensor:
        used, counts = relations.unique(return_counts=True)
        step = max(1, chunk_elements(table) // 8 // ids.shape[1] // table.shape[1])
        groups = zip(used.tolist(), relations.argsort().split(counts.tolist()), strict=True)
        ctx.chunks, scores = [], query.new_empty(ids.shape)
        for relation, group in groups:
            for rows in group.split(step):
                entities = ids[rows].flatten()
                images = product(table.index_select(0, entities), matrices[relation])
                operands = [varying(query[rows, None]), varying(images.unflatten(0, (len(rows), -1)))]
                scores[rows] = _score(formula, operands, [None] * 2)
                ctx.chunks.append((relation, rows, entities, operands))
        ctx.formula = formula
        ctx.save_for_backward(query, matrices, table)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, matrices, table = ctx.saved_tensors
        grad_query, grad_matrices, grad_table = map(torch.zeros_like, ctx.saved_tensors)
        for relation, rows, entities, operands in ctx.chunks:
            incoming = varying(strided(grad[rows]))
            for_query, for_images = row_gradients(ctx.formula, operands, [None] * 2, incoming, [True] * 2)
            assert for_query is not None and for_images is not None
            grad_query[rows], for_images = for_query[:, 0], for_images.flatten(0, 1)
            grad_matrices[relation] += product(for_images.T, table.index_select(0, entities).T)
            grad_table.index_add_(0, entities, product(for_images, matrices[relation].T))
        return None, grad_query, grad_matrices, None, grad_table, None
