"""``sweep``: B queries against the same N candidates, and its reductions that keep no scores.

The form ``given`` takes no candidates: its queries are ``(B, N)`` scores that were made some other way, so
that formulas without a kernel share the reductions.

A set of candidates per query is ``spans`` ``(B, 2)`` and ``members``: query b owns
``members[spans[b, 0]:spans[b, 1]]``, in strictly increasing order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from ..definitions.forms import SCHEMA, Form
from . import grouped
from .checks import COMPUTE_DTYPES, check_ids, check_like, check_relation_ids, check_tables, dense_rows
from .fold import Fold
from .forms import check_form
from .library import (
    allocate_gradients,
    backend,
    define,
    differentiable,
    no_gradient,
    no_second_derivative,
    optional,
)
from .projections import fit, has_kernel, unpack

#: Up to this share of a chunk, projecting every pair takes less time than a loop over the relations.
_SMALL = 0.25


def kernels(form: Form, like: Tensor) -> Any:
    """The back end, or the portable functions that stand in for it."""
    return backend(like) if has_kernel(form, like) else grouped


def small_scores(x: Sweep) -> Tensor | None:
    """The scores of a projecting form without a kernel, if all pairs can be projected at once."""
    if x.weights is None or x.relation_ids is None or has_kernel(x.form, x.queries):
        return None
    (shape, _, device), form = scores_like(checked(x)), unpack(x.form, x.weights, x.queries.shape[1])
    if not fit(form, shape[0] * shape[1], _SMALL):
        return None
    ids, queries = torch.arange(shape[1], device=device).expand(shape), Fold([x.queries], [None], "row")
    return form.pairs(queries, x.candidates, ids, x.relation_ids, shape[1]).view(shape)


def define_sweep(
    name: str,
    own: str,
    returns: str,
    allocate: Callable[..., Any],
    launch: Callable[..., None],
    leading: Sequence[str] = (),
    scores: Callable[[Sweep], Tensor | None] | None = None,
) -> Any:
    """Define an op on ``Sweep.flat``'s arguments, after some ``leading`` tensors.

    ``allocate`` and ``launch`` get the leading tensors, a checked ``Sweep``, and the op's ``own`` arguments.
    Where ``scores`` makes a sweep's scores by other ops, the op takes those as given.
    """
    count = len(leading)

    def allocate_flat(*args: Any) -> Any:
        x, rest = Sweep.of(args[count:])
        return allocate(*args[:count], checked(x), *rest)

    def launch_flat(results: Any, *args: Any) -> None:
        x, rest = Sweep.of(args[count:])
        launch(results, *args[:count], _for_kernels(x), *rest)

    def portable(*args: Any) -> Any:
        x, rest = Sweep.of(args)
        given = scores and scores(x)
        return given if given is None or not own else op(*Sweep.given(given).flat(*rest))

    arguments = [f"Tensor {tensor}" for tensor in leading]
    arguments += [
        "Tensor queries, Tensor[] candidates, Tensor? weights",
        SCHEMA,
        own,
        "Tensor? relation_ids=None",
    ]
    schema = f"{name}({', '.join(filter(None, arguments))}) -> {returns}"
    op = define(schema, allocate_flat, launch_flat, scores and portable)
    return op


def checked(x: Sweep) -> Sweep:
    _, device = check_tables(queries=[x.queries], candidates=x.candidates, weights=optional(x.weights))
    if x.form != Form("given") or x.candidates or x.weights is not None:
        check_form(x.form, x.queries.shape[1], x.candidates, x.weights)
    check_relation_ids(x.form, x.relation_ids, x.queries.shape[0], device)
    return x


def _for_kernels(x: Sweep) -> Sweep:
    """Queries in the compute dtype, and tables with dense rows."""
    queries = dense_rows(x.queries if x.queries.dtype.itemsize >= 4 else x.queries.float())
    weights = None if x.weights is None else dense_rows(x.weights)
    return Sweep(queries, list(map(dense_rows, x.candidates)), weights, x.relation_ids, x.form)


def scores_like(x: Sweep) -> tuple[tuple[int, int], torch.dtype, torch.device]:
    """The shape, dtype and device of the scores."""
    count = x.candidates[0].shape[0] if x.candidates else x.queries.shape[1]
    return (x.queries.shape[0], count), COMPUTE_DTYPES[x.queries.dtype], x.queries.device


def sweep_gradients(x: Sweep, slots: list[int]) -> list[Tensor]:
    return allocate_gradients([x.queries, *x.candidates, *optional(x.weights)], slots, scores_like(x)[1])


def check_sets(spans: Tensor | None, members: Tensor | None, queries: Tensor) -> None:
    if (spans is None) != (members is None):
        raise ValueError("spans and members must be given together, got one of them")
    if spans is not None and members is not None:
        check_like("spans", spans, (queries.shape[0], 2), torch.int64, queries.device)
        check_like("members", members, (members.numel(),), torch.int64, queries.device)


def _allocate(x: Sweep) -> Tensor:
    shape, dtype, _ = scores_like(x)
    return x.queries.new_empty(shape, dtype=dtype)


def _allocate_backward(grad: Tensor, x: Sweep, slots: list[int]) -> list[Tensor]:
    check_like("grad", grad, *scores_like(x))
    return sweep_gradients(x, slots)


def _allocate_rank(
    x: Sweep, targets: Tensor, spans: Tensor | None, members: Tensor | None, competitors: int
) -> tuple[Tensor, Tensor]:
    (queries, candidates), _, device = scores_like(x)
    check_ids("targets", targets, device)
    if targets.shape[0] != queries:
        raise ValueError(f"targets must have one id for each of {queries} queries, got {targets.shape[0]}")
    if not 0 <= competitors <= candidates:
        raise ValueError(f"competitors must be between 0 and {candidates}, got {competitors}")
    check_sets(spans, members, x.queries)
    return targets.new_empty((queries, 2), dtype=torch.int64), targets.new_empty((), dtype=torch.bool)


def _allocate_topk(
    x: Sweep, spans: Tensor | None, members: Tensor | None, floor: Tensor | None, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    (queries, _), dtype, device = scores_like(x)
    check_sets(spans, members, x.queries)
    if floor is not None:
        check_like("floor", floor, (), dtype, device)
    if k < 0:
        raise ValueError(f"k must not be negative, got {k}")
    values = x.queries.new_empty((queries, k), dtype=dtype)
    return values, values.new_empty((queries, k), dtype=torch.int64), values.new_empty((), dtype=torch.bool)


#: Returns the ``(B, N)`` scores.
sweep = define_sweep(
    "sweep", "", "Tensor", _allocate, lambda out, x: kernels(x.form, out).sweep(out, x), scores=small_scores
)
sweep_backward = define_sweep(
    "sweep_backward",
    "int[] slots",
    "Tensor[]",
    _allocate_backward,
    lambda grads, grad, x, slots: kernels(x.form, grad).sweep_backward(grads, slots, dense_rows(grad), x),
    leading=["grad"],
)
differentiable(sweep, 3, lambda args, _, grads, slots: sweep_backward(grads[0], *args[:-1], slots, args[-1]))
differentiable(sweep_backward, 4, no_second_derivative)

#: Returns ``(B, 2)``, how many candidates score above each query's target and how many tie with it, and
#: whether any score was NaN. The first ``competitors`` candidates count, less the target and the set.
sweep_rank = define_sweep(
    "sweep_rank",
    "Tensor targets, Tensor? spans, Tensor? members, SymInt competitors",
    "(Tensor, Tensor)",
    _allocate_rank,
    lambda results, x, *own: kernels(x.form, x.queries).sweep_rank(*results, x, *own),
    scores=small_scores,
)
no_gradient(sweep_rank)

#: Returns each query's k best scores outside its set (and not below ``floor``), their ids, and whether any
#: score was NaN. Ties go to the lower id; missing places hold -inf and -1.
sweep_topk = define_sweep(
    "sweep_topk",
    "Tensor? spans, Tensor? members, Tensor? floor, SymInt k",
    "(Tensor, Tensor, Tensor)",
    _allocate_topk,
    lambda results, x, spans, members, floor, k: kernels(x.form, x.queries).sweep_topk(
        *results, x, spans, members, floor
    ),
    scores=small_scores,
)
no_gradient(sweep_topk)
