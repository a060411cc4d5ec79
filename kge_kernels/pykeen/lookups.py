"""A representation's rows for the kernels, with the side effects that calling it would have."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pykeen import regularizers
from pykeen.nn import Embedding, quaternion
from pykeen.nn.message_passing import RGCNRepresentation
from pykeen.utils import get_expected_norm
from torch import Tensor, nn
from torch.nn import functional

from ..models.swept import gather_beside
from ..nn import DistMultInteraction, Fused, Rows
from ..ops import Form
from ..plans import planned
from ..query.layers import is_dynamic
from ..query.rows import zeros
from .fallbacks import note
from .inspection import CannotConvert, check_unchanged
from .rgcn import call_rgcn, check_rgcn

#: Plans belong to a module, of which the regularisers' read nothing.
_PLANS = DistMultInteraction()


class Lookup(NamedTuple):
    """The rows of one representation: the ``output`` of calling it, or else ids into its flat ``table``."""

    representation: Any
    ids: Tensor | None
    output: Tensor | None
    table: Any

    def tensor(self) -> Tensor:
        if self.output is not None:
            return self.output
        batch = self.table.shape[:1] if self.ids is None else self.ids.shape
        x = self.rows().gather().view((*batch, *self.representation._shape))
        return torch.view_as_complex(x) if self.representation.is_complex else x

    def rows(self) -> Rows:
        if self.output is None:
            return Rows(self.table, None if self.ids is None else self.ids.flatten().to(self.table.device))
        return Rows(_flat(self.output, self.representation.max_id if self.ids is None else self.ids.numel()))

    @property
    def is_complex(self) -> bool:
        return self.representation.is_complex if self.output is None else self.output.is_complex()

    def fits(self, dtypes: Sequence[torch.dtype]) -> bool:
        """Whether the output has the shape that the representation promised, and one of these real dtypes."""
        if self.output is None:
            return True
        batch = (self.representation.max_id,) if self.ids is None else self.ids.shape
        return (
            self.output.shape == (*batch, *self.representation.shape)
            and self.output.dtype.to_real() in dtypes
        )


def why_called(representation: Any, count: float = math.inf) -> str | None:
    """Why the kernels do not read ``count`` rows of its table themselves."""
    if not isinstance(representation, Embedding):
        return f"no kernel reads a {type(representation).__name__}"
    try:
        check_unchanged("the representation", representation, Embedding)
        table, dropout = representation._embeddings, representation.dropout
        check_unchanged("its table", table, nn.Embedding)
        if dropout is not None:
            check_unchanged("its dropout", dropout, nn.Dropout)
    except CannotConvert as reason:
        return str(reason)
    if (
        table.max_norm is not None
        or table.padding_idx is not None
        or table.sparse
        or table.scale_grad_by_freq
    ):
        return f"its table is {table}"
    # With as many ids as rows, normalising the whole table is no more work.
    if representation.normalizer is not None and not (
        count >= representation.max_id and _normalizes_each_row(representation)
    ):
        return "it has a normalizer; a constrainer needs no call"
    if is_dynamic(dropout):
        return "it has dropout in training; set dropout=None"
    return None


@torch.no_grad()
def check_fixed_rows(representations: Sequence[Any]) -> None:
    """Raise unless the ``(B, 1)`` ids of a query get rows of the whole table. Call it in eval mode.

    They do not under a normaliser along dimension 1, which is the default of ``normalize``.
    """
    for representation in filter(why_called, representations):
        whole = _call(representation, None)
        ids = torch.arange(min(8, len(whole)), device=whole.device).flip(0).unsqueeze(1)
        some = _call(representation, ids)
        tolerance = 1e-4 * float(whole[ids].abs().max())
        if not math.isfinite(tolerance):
            raise CannotConvert("its weights have diverged")
        if some.shape != whole[ids].shape or not torch.allclose(some, whole[ids], rtol=0, atol=tolerance):
            raise CannotConvert(
                f"the rows of its {type(representation).__name__} depend on the batch's shape"
            )


def look_up(
    sides: Sequence[tuple[Sequence[Any], Tensor | None]], parts: list[int] | None = None
) -> list[list[Lookup]]:
    """Look up each side's ids in its representations. Regularisers and dropout act in PyKEEN's order.

    Where no representation is called, ``parts`` may cut the ids into what PyKEEN would look up one by one.
    """
    results = []
    tables: dict[Any, Tensor] = {}
    averaged: dict[Any, list[Tensor | None]] = {}
    for representations, ids in sides:
        count = math.inf if ids is None else ids.numel()
        # The parts of a candidate share their ids, so either all are read in place or none is.
        reasons = [why_called(each, count) for each in representations]
        if any(reasons):
            called = zip(representations, reasons, strict=True)
            results.append([Lookup(each, ids, _call(each, ids, reason), None) for each, reason in called])
            continue
        selections = [ids] if parts is None or ids is None else ids.split(parts)
        for each in representations:
            if each not in tables:
                tables[each] = _table(each)
            regularizer = each.regularizer
            if regularizer is None or type(regularizer) is regularizers.NoRegularizer:
                continue
            if not _averages_rows(regularizer) or not each.shape:
                for some in selections:
                    regularizer.update(Lookup(each, some, None, tables[each]).tensor())
            elif regularizer.training and torch.is_grad_enabled():
                averaged.setdefault(each, []).extend(selections)
        results.append([Lookup(each, ids, None, tables[each]) for each in representations])
    for each, selected in averaged.items():
        tables[each] = _regularize(each, tables[each], selected)
    return [
        [x if x.table is None else x._replace(table=tables[x.representation]) for x in side]
        for side in results
    ]


def _call(representation: Any, ids: Tensor | None, reason: str | None = None) -> Tensor:
    if isinstance(representation, RGCNRepresentation):
        try:
            check_rgcn(representation)
        except CannotConvert as error:
            reason = str(error)
        else:
            return call_rgcn(representation, ids)
    if reason:
        note(f"the work of its {type(representation).__name__}", reason)
    return representation(indices=ids)


def _table(representation: Any) -> Tensor:
    weight = representation._embeddings.weight
    if representation.normalizer is None:
        # A constrainer may replace ``weight.data`` before backward, which recomputes chunks from this view.
        return weight.view_as(weight)
    return _flat(representation.normalizer(representation._plain_forward(None)), len(weight))


def _flat(x: Tensor, rows: int) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(rows, -1)


def _normalizes_each_row(representation: Any) -> bool:
    function = representation.normalizer
    if isinstance(function, functools.partial) and not function.args and function.keywords.get("dim") == -1:
        return function.func is functional.normalize and bool(representation.shape)
    return function is quaternion.normalize and bool(representation.shape)


def _averages_rows(regularizer: Any) -> bool:
    return (
        type(regularizer) in (regularizers.LpRegularizer, regularizers.PowerSumRegularizer)
        and not {"forward", "update"} & vars(regularizer).keys()
        and not regularizer.apply_only_once
        and regularizer.dim == -1
        and isinstance(regularizer.p, int | float)
        and 1 <= regularizer.p < math.inf
    )


def _regularize(representation: Any, table: Tensor, selections: list[Tensor | None]) -> Tensor:
    """Add each selection's mean term, with one pass over the table or over the selected rows.

    Returns the table to score from, whose gradient the selected rows then add to in place.
    """
    regularizer, (*leading, dim) = representation.regularizer, representation.shape
    is_norm, vectors = type(regularizer) is regularizers.LpRegularizer, math.prod(leading)
    divisor = (get_expected_norm(p=regularizer.p, d=dim) if is_norm else dim) if regularizer.normalize else 1
    # Each row's share of the term, negated as the kernel's norms are.
    total = -1 / (float(divisor) * vectors)
    # Copies, since no two inputs of a plan may share memory.
    ids = [some.flatten().to(table.device, copy=True) for some in selections if some is not None]
    rows, wholes = Rows(table), len(selections) - len(ids)
    if not wholes and 2 * sum(map(len, ids)) < len(table):
        (rows,), (table,) = gather_beside([Rows(table, torch.cat(ids))], [table])
        ids = [
            places.clone()
            for places in torch.arange(rows.size, device=table.device).split(list(map(len, ids)))
        ]
    name = "complex_distance" if representation.is_complex else "distance"
    form = Form(name, "norm" if is_norm else "power", float(regularizer.p))
    term = planned(_term, _PLANS, tuple(form), total, vectors, wholes, rows.gather(), *ids)
    regularizer.regularization_term = regularizer.regularization_term + term
    regularizer.updated = True
    return table


def _term(_: Any, form: Any, total: float, vectors: int, wholes: int, table: Tensor, *ids: Tensor) -> Tensor:
    """The sum of mean norms over each tensor of ids, and ``wholes`` times over the whole table."""
    # Thousands of equal shares add up for a frequent id, which float32 would round one way.
    weights = table.new_full(table.shape[:1], wholes * total / max(1, len(table)), dtype=torch.float64)
    for some in ids:
        weights = weights.index_add(0, some, weights.new_full(some.shape, total / max(1, len(some))))
    rows = Rows(table.reshape(-1, table.shape[1] // vectors))
    norms = Fused(Form(*form), rows).paired([zeros(rows.size, rows)]).view(-1, vectors)
    return (weights.to(norms.dtype).unsqueeze(1) * norms).sum()
