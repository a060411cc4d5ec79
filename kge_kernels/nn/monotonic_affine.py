import math

import torch
from torch import Tensor, nn

from ..ops.checks import widen
from .interaction import Interaction
from .wrapper import ScoreWrapper, make_base


class MonotonicAffineTransformationInteraction(ScoreWrapper):
    """``exp(log_scale) * score + bias`` of another interaction: it brings distances into a loss's range."""

    def __init__(
        self,
        base: Interaction,
        initial_bias: float = 0.0,
        trainable_bias: bool = True,
        initial_scale: float = 1.0,
        trainable_scale: bool = True,
    ) -> None:
        super().__init__(make_base(base))
        if not 0 < initial_scale < math.inf:
            raise ValueError(f"initial_scale must be finite and positive, got {initial_scale}")
        self.initial_bias = torch.tensor(float(initial_bias), device="cpu")
        self.initial_log_scale = torch.tensor(math.log(initial_scale), device="cpu")
        self.bias = nn.Parameter(torch.empty(()), trainable_bias)
        self.log_scale = nn.Parameter(torch.empty(()), trainable_scale)
        self._reset_own()

    def reset_parameters(self) -> None:
        self.base.reset_parameters()
        self._reset_own()

    def _reset_own(self) -> None:
        nn.init.constant_(self.bias, float(self.initial_bias))
        nn.init.constant_(self.log_scale, float(self.initial_log_scale))

    def map_scores(self, scores: Tensor) -> Tensor:
        return torch.addcmul(widen(self.bias), widen(self.log_scale).exp(), scores)
