"""Which queries, candidates and weights go with each form."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..definitions.forms import ACTIVATIONS, NORMS, PROJECTING, Form, check_norm

_NUMBER = re.compile(r"\d+\.?\d*(e[-+]?\d+)?")


class _Layout(NamedTuple):
    variants: tuple[str, ...]
    #: Whether a query of the first width goes with a candidate of the second.
    fits: Callable[[int, int], bool]
    description: str
    #: The width of a row of weights, from the same two widths; None for a form without weights.
    weights: Callable[[int, int], int] | None = None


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
    "filters": _Layout(("",), lambda q, e: q == 2 * e, "(x[d], y[d]) and e[d]", lambda q, e: e + 4),
    # ``clamped_distance`` takes its limit after a colon.
    "matrix_distance": _Layout(NORMS, lambda q, e: True, "q[k] and e[d]", lambda q, e: q * e),
    "clamped_distance": _Layout(NORMS, lambda q, e: True, "q[k] and e[d]", lambda q, e: q * e),
    "activated_dot": _Layout(ACTIVATIONS, lambda q, e: q == e, "q[d] and e[d]", lambda q, e: e),
    "layer_hidden": _Layout(ACTIVATIONS, lambda q, e: q % 2 == 0, "(q[k], w[k]) and e[d]", lambda q, e: e),
}


def check_form(form: Form, query_width: int, candidates: Sequence[Tensor], weights: Tensor | None) -> None:
    """Raise unless ``form`` can score queries of this width against these candidate tables."""
    if "@" in form.name:
        heights = [table.shape[0] for table in candidates]
        if weights is None or not heights or any([count != heights[0] for count in heights]):
            raise ValueError(f"candidates must be tables of equally many rows, with weights, got {heights}")
        # The widths are checked once the candidates are projected.
        return
    name, colon, limit = form.name.partition(":")
    layout = _LAYOUTS.get(name)
    if layout is None or (colon and name != "clamped_distance"):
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
    if layout.weights is None:
        if weights is not None:
            raise ValueError(f"{form.name} takes no weights, got a tensor of shape {tuple(weights.shape)}")
    elif weights is None or weights.shape[1] != layout.weights(q, e):
        shape = None if weights is None else tuple(weights.shape)
        rows = "filters" if name == "filters" else "rows"
        raise ValueError(f"weights of {name} must have shape ({rows}, {layout.weights(q, e)}), got {shape}")
    elif name in PROJECTING:
        if form.candidate_bias:
            raise ValueError(f"{name} takes no candidate_bias, got True")
        if name == "layer_hidden" and weights.shape[0] < q // 2:
            raise ValueError(f"weights of {name} must start with {q // 2} rows, got {weights.shape[0]}")
        if name == "clamped_distance" and not (_NUMBER.fullmatch(limit) and 0 < float(limit) < math.inf):
            raise ValueError(f"the limit of {name} must be finite and positive, got {limit!r}")
