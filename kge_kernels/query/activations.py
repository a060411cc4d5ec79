"""Which activation modules the kernels evaluate themselves."""

from collections.abc import Mapping
from typing import Any

from class_resolver.contrib.torch import activation_resolver
from torch import Tensor, nn

from ..definitions.hints import check_kwargs
from ..ops import Form
from .layers import call_widened, is_hooked
from .query import Fused, Query, Unfused
from .rows import Expression, Rows, concat

Activation = str | type[nn.Module] | nn.Module | None

# Exact types: a subclass may compute something else.
_FUSED: dict[type[nn.Module], str] = {
    nn.Identity: "identity",
    nn.Tanh: "tanh",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.Sigmoid: "sigmoid",
    nn.GELU: "gelu",
}


def make_activation(
    hint: Activation, kwargs: Mapping[str, Any] | None, default: type[nn.Module]
) -> nn.Module:
    """Resolve None, a name, a class or an instance."""
    check_kwargs("the activation", hint, kwargs)
    if isinstance(hint, str) and hint.lower() == "identity":
        hint = nn.Identity  # Not among torch's activation modules, so the resolver does not know it.
    return activation_resolver.make(default if hint is None else hint, kwargs)


def fused_activation(name: str, slope: float) -> nn.Module:
    """The module for a form's variant."""
    for cls, variant in _FUSED.items():
        if variant == name:
            return nn.LeakyReLU(slope) if cls is nn.LeakyReLU else cls()
    raise ValueError(f"activation must be one of {', '.join(_FUSED.values())}, got {name!r}")


def fused_variant(activation: nn.Module) -> str | None:
    """Its name in the kernels, or None for one that must be called."""
    variant = _FUSED.get(type(activation))
    if variant is None or is_hooked(activation) or (variant == "gelu" and activation.approximate != "none"):
        return None
    return variant


def activated_form(name: str, activation: nn.Module) -> Form | None:
    """The form with this activation in it, or None if it has no kernel."""
    variant = fused_variant(activation)
    if variant is None:
        return None
    return Form(
        name, variant, float(activation.negative_slope) if isinstance(activation, nn.LeakyReLU) else 0.0
    )


def activate(activation: nn.Module, x: Tensor) -> Tensor:
    """Apply a module to ``(..., units)`` values as a batch of rows, so PReLU's channels are the units."""
    return call_widened(activation, x.reshape(-1, x.shape[-1])).view(x.shape)


def activated(activation: nn.Module, rows: Expression) -> Expression:
    """Within the fold where it has a step for the activation."""
    variant = fused_variant(activation)
    if variant in ("tanh", "relu"):
        return rows.then(variant)
    return Rows(activate(activation, rows.evaluate()))


def hidden_query(activation: nn.Module, offsets: Expression, weights: Rows, bias: Rows) -> Query:
    """``<weights, activation(offsets + e)> + bias``."""
    rows, form = concat(offsets, weights, bias), activated_form("hidden", activation)
    if form is not None:
        return Fused(Form("hidden", form.variant, form.parameter, query_bias=True), rows)

    def formula(q: Tensor, e: Tensor) -> Tensor:
        offsets, weights, bias = q.unsqueeze(1).split([e.shape[2], e.shape[2], 1], dim=2)
        return (weights * activate(activation, offsets + e)).sum(2) + bias.squeeze(2)

    return Unfused(rows, formula, pair_width=weights.width)
