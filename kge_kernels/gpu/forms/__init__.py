"""The forms, as ``reference/forms.py`` states them, and how each cuts its rows into parts."""

import itertools
from collections.abc import Sequence

import torch

from ...definitions.forms import Form
from ..activations import ACTIVATIONS
from ..formula import Formula, Scoring, cut
from ..launch import Tile
from ..rows import Node, concatenate
from . import box, distance, dot, expanded, filters, gaussian, hidden, projected, slices, torus

_FORMULAS = {
    "dot": dot.DOT,
    "distance": distance.PLAIN,
    "scaled_distance": distance.SCALED,
    "complex_distance": distance.COMPLEX,
    "scaled_complex_distance": distance.SCALED_COMPLEX,
    "hyperplane_distance": projected.HYPERPLANE,
    "dynamic_distance": projected.DYNAMIC,
    "torus_distance": torus.TORUS,
    "box_distance": box.BOX,
    "tanh_box_distance": box.BOX,
    "slices": slices.SLICES,
    "hidden": hidden.HIDDEN,
    "filters": filters.FILTERS,
    "kl": gaussian.KL,
    "likelihood": gaussian.LIKELIHOOD,
}
_ACTIVATION_IN_NAME = {"box_distance": "identity", "tanh_box_distance": "tanh"}


def formula_of(form: Form) -> Formula:
    if form.name == "complex_distance" and form.parameter == 2:
        return distance.PLAIN
    return _FORMULAS[form.variant if form.name == "gaussian" else form.name]


def product_formula(form: Form) -> Formula | None:
    """The form on tensor cores, if it is made of dot products."""
    if form.name in ("dot", "slices"):
        return dot.PRODUCT if form.name == "dot" else slices.PRODUCTS
    if form.parameter != 2:
        return None
    others = {"hyperplane_distance": expanded.HYPERPLANE, "dynamic_distance": expanded.DYNAMIC}
    return expanded.PLAIN if formula_of(form) is distance.PLAIN else others.get(form.name)


def work_of(form: Form) -> str:
    """The form's row in the launch table of sweeps, without tensor cores."""
    costly_norm = form.name.endswith("distance") and form.parameter not in (1, 2)
    costly_activation = form.variant in ("tanh", "sigmoid", "gelu")
    return "heavy" if costly_norm or costly_activation else formula_of(form).work


def table_row(widths: Sequence[int]) -> Node:
    return concatenate([Node(width, operand=i) for i, width in enumerate(widths)])


def _equal_parts(width: int, parts: int) -> list[int]:
    return [width // parts] * parts


def query_cuts(form: Form, width: int) -> Sequence[int]:
    """The columns at which a query's parts and its bias start. Slices are read from any column."""
    if form.name == "slices":
        return range(width)
    return list(itertools.accumulate(_equal_parts(width - form.query_bias, formula_of(form).parts[0])))


def scoring(
    form: Form, query: Node, candidate: Node, count: int, dtype: torch.dtype, tile: Tile, sweep: bool = False
) -> Scoring:
    """The form without tensor cores. ``count`` is the number of filters."""
    formula = formula_of(form)
    q, e = query.width - form.query_bias, candidate.width - form.candidate_bias
    k = q // (e + 2)
    q_parts = [k * e, k, k] if form.name == "slices" else _equal_parts(q, formula.parts[0])
    return Scoring(
        formula,
        cut(query, q_parts, form.query_bias),
        cut(candidate, _equal_parts(e, formula.parts[1]), form.candidate_bias),
        dtype,
        tile,
        sweep,
        float(form.parameter),
        form.variant == "power",
        ACTIVATIONS.get(_ACTIVATION_IN_NAME.get(form.name, form.variant)),
        filters=count,
    )
