"""Forms: the formulas that score a query row against a candidate row.

``reference/forms.py`` states each in plain PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("identity", "tanh", "relu", "leaky_relu", "sigmoid", "gelu")
NORMS = ("norm", "power")
SCHEMA = "str form, str variant, float parameter, bool query_bias, bool candidate_bias"


class Form(NamedTuple):
    """A form and its settings. Ops take the five fields as their last arguments."""

    name: str
    #: ``norm`` or ``power`` for distances, the activation for networks, the similarity for Gaussians.
    variant: str = ""
    #: A distance's p, leaky ReLU's slope, or the factor on a Gaussian's sum.
    parameter: float = 0.0
    #: Whether the row ends in one more column, which is added to the score.
    query_bias: bool = False
    candidate_bias: bool = False


class _Layout(NamedTuple):
    variants: tuple[str, ...]
    #: Whether a query of the first width goes with a candidate of the second.
    fits: Callable[[int, int], bool]
    description: str


_BOX = _Layout(NORMS, lambda q, e: q == 3 * e, "(q[d], low[d], high[d]) and e[d]")
_LAYOUTS = {
    "dot": _Layout(("",), lambda q, e: q == e, "q[d] and e[d]"),
    "distance": _Layout(NORMS, lambda q, e: q == e, "q[d] and e[d]"),
    "scaled_distance": _Layout(NORMS, lambda q, e: q == 2 * e, "(q[d], s[d]) and e[d]"),
    "complex_distance": _Layout(NORMS, lambda q, e: q == e and e % 2 == 0, "q[2d] and e[2d]"),
    "scaled_complex_distance": _Layout(
        NORMS, lambda q, e: q == 2 * e and e % 2 == 0, "(q[2d], s[2d]) and e[2d]"
    ),
    "hyperplane_distance": _Layout(NORMS, lambda q, e: q == 2 * e, "(q[d], w[d]) and e[d]"),
    "dynamic_distance": _Layout(
        NORMS, lambda q, e: q % 2 == 0 and e % 2 == 0, "(q[e], r_p[e]) and (e[d], e_p[d])"
    ),
    "torus_distance": _Layout(NORMS, lambda q, e: q == e, "q[d] and e[d]"),
    "box_distance": _BOX,
    "tanh_box_distance": _BOX,
    "slices": _Layout(ACTIVATIONS, lambda q, e: q % (e + 2) == 0, "(q[k d], b[k], u[k]) and e[d]"),
    "hidden": _Layout(ACTIVATIONS, lambda q, e: q == 2 * e, "(q[d], w[d]) and e[d]"),
    "gaussian": _Layout(
        ("kl", "likelihood"), lambda q, e: 2 * q == 3 * e, "(mean[d], var[d], r[d]) and (mean[d], var[d])"
    ),
    "filters": _Layout(("",), lambda q, e: q == 2 * e, "(x[d], y[d]) and e[d]"),
}


def check_form(form: Form, query_width: int, candidates: Sequence[Tensor], weights: Tensor | None) -> None:
    """Raise unless ``form`` can score queries of this width against these candidate tables."""
    layout = _LAYOUTS.get(form.name)
    if layout is None:
        raise ValueError(f"form must be one of {', '.join(_LAYOUTS)}, got {form.name!r}")
    if form.variant not in layout.variants:
        raise ValueError(f"variant of {form.name} must be one of {layout.variants}, got {form.variant!r}")
    if layout.variants is NORMS:
        check_norm(form.parameter, form.variant == "power")
    if not 1 <= len(candidates) <= 2:
        raise ValueError(f"candidates must hold one or two tables, got {len(candidates)}")
    if candidates[0].shape[0] != candidates[-1].shape[0]:
        raise ValueError(f"candidates must have equally many rows, got {[len(c) for c in candidates]}")
    # In torch 2.11 a symbolic size cannot take a bool.
    q = query_width - int(form.query_bias)
    e = sum(table.shape[1] for table in candidates) - int(form.candidate_bias)
    if q < 1 or e < 1 or not layout.fits(q, e):
        raise ValueError(
            f"{form.name} scores rows {layout.description}, got queries of width {q} "
            f"and candidates of width {e}"
        )
    if form.name == "filters":
        if weights is None or weights.shape[1] != e + 4:
            shape = None if weights is None else tuple(weights.shape)
            raise ValueError(f"weights of filters must have shape (filters, {e + 4}), got {shape}")
    elif weights is not None:
        raise ValueError(f"{form.name} takes no weights, got a tensor of shape {tuple(weights.shape)}")


def check_norm(p: float, power: bool) -> None:
    if not p > 0:
        raise ValueError(f"p must be positive, got {p}")
    if power and p == math.inf:
        raise ValueError("power_norm needs a finite p, got inf")
