"""``paired``: each of B queries against its own K candidates. Gather, fold and form are one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..definitions.arguments import Pairs
from ..definitions.forms import SCHEMA
from .calls import Result, define_call
from .checks import batch_size, check_ids, check_relation_ids, check_tables, dense_rows
from .fold import Fold, fold
from .forms import check_form
from .library import optional
from .projections import fit, has_kernel, unpack
from .sweep import RELATION_IDS, kernels


class _Pairs(Pairs):
    @property
    def queries(self) -> Fold:
        return Fold(self.operands, self.operand_ids, self.program)

    def check(self) -> Result:
        tables, ids = self.candidates, self.candidate_ids
        dtype, device = check_tables(
            operands=self.operands, candidates=tables, weights=optional(self.weights)
        )
        check_form(self.form, self.queries.width(), tables, self.weights)
        queries = batch_size("operand_ids", self.operands, self.operand_ids, device)
        check_relation_ids(self.form, self.relation_ids, queries, device)
        if ids is None:
            rows = tables[0].shape[0]
            count = rows // queries if queries else 1
            if count * queries != rows:
                raise ValueError(
                    f"candidates must have the same number of rows for {queries} queries, got {rows}"
                )
            return (queries, count), dtype
        check_ids("candidate_ids", ids, device, ndims=(1, 2))
        if ids.shape[0] != queries:
            raise ValueError(f"candidate_ids must have {queries} rows, got shape {tuple(ids.shape)}")
        return (queries, ids.shape[1] if ids.ndim == 2 else 1), dtype

    def for_kernel(self, result: Tensor) -> list[Pairs]:
        operands, ids, program = self.queries.for_kernel(result)
        tables, weights = list(map(dense_rows, self.candidates)), self.weights
        weights = None if weights is None else dense_rows(weights)
        return [
            Pairs(operands, tables, weights, ids, self.candidate_ids, self.relation_ids, program, self.form)
        ]

    def portable(self) -> Callable[[Any], Tensor] | None:
        if self.queries.lacks_steps():
            return lambda _: self._with(self.queries.lowered(), self.candidate_ids)
        if (
            self.weights is None
            or (places := self.relation_ids) is None
            or has_kernel(self.form, self.weights, "paired")
        ):
            return None
        (shape, _), ids = self.check(), self.candidate_ids
        form = unpack(self.form, self.weights, self.queries.width())
        if shape[1] == 1 or fit(form, shape[0] * shape[1], 1):
            return lambda _: form.pairs(self.queries, self.candidates, ids, places, shape[1]).view(shape)
        if self.program == "row" and self.operand_ids[0] is None and ids is not None:
            return None
        # The groups take folded queries, and ids.
        ids = torch.arange(shape[0] * shape[1], device=places.device).view(shape) if ids is None else ids
        return lambda _: self._with(Fold([fold(*self.queries)], [None], "row"), ids)

    def _with(self, queries: Fold, candidate_ids: Tensor | None) -> Tensor:
        tables, ids = (queries.operands, self.candidates, self.weights), (queries.ids, candidate_ids)
        return paired(*tables, *ids, queries.program, *self.form, self.relation_ids)


#: Returns the ``(B, K)`` scores of ``Pairs``.
paired = define_call(
    "paired",
    "Tensor[] operands, Tensor[] candidates, Tensor? weights, Tensor?[] operand_ids, "
    f"Tensor? candidate_ids, str fold, {SCHEMA}",
    _Pairs.of,
    tables=3,
    portable=_Pairs.portable,
    kernels=lambda x, _: kernels(x.form, x.operands[0], "paired"),
    trailing=[RELATION_IDS],
)
