"""What code may branch on while it is compiled or exported."""

import torch
from torch import Tensor


def has_values(x: Tensor) -> bool:
    """Whether code may branch on the values of ``x``, which it cannot while it is being traced."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def is_undecided(value: int | bool) -> bool:
    """Whether it depends on a size that may change, so that a branch would take a second graph."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    # Traced by torch 2.11, statically_known_false gives the wrong answer for a constant.
    return not has_static_value(value)
