"""Torch's layers inside interactions: which of them a kernel may stand in for, and running the others."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..definitions.internals import AnyBatchNorm, AnyDropout, is_hooked, with_weights
from ..ops.checks import widen
from ..ops.layers import no_autocast
from .rows import Rows, linear

#: The layers that a kernel may stand in for, each as a letter. Some do nothing once they are fixed.
LETTERS: dict[type, str] = {
    nn.Conv2d: "c",
    nn.Embedding: "e",
    nn.Linear: "l",
    nn.ReLU: "r",
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm], "n"),
    **dict.fromkeys([nn.Dropout, nn.Dropout2d, nn.Identity], ""),
}
_PLAIN_CONVOLUTION = ((1, 1), (1, 1), (0, 0), 1)


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise ValueError(f"{name} must be positive, got {size}")


def check_widths(embedding_dim: int, *batches: Rows) -> None:
    for rows in batches:
        if rows.width != embedding_dim:
            raise ValueError(f"vectors must have the embedding_dim {embedding_dim}, got {rows.width}")


def is_dynamic(layer: nn.Module | None) -> bool:
    """Whether the layer now draws random numbers or takes statistics of its batch."""
    if isinstance(layer, AnyBatchNorm):
        return layer.training or layer.running_mean is None
    return isinstance(layer, AnyDropout) and layer.training and layer.p > 0


def keeping_values(convert: Callable[[Tensor], Tensor], data: Tensor) -> Tensor:
    """Convert data that nothing could draw anew, but keep its values through meta and ``to_empty``."""
    like = convert(data[:0])
    return data.to(data.device if like.is_meta else like.device, like.dtype)


def layers_of(container: nn.Module) -> list[nn.Module]:
    """The layers of a ``Sequential``; or the container itself, if it must be called."""
    return list(container) if type(container) is nn.Sequential and not is_hooked(container) else [container]


def letter(layer: nn.Module) -> str:
    """Its entry in ``LETTERS``, or ``?`` for a layer that must be called: another kind, or a hooked one."""
    if is_hooked(layer):
        return "?"
    kind = type(layer)
    name = LETTERS.get(kind if kind in LETTERS else type_before_parametrizations(layer), "?")
    if name == "e" and (layer.max_norm, layer.padding_idx, layer.scale_grad_by_freq) != (None, None, False):
        return "?"
    if name == "c" and (layer.stride, layer.dilation, layer.padding, layer.groups) != _PLAIN_CONVOLUTION:
        return "?"
    return name


def are_plain(layers: Iterable[nn.Module], *spellings: str) -> bool:
    """Whether the layers are a fixed function, and still those that one of the spellings names."""
    return "".join([_fixed_letter(layer) for layer in layers]) in spellings


def _fixed_letter(layer: nn.Module) -> str:
    name = letter(layer)
    return "?" if is_dynamic(layer) or (name in ("c", "l", "n") and layer.bias is None) else name


def check_plain(kind: type[nn.Module], **layers: nn.Module) -> None:
    """For layers that are never called, as their inputs never exist."""
    for name, layer in layers.items():
        if not are_plain([layer], LETTERS[kind]):
            raise ValueError(
                f"{name} must be a plain nn.{kind.__name__} with a bias, since the kernels only read its "
                f"weights; got {layer}{' with a hook' if is_hooked(layer) else ''}. "
                "torch.nn.utils.parametrize can change those weights"
            )


def call_widened(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a layer to float32 values even where its weights have 16 bits."""
    if not isinstance(layer, nn.Module):
        return layer(x)
    state = [*layer.named_parameters(), *layer.named_buffers()]
    narrow = {name: value for name, value in state if value.is_floating_point() and value.dtype != x.dtype}
    if not narrow:
        return layer(x)
    if isinstance(layer, AnyBatchNorm) and layer.training:
        # It must update its own statistics, not copies.
        return layer(x.to(next(iter(narrow.values())).dtype)).to(x.dtype)
    if not torch.compiler.is_compiling():
        return with_weights(layer, lambda value: value.to(x.dtype))(x)
    return torch.func.functional_call(layer, {name: value.to(x.dtype) for name, value in narrow.items()}, x)


def _convolve(images: Tensor, layer: nn.Conv2d) -> Tensor:
    """As a matrix product, since cuDNN takes TF32 by default, and oneDNN is no faster on so few channels."""
    height, width = layer.weight.shape[2:]
    patches = images.unfold(2, height, 1).unfold(3, width, 1).permute(0, 1, 4, 5, 2, 3)
    filters = widen(layer.weight).flatten(1).expand(images.shape[0], -1, -1)
    columns, bias = patches.flatten(4).flatten(1, 3), layer.bias
    with no_autocast(images):
        out = filters @ columns if bias is None else torch.baddbmm(widen(bias).unsqueeze(1), filters, columns)
    return out.unflatten(2, patches.shape[4:])


def run_layers(layers: Iterable[Any], x: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply layers whose weights have ``dtype``, with the package's own products where they are plain."""
    x = widen(x)
    for layer in layers:
        if layer is None:
            continue
        kind = letter(layer)
        # A single row would not repay the packing of the weights.
        if kind == "l" and x.shape[0] != 1:
            x = linear(Rows(x), layer.weight).table
            x = x if layer.bias is None else x.add_(layer.bias)
        elif kind == "c":
            x = _convolve(x, layer)
        elif kind or layer.training:
            x = call_widened(layer, x) if dtype.itemsize < 4 else layer(x)
    return x
