"""The optimiser's step, which is the largest part of a batch once the scores are fused."""

from typing import Any

import torch
from pykeen.training.callbacks import OptimizerTrainingCallback
from torch import optim

from .fallbacks import attempt, require

_their_step = OptimizerTrainingCallback.post_batch
_FUSABLE = (optim.Adam, optim.AdamW, optim.Adagrad, optim.SGD)


def groups_to_fuse(optimizer: Any) -> list[dict[str, Any]]:
    """On the CPU, the fused step keeps the same state as the default one. A user's choice of one stands."""
    name = type(optimizer).__name__
    require(type(optimizer) in _FUSABLE, f"torch has no fused {name}; it has Adam, Adagrad and SGD")
    groups = [group for group in optimizer.param_groups if not group["fused"]]
    for group in groups:
        chosen = [key for key in ("fused", "foreach") if group[key] is not None]
        chosen += [key for key in ("capturable", "differentiable") if group.get(key)]
        require(not chosen, f"optimizer_kwargs sets {' and '.join(chosen)}")
        require(not any(map(torch.is_tensor, group.get("betas", ()))), "its betas are tensors")
        states = [optimizer.state.get(x, {}) for x in group["params"] if x.grad is not None]
        # The fused SGD starts the momentum of all weights or of none.
        require(all(states) or not any(states), "some weights take their first step later than others")
        tensors = [x for weight in group["params"] for x in (weight, weight.grad) if x is not None]
        require(
            all(x.is_cpu for x in tensors),
            "its weights are not on the CPU; set fused=True in optimizer_kwargs",
        )
        tensors += [x for state in states for x in state.values() if torch.is_tensor(x)]
        require(
            all(
                x.dtype in (torch.float32, torch.float64) and not x.is_sparse and x.is_contiguous()
                for x in tensors
            ),
            "its weights, gradients and state are not all dense, contiguous and of 32 or 64 bits",
        )
    return groups


def post_batch(self: Any, epoch: int, batch: Any, **kwargs: Any) -> None:
    """Take torch's fused step for this batch only, since checkpoints hash the optimiser's settings."""
    groups = []
    with attempt("the optimiser's step"):
        groups = groups_to_fuse(self.optimizer)
    try:
        for group in groups:
            group["fused"] = True
        _their_step(self, epoch, batch, **kwargs)
    finally:
        for group in groups:
            group["fused"] = None
