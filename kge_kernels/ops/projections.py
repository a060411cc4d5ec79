"""A projecting form as two parts: the projection of the candidates by a relation, and an ordinary form.

Besides the forms that a back end may have a kernel for, any registered projection goes with any ordinary
form. Its name is then ``form@projection@width@shapes@setting``, and its weights are the relations' rows
followed by shared weights of those shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from ..definitions.forms import Form, projects
from ..reference.forms import activate
from . import chunks
from .fold import Fold, fold
from .layers import linear
from .library import traits
from .relation_matmul import relation_matmul
from .tracing import has_values, literal

OPS = torch.ops.kge_kernels
_Ids = Tensor | None


class Projected(NamedTuple):
    #: Maps this, the candidates' tables, their ids and a relation id for each to the projected rows.
    project: Callable[["Projected", Sequence[Tensor], _Ids, _Ids], Tensor]
    #: How many elements that holds for each candidate, at its widest.
    width: int
    setting: str
    form: Form
    relations: Tensor
    shared: list[Tensor]

    def table(self, candidates: Sequence[Tensor]) -> Tensor:
        """The candidates as the one relation sees them. The result is the only array of that size."""
        pieces = chunks.slices(candidates[0].shape[0], self.width, self.relations)
        split = zip(*[chunks.split(table, pieces) for table in candidates], strict=True)
        parts = (self.project(self, tables, None, None) for tables in split)
        first = next(parts)
        if len(pieces) == 1 or first.requires_grad:
            return chunks.join([first, *parts])
        projected = first.new_empty((candidates[0].shape[0], first.shape[1]))
        projected[pieces[0]] = first
        for piece, part in zip(pieces[1:], parts, strict=True):
            projected[piece] = part
        return projected

    def sweep(self, queries: Tensor, candidates: Sequence[Tensor], places: Tensor | None) -> Sweep:
        """An ordinary sweep of queries that have the one relation, or those at ``places`` among a few."""
        if places is None:
            return Sweep(queries, [self.table(candidates)], None, None, self.form)
        count = candidates[0].shape[0]
        numbers = torch.arange(len(self.relations) * count, device=queries.device, dtype=torch.int32)
        tables = self.project(self, candidates, numbers % count, numbers // count)
        ids = numbers[:count].add(places.int().unsqueeze(1), alpha=count)
        return Sweep.given(OPS.paired([queries], [tables], None, [None], ids, "row", *self.form))

    def pairs(
        self, queries: Fold, candidates: Sequence[Tensor], ids: _Ids, places: Tensor, count: int
    ) -> Tensor:
        """The scores of ``count`` candidates for each query, all projected at once."""
        places = places if count == 1 else places.unsqueeze(1).expand(-1, count).flatten()
        rows = self.project(self, candidates, None if ids is None else ids.flatten(), places)
        return OPS.paired(queries.operands, [rows], None, queries.ids, None, queries.program, *self.form)


def _times_matrix(x: Projected, tables: Sequence[Tensor], ids: _Ids, relation_ids: _Ids) -> Tensor:
    rows = relation_matmul(chunks.join(list(tables), 1), x.relations, ids, relation_ids, 1, not x.setting)
    return fold([rows], [None], f"row clamp_norm:{x.form.parameter}:{x.setting}") if x.setting else rows


def _shifted(x: Projected, tables: Sequence[Tensor], ids: _Ids, relation_ids: _Ids) -> Tensor:
    operands, (variant, slope) = [chunks.join(list(tables), 1), x.relations], x.setting.split()
    if variant in ("relu", "tanh"):
        rows = fold(operands, [ids, relation_ids], f"row row add {variant}")
    else:
        rows = activate(Form("", variant, float(slope)), fold(operands, [ids, relation_ids], "row row add"))
    return linear(rows, None, x.shared[0]) if x.shared else rows


#: Filled by ``kk.nn.projection``.
PROJECTIONS: dict[str, Callable[[Projected, Sequence[Tensor], _Ids, _Ids], Tensor]] = {}


def pack(
    form: str, projection: str, width: int, setting: str, relations: Tensor, shared: Sequence[Tensor]
) -> tuple[str, Tensor]:
    """The name and the weights of a form with a registered projection."""
    shapes = ",".join([" ".join([literal(size) for size in x.shape]) + " 1" * (not x.ndim) for x in shared])
    name, columns = f"{form}@{projection}@{literal(width)}@{shapes}@{setting}", relations.shape[1]
    if not shared:
        return name, relations
    spare = relations.new_zeros(-sum([x.numel() for x in shared]) % columns)
    return name, torch.cat([x.reshape(-1) for x in (relations, *shared, spare)]).view(-1, columns)


def unpack(form: Form, weights: Tensor, query_width: int) -> Projected:
    """The parts of a projecting form. Its tensors are views of ``weights``."""
    if "@" in form.name:
        name, projection, size, shapes, setting = form.name.split("@", 4)
        if projection not in PROJECTIONS:
            raise ValueError(f"projection must be one of {', '.join(PROJECTIONS)}, got {projection!r}")
        relations, *shared = _split(weights, shapes) if shapes else [weights]
        return Projected(
            PROJECTIONS[projection], int(size), setting, form._replace(name=name), relations, shared
        )
    (name, _, limit), width = form.name.partition(":"), query_width - int(form.query_bias)
    if name in ("matrix_distance", "clamped_distance"):
        return Projected(_times_matrix, width, limit, form._replace(name="distance"), weights, [])
    activation = f"{form.variant} {form.parameter}"
    if name == "activated_dot":
        return Projected(_shifted, width, activation, Form("dot", query_bias=form.query_bias), weights, [])
    layer = weights[: width // 2]
    return Projected(_shifted, max(layer.shape), activation, form._replace(name="hidden"), weights, [layer])


def _split(weights: Tensor, text: str) -> list[Tensor]:
    shapes, columns = [list(map(int, shape.split())) for shape in text.split(",")], weights.shape[1]
    sizes = list(map(math.prod, shapes))
    spare = -sum(sizes) % columns
    parts = weights.flatten().split([weights.numel() - sum(sizes) - spare, *sizes, spare])
    return [part.view(shape) for part, shape in zip(parts, [[-1, columns], *shapes], strict=False)]


def has_kernel(form: Form, queries: Tensor, use: str) -> bool:
    """``use`` is a sweep's ``forward`` or ``backward``, or ``paired``."""
    own, name = traits(queries), form.name.partition(":")[0]
    if "@" in form.name or name in own.lacks or f"{name} {use}" in own.lacks:
        return False
    return not (
        projects(form) and use != "paired" and queries.shape[1] - int(form.query_bias) > own.widest_projection
    )


def fit(x: Projected, pairs: int, share: float) -> bool:
    """Whether so many pairs' projections fit a share of a chunk. Never in a graph, which serves all sizes."""
    return has_values(x.relations) and pairs * x.width <= share * chunks.elements(x.relations)
