"""Dropout inside our kernels. On the CPU, torch takes longer to draw a mask than most models to score."""

import torch
from torch import Tensor, nn

from .. import ops
from ..definitions.internals import Module
from ..query.layers import LETTERS


class Dropout(nn.Dropout):
    """``nn.Dropout`` with other masks for the same seed."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        rows = torch.atleast_2d(input).flatten(0, -2)
        return ops.dropout(rows, None, self.p).view(input.shape).to(input.dtype)


LETTERS[Dropout] = LETTERS[nn.Dropout]


def with_fused_dropout(module: Module) -> Module:
    """For the layers of our models. A bare interaction keeps torch's, and so draws as PyKEEN does."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Dropout:
            module.set_submodule(name, Dropout(layer.p))
    return module
