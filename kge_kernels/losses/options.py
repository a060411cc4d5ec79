"""The arguments that the losses share."""

from typing import Literal

from torch import Tensor

from ..known import KnownTriples, as_known
from ..models import Model

Side = Literal["head", "tail"]
Sides = Literal["head", "tail", "both"]
Reduction = Literal["mean", "sum", "none"]


def check_side(target: Side) -> None:
    if target not in ("head", "tail"):
        raise ValueError(f"target must be 'head' or 'tail', got {target!r}")


def sides_of(target: Sides) -> tuple[Side, ...]:
    if target not in ("head", "tail", "both"):
        raise ValueError(f"target must be 'head', 'tail' or 'both', got {target!r}")
    return ("head", "tail") if target == "both" else (target,)


def check_reduction(reduction: Reduction) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_options(target: Side, label_smoothing: float, reduction: Reduction) -> None:
    check_side(target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    check_reduction(reduction)


def known_beside(known: KnownTriples | Tensor, model: Model, name: str, batch: Tensor) -> KnownTriples:
    known = as_known(known, model)
    if known.device != batch.device:
        raise ValueError(
            f"known is on {known.device}, but {name} are on {batch.device}; use known.to(device)"
        )
    return known


def reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
