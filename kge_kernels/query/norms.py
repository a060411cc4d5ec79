"""Merging BatchNorm into the weights of the layer before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..definitions.internals import AnyBatchNorm
from ..ops import chunks, traits
from ..ops.checks import widen
from ..ops.layers import is_autocast
from ..ops.tracing import is_undecided
from .layers import are_plain, is_hooked


def repays_rearranging(rows: int, like: Tensor) -> bool:
    """Whether so many rows repay the many small ops that rearrange a network's weights."""
    return (chunks.PLANNED_BATCH if is_undecided(rows) else rows) >= traits(like).rows_to_rearrange


def scale_of(norm: Any) -> Tensor:
    """A BatchNorm's factors in eval mode."""
    return norm.weight * (widen(norm.running_var) + norm.eps).rsqrt()


def scale_and_shift(norm: Any, like: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """What a BatchNorm does in eval mode; None does nothing."""
    if not isinstance(norm, AnyBatchNorm):
        ones = widen(like.new_ones(channels))
        return ones, torch.zeros_like(ones)
    assert norm.running_mean is not None
    # A training call may update the mean before this one's backward reads it.
    scale, mean = scale_of(norm), norm.running_mean.clone() if torch.is_grad_enabled() else norm.running_mean
    return scale, torch.addcmul(norm.bias, mean, scale, value=-1)


def merge_norm(weight: Tensor, bias: Tensor, norm: nn.Module | None) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear layer or a convolution together with the BatchNorm after it."""
    scale, shift = scale_and_shift(norm, weight, weight.shape[0])
    return weight * scale.view(-1, *[1] * (weight.ndim - 1)), torch.addcmul(shift, bias, scale)


def merges_training(layers: Sequence[Any], images: Tensor) -> bool:
    """Whether these are still ConvE's four layers, and their patches are smaller than their features."""
    if not repays_rearranging(images.shape[0], images) or is_autocast(images) or len(layers) != 4:
        return False
    convolution, norm, relu, dropout = layers
    return (
        (type(norm), type(dropout)) == (nn.BatchNorm2d, nn.Dropout2d)
        and norm.training
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.bias is not None
        and norm.bias.dtype == images.dtype
        and not (is_hooked(norm) or is_hooked(dropout))
        and are_plain([convolution, relu], "cr")
        and convolution.in_channels * convolution.kernel_size[0] * convolution.kernel_size[1]
        < convolution.out_channels
    )


def _patches(images: Tensor, kernel: Sequence[int]) -> Tensor:
    """``(B, taps + 1, positions)``. Taps go by row, column and channel, and the last is 1."""
    height, width = images.shape[2] - kernel[0] + 1, images.shape[3] - kernel[1] + 1
    taps = [images[:, :, i : i + height, j : j + width] for i in range(kernel[0]) for j in range(kernel[1])]
    return torch.cat([*taps, images.new_ones(()).expand(images.shape[0], 1, height, width)], 1).flatten(2)


def training_features(layers: Sequence[Any], images: Tensor) -> Tensor:
    """ConvE's convolution, training BatchNorm, ReLU and channel dropout as one product, with flat results.

    A convolution is linear in its patches, so their moments give BatchNorm's statistics before any feature
    exists. The normalisation and the same masks then merge into the filters, and features are written once.
    """
    convolution, norm, _, dropout = layers
    # Moments about the centre do not cancel.
    centre = images.detach().mean((0, 2, 3), keepdim=True)
    patches, weight = _patches(images - centre, convolution.kernel_size), convolution.weight.double()
    count = patches.shape[0] * patches.shape[2]
    moments = (patches @ patches.mT).sum(0, dtype=torch.float64) / count
    filters, means = weight.permute(0, 2, 3, 1).flatten(1), moments[-1, :-1]
    covariance = moments[:-1, :-1] - means.outer(means)
    variance = (filters @ covariance * filters).sum(1).clamp_min(0)
    # The bias cancels below, and so gets the gradient of zero that optimisers and DDP expect.
    mean = filters @ means + convolution.bias
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias + (convolution.bias - mean) * scale
    # Not under no_grad, with which an exported program would not load.
    true_mean, unbiased = mean + (weight * centre).sum((1, 2, 3)), variance * count / (count - 1)
    norm.running_mean.lerp_(true_mean.detach().to(images.dtype), norm.momentum)
    norm.running_var.lerp_(unbiased.detach().to(images.dtype), norm.momentum)
    norm.num_batches_tracked.add_(1)
    merged = torch.cat([filters * scale.unsqueeze(1), shift.unsqueeze(1)], 1).to(images.dtype)
    # No mask is negative, so it may come before ReLU.
    masks = dropout(images.new_ones(images.shape[0], merged.shape[0], 1, 1)).squeeze(3)
    return torch.bmm(masks * merged, patches).relu_().flatten(1)
