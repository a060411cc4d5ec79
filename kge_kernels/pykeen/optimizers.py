"""The optimiser's step, which is the largest part of a batch once the scores are fused."""

from typing import Any

import torch
from pykeen.training.callbacks import OptimizerTrainingCallback

_their_step = OptimizerTrainingCallback.post_batch


def _can_fuse(optimizer: Any, group: dict[str, Any]) -> bool:
    """On the CPU, Adam's two implementations keep the same state. A user's choice of one stands."""
    return (
        group["fused"] is None
        and group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(torch.is_tensor(beta) for beta in group["betas"])
        and all(
            x.is_cpu and x.dtype in (torch.float32, torch.float64) and not x.is_sparse and x.is_contiguous()
            for weight in group["params"]
            if weight.grad is not None
            for x in (weight, weight.grad, optimizer.state.get(weight, {}).get("exp_avg", weight))
        )
    )


def post_batch(self: Any, epoch: int, batch: Any, **kwargs: Any) -> None:
    """Take torch's fused Adam for this step only, since checkpoints hash the optimiser's settings."""
    optimizer = self.optimizer
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    groups = [group for group in optimizer.param_groups if is_adam and _can_fuse(optimizer, group)]
    try:
        for group in groups:
            group["fused"] = True
        _their_step(self, epoch, batch, **kwargs)
    finally:
        for group in groups:
            group["fused"] = None
