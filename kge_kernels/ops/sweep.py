"""``sweep``: B queries against the same N candidates, and its reductions that keep no scores.

The form ``given`` takes no candidates: its queries are ``(B, N)`` scores that were made some other way, so
that formulas without a kernel share the reductions.

A set of candidates per query is ``spans`` ``(B, 2)`` and ``members``: query b owns
``members[spans[b, 0]:spans[b, 1]]``, in strictly increasing order.
"""

from typing import Any

import torch
from torch import Tensor

from ..definitions.forms import SCHEMA, Form, check_form
from .checks import check_ids, check_like, check_tables, dense_rows
from .library import (
    allocate_gradients,
    backend,
    define,
    differentiable,
    no_gradient,
    no_second_derivative,
    optional,
)

ARGUMENTS = f"Tensor queries, Tensor[] candidates, Tensor? weights, {SCHEMA}"
#: How many of a sweep op's first arguments are ``ARGUMENTS``.
COMMON = 8


def check_sweep(
    queries: Tensor, candidates: list[Tensor], weights: Tensor | None, *form: Any
) -> tuple[int, int, torch.dtype]:
    """Return the numbers of queries and of candidates, and the compute dtype."""
    dtype, _ = check_tables(queries=[queries], candidates=candidates, weights=optional(weights))
    if Form(*form) == Form("given") and not candidates and weights is None:
        return queries.shape[0], queries.shape[1], dtype
    check_form(Form(*form), queries.shape[1], candidates, weights)
    return queries.shape[0], candidates[0].shape[0], dtype


def check_sets(spans: Tensor | None, members: Tensor | None, queries: Tensor) -> None:
    if (spans is None) != (members is None):
        raise ValueError("spans and members must be given together, got one of them")
    if spans is not None and members is not None:
        check_like("spans", spans, (queries.shape[0], 2), torch.int64, queries.device)
        check_like("members", members, (members.numel(),), torch.int64, queries.device)


def kernel_arguments(
    queries: Tensor, candidates: list[Tensor], weights: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    """Queries in the compute dtype, tables with dense rows, and all else contiguous."""
    return (
        dense_rows(queries if queries.dtype.itemsize >= 4 else queries.float()),
        list(map(dense_rows, candidates)),
        None if weights is None else dense_rows(weights),
        *(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in rest),
    )


def _allocate(*args: Any) -> Tensor:
    queries, candidates, dtype = check_sweep(*args)
    return args[0].new_empty((queries, candidates), dtype=dtype)


def _launch(out: Tensor, *args: Any) -> None:
    backend(out).sweep(out, *kernel_arguments(*args))


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    queries, candidates, dtype = check_sweep(*args[:-1])
    check_like("grad", grad, (queries, candidates), dtype, args[0].device)
    return allocate_gradients([args[0], *args[1], *optional(args[2])], args[-1], dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    backend(grad).sweep_backward(grads, args[-1], dense_rows(grad), *kernel_arguments(*args[:-1]))


def _allocate_rank(*args: Any) -> tuple[Tensor, Tensor]:
    queries, candidates, _ = check_sweep(*args[:COMMON])
    targets, spans, members, competitors = args[COMMON:]
    check_ids("targets", targets, args[0].device)
    if targets.shape[0] != queries:
        raise ValueError(f"targets must have one id for each of {queries} queries, got {targets.shape[0]}")
    if not 0 <= competitors <= candidates:
        raise ValueError(f"competitors must be between 0 and {candidates}, got {competitors}")
    check_sets(spans, members, args[0])
    return targets.new_empty((queries, 2), dtype=torch.int64), targets.new_empty((), dtype=torch.bool)


def _launch_rank(results: tuple[Tensor, Tensor], *args: Any) -> None:
    backend(args[0]).sweep_rank(*results, *kernel_arguments(*args))


def _allocate_topk(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    queries, _, dtype = check_sweep(*args[:COMMON])
    spans, members, floor, k = args[COMMON:]
    check_sets(spans, members, args[0])
    if floor is not None:
        check_like("floor", floor, (), dtype, args[0].device)
    if k < 0:
        raise ValueError(f"k must not be negative, got {k}")
    values = args[0].new_empty((queries, k), dtype=dtype)
    return values, torch.empty_like(values, dtype=torch.int64), values.new_empty((), dtype=torch.bool)


def _launch_topk(results: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    backend(args[0]).sweep_topk(*results, *kernel_arguments(*args[:-1]))


#: Returns the ``(B, N)`` scores.
sweep = define(f"sweep({ARGUMENTS}) -> Tensor", _allocate, _launch)
sweep_backward = define(
    f"sweep_backward(Tensor grad, {ARGUMENTS}, int[] slots) -> Tensor[]", _allocate_backward, _launch_backward
)
differentiable(sweep, 3, lambda args, _, grads, slots: sweep_backward(grads[0], *args, slots))
differentiable(sweep_backward, 4, no_second_derivative)

#: Returns ``(B, 2)``, how many candidates score above each query's target and how many tie with it, and
#: whether any score was NaN. The first ``competitors`` candidates count, less the target and the set.
sweep_rank = define(
    f"sweep_rank({ARGUMENTS}, Tensor targets, Tensor? spans, Tensor? members, SymInt competitors)"
    " -> (Tensor, Tensor)",
    _allocate_rank,
    _launch_rank,
)
no_gradient(sweep_rank)

#: Returns each query's k best scores outside its set (and not below ``floor``), their ids, and whether any
#: score was NaN. Ties go to the lower id; missing places hold -inf and -1.
sweep_topk = define(
    f"sweep_topk({ARGUMENTS}, Tensor? spans, Tensor? members, Tensor? floor, SymInt k)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_topk,
    _launch_topk,
)
no_gradient(sweep_topk)
