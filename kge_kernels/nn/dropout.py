"""Dropout inside the C++ fold. On the CPU, torch takes longer to draw a mask than most models to score."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.checks import COMPUTE_DTYPES
from ..ops.library import runs_in_cpp
from ..query.layers import LETTERS
from ..query.rows import Expression, Rows, literal

Module = TypeVar("Module", bound=nn.Module)


def fuses(rate: float, like: Tensor) -> bool:
    return runs_in_cpp(like) and 0 < rate < 1


def _keys(count: int, like: Tensor) -> Rows:
    """48 bits for each row's mask, from torch's generator."""
    return Rows(torch.rand(count, 2, dtype=COMPUTE_DTYPES[like.dtype], device=like.device))


def dropout(rows: Rows, rate: float) -> Tensor:
    """The flat rows, each with a mask of its own."""
    if not fuses(rate, rows.table):
        return functional.dropout(rows.gather(), rate)
    rows = rows.flat()
    return _keys(rows.size, rows.table).then(f"dropout:{literal(float(rate))}", rows).evaluate()


def dropped_product(x: Rows, matrices: Rows, rate: float) -> Expression:
    """``x dropout(M)`` for square matrices, which are not copied. It needs ``fuses``."""
    return _keys(x.size, x.table).then(f"dropped_product:{literal(float(rate))}", matrices, x)


class Dropout(nn.Dropout):
    """``nn.Dropout`` with other masks for the same seed."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and fuses(self.p, input)):
            return super().forward(input)
        return dropout(Rows(torch.atleast_2d(input).flatten(0, -2)), self.p).view(input.shape).to(input.dtype)


LETTERS[Dropout] = LETTERS[nn.Dropout]


def with_fused_dropout(module: Module) -> Module:
    """For the layers of our models. A bare interaction keeps torch's, and so draws as PyKEEN does."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Dropout:
            module.set_submodule(name, Dropout(layer.p))
    return module
