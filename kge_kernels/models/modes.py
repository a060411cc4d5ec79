"""Eval mode for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. A model in eval mode, which other threads may use, is not written to."""
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    resting = [module for module in modules if not module.training]
    try:
        if training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.train()
        for module in resting:
            if module.training:
                module.training = False
