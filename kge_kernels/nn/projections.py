"""Queries whose relation changes the candidates, by a function of the user's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..ops import Form
from ..ops.projections import PROJECTIONS, pack
from ..query.query import Fused
from ..query.rows import Expression, Rows

#: Maps entities, a relation row for each (or one for all), shared weights and a setting to candidates.
Project = Callable[[Sequence[Rows], Rows, Sequence[Tensor], str], Rows]


def projection(function: Project) -> Project:
    """Register a function under its name, since an op cannot take it as an argument."""
    PROJECTIONS[function.__name__] = lambda x, tables, ids, relation_ids: function(
        [Rows(table, ids) for table in tables], Rows(x.relations, relation_ids), x.shared, x.setting
    ).gather()
    return function


class Projection(NamedTuple):
    name: str
    #: How many elements it holds for each entity, at its widest.
    width: int
    setting: str = ""


class Grouped(Fused):
    """Queries of ``form`` that meet each candidate as projected by their row of ``relations``."""

    def __init__(
        self,
        form: Form,
        rows: Expression,
        projection: Projection,
        relations: Rows,
        weights: Sequence[Tensor] = (),
    ) -> None:
        name, table = pack(form.name, *projection, relations.table, weights)
        super().__init__(Form(name, *form[1:]), rows, table, relations.row_ids())
