"""What code may branch on while it is compiled or exported."""

import torch
from torch import Tensor

from .library import traits


def has_values(x: Tensor) -> bool:
    """Whether code may branch on the values of ``x``, which it cannot while it is being traced."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def is_readable(x: Tensor) -> bool:
    """Whether the host can read the values of ``x`` without a wait."""
    return has_values(x) and traits(x).synchronous


def is_undecided(value: int | bool) -> bool:
    """Whether it depends on a size that may change, so that a branch would take a second graph."""
    if not torch.compiler.is_compiling() and isinstance(value, int):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    # Traced by torch 2.11, statically_known_false gives the wrong answer for a constant.
    return not has_static_value(value)


def literal(value: float) -> str:
    """A setting as text for a program. The compiler is told to keep it fixed, not to make it an input."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        value = guard_scalar(value)
    return str(value)
