"""``sweep``: B queries against the same N candidates, and its reductions that keep no scores.

The form ``given`` takes no candidates: its queries are ``(B, N)`` scores that were made some other way, so
that formulas without a kernel share the reductions.

A *filter* gives each query some candidates, like a CSR matrix: ``members`` are its indices, and ``spans`` are
two offsets for each row. Query b has ``members[spans[b, 0]:spans[b, 1]]``, in strictly increasing order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from ..definitions.forms import SCHEMA, Form
from . import grouped
from .calls import Result, define_call
from .checks import check_ids, check_like, check_relation_ids, check_tables, dense_rows, widen
from .fold import Fold
from .forms import check_form
from .library import backend, optional
from .projections import fit, has_kernel, unpack

ARGUMENTS = f"Tensor queries, Tensor[] candidates, Tensor? weights, {SCHEMA}"
RELATION_IDS = "Tensor? relation_ids=None"
#: Up to this share of a chunk, projecting every pair takes less time than a loop over the relations.
_SMALL = 0.25


def check_sweep(x: Sweep, spans: Tensor | None = None, members: Tensor | None = None) -> Result:
    """Check a sweep and its filter; return the scores' shape and dtype."""
    dtype, device = check_tables(queries=[x.queries], candidates=x.candidates, weights=optional(x.weights))
    queries, width = x.queries.shape
    if x.candidates or x.weights is not None or x.form != Form("given"):
        check_form(x.form, width, x.candidates, x.weights)
    check_relation_ids(x.form, x.relation_ids, queries, device)
    if (spans is None) != (members is None):
        raise ValueError("spans and members must be given together, got one of them")
    if spans is not None and members is not None:
        check_like("spans", spans, (queries, 2), torch.int64, device)
        check_like("members", members, (members.numel(),), torch.int64, device)
    return (queries, x.candidates[0].shape[0] if x.candidates else width), dtype


def for_kernel(x: Sweep) -> Sweep:
    """Queries in the compute dtype, and tables with dense rows."""
    weights = None if x.weights is None else dense_rows(x.weights)
    return Sweep(
        dense_rows(widen(x.queries)), list(map(dense_rows, x.candidates)), weights, x.relation_ids, x.form
    )


def kernels(form: Form, queries: Tensor, use: str) -> Any:
    """The back end, or the portable functions that stand in for it."""
    return backend(queries) if has_kernel(form, queries, use) else grouped


def lacks_kernel(x: Sweep) -> bool:
    """For a projecting form: in forward, or in a backward that may follow."""
    if x.weights is None:
        return False
    trains = torch.is_grad_enabled() and any([t.requires_grad for t in (x.queries, x.weights, *x.candidates)])
    return not has_kernel(x.form, x.queries, "backward" if trains else "forward")


def _is_small(x: Sweep) -> bool:
    """Whether it has a projecting form without a kernel, and all pairs can be projected at once."""
    if x.weights is None or not lacks_kernel(x):
        return False
    (queries, count), _ = check_sweep(x)
    return fit(unpack(x.form, x.weights, x.queries.shape[1]), queries * count, _SMALL)


def define_sweep(
    name: str, call: Any, own: str, tables: int, results: list[str], keeps_scores: Callable[[Sweep], bool]
) -> Any:
    """Define a reduction, whose ``call`` is a ``Sweep`` and then its ``own`` arguments.

    Where ``keeps_scores``, it takes the scores from ``sweep`` as given.
    """

    def given(arguments: Any) -> Any:
        x, *rest = arguments
        return op(*Sweep.given(sweep(*x.flat())).flat(*rest))

    op = define_call(
        name,
        f"{ARGUMENTS}, {own}",
        lambda *args: call(*Sweep.of(args)),
        tables,
        portable=lambda call: given if keeps_scores(call.x) else None,
        kernels=lambda call, use: kernels(call.x.form, call.x.queries, use),
        trailing=[RELATION_IDS],
        results=results,
    )
    return op


class _Scores(NamedTuple):
    x: Sweep

    def check(self) -> Result:
        return check_sweep(self.x)

    def for_kernel(self, result: Tensor) -> list[Sweep]:
        return [for_kernel(self.x)]

    def as_pairs(self) -> Tensor:
        (queries, candidates, weights, relation_ids, form), (shape, _) = self.x, self.check()
        assert weights is not None and relation_ids is not None
        ids, rows = (
            torch.arange(shape[1], device=queries.device).expand(shape),
            Fold([queries], [None], "row"),
        )
        return (
            unpack(form, weights, queries.shape[1])
            .pairs(rows, candidates, ids, relation_ids, shape[1])
            .view(shape)
        )


class _Rank(NamedTuple):
    x: Sweep
    targets: Tensor
    spans: Tensor | None
    members: Tensor | None
    competitors: int

    def check(self) -> list[Result]:
        ((queries, count), _), targets = check_sweep(self.x, self.spans, self.members), self.targets
        check_ids("targets", targets, self.x.queries.device)
        if targets.shape[0] != queries:
            raise ValueError(
                f"targets must have one id for each of {queries} queries, got {targets.shape[0]}"
            )
        if not 0 <= self.competitors <= count:
            raise ValueError(f"competitors must be between 0 and {count}, got {self.competitors}")
        return [((queries, 2), torch.int64), ((), torch.bool)]

    def for_kernel(self, result: Tensor) -> tuple[Any, ...]:
        return for_kernel(self.x), self.targets, self.spans, self.members, self.competitors


class _TopK(NamedTuple):
    x: Sweep
    spans: Tensor | None
    members: Tensor | None
    floor: Tensor | None
    k: int

    def check(self) -> list[Result]:
        (queries, _), dtype = check_sweep(self.x, self.spans, self.members)
        if self.floor is not None:
            check_like("floor", self.floor, (), dtype, self.x.queries.device)
        if self.k < 0:
            raise ValueError(f"k must not be negative, got {self.k}")
        return [((queries, self.k), dtype), ((queries, self.k), torch.int64), ((), torch.bool)]

    def for_kernel(self, result: Tensor) -> tuple[Any, ...]:
        return for_kernel(self.x), self.spans, self.members, self.floor


#: Returns the ``(B, N)`` scores.
sweep = define_call(
    "sweep",
    ARGUMENTS,
    lambda *args: _Scores(*Sweep.of(args)),
    tables=3,
    portable=lambda call: _Scores.as_pairs if _is_small(call.x) else None,
    kernels=lambda call, use: kernels(call.x.form, call.x.queries, use),
    trailing=[RELATION_IDS],
)
_FILTER = "Tensor? spans, Tensor? members"
#: Returns ``(B, 2)``, how many candidates score above each query's target and how many tie with it, and
#: whether any score was NaN. The first ``competitors`` candidates count, less the target and the filter's.
sweep_rank = define_sweep(
    "sweep_rank", _Rank, f"Tensor targets, {_FILTER}, SymInt competitors", 0, ["nan"], _is_small
)
#: Returns each query's k best scores outside its filter (and not below ``floor``), their ids, and whether any
#: score was NaN. Ties go to the lower id; missing places hold -inf and -1.
sweep_topk = define_sweep(
    "sweep_topk", _TopK, f"{_FILTER}, Tensor? floor, SymInt k", 0, ["ids", "nan"], _is_small
)
