"""Whether we may rearrange the layers of one of PyKEEN's interactions, which we do not always call."""

from typing import Any

import torch
from pykeen.nn import modules
from torch import nn

from ..nn import TransformerInteraction
from ..query.layers import is_dynamic
from .arguments import COUNTERPARTS
from .conversion import check_layers
from .inspection import CannotConvert, check_unchanged, checked

#: Ours read the weights of these interactions' layers.
_LAYERED = (
    modules.ConvEInteraction,
    modules.ConvKBInteraction,
    modules.ERMLPEInteraction,
    modules.ERMLPInteraction,
    modules.TransformerInteraction,
    modules.TuckERInteraction,
)
_checked_layers: set[tuple[Any, ...]] = set()


def check_foldable(model: Any, known: type) -> None:
    theirs = model.interaction
    if not theirs._modules:
        return
    layers = list(theirs.named_modules(prefix="interaction"))[1:]
    for name, layer in layers:
        check_unchanged(name, layer, type(layer))
        # Ours apply an activation to other shapes, and to a candidate once for many queries.
        if "activation" in name and not _is_elementwise(layer):
            raise CannotConvert(f"{name} ({layer}) is not known to be a fixed, elementwise function")
    if known is modules.ConvKBInteraction and is_dynamic(theirs.hidden_dropout):
        raise CannotConvert("its dropout would draw other masks in training; set hidden_dropout_rate=0")
    if known is modules.CrossEInteraction and theirs.dropout is not None:
        check_unchanged("interaction.dropout", theirs.dropout, nn.Dropout)
    if known not in _LAYERED:
        return
    dim = model.entity_representations[0].shape[-1]
    key = (known, dim, *[(name, type(x), x.extra_repr()) for name, x in layers], *_encoder_settings(theirs))
    if key not in _checked_layers:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            outline = checked(_outline, model, known, dim)
        check_layers(theirs, outline)
        if _encoder_settings(theirs) != _encoder_settings(outline):
            raise CannotConvert("the settings of its Transformer's layers were changed")
        _checked_layers.add(key)


def _outline(model: Any, known: type, dim: int) -> nn.Module:
    """One of ours that is made with the same arguments."""
    if known is not modules.TransformerInteraction:
        cls, read_arguments = COUNTERPARTS[known]
        return cls(1, 1, embedding_dim=dim, **read_arguments(model)).interaction
    encoder = model.interaction.transformer
    check_unchanged("interaction.transformer", encoder, nn.TransformerEncoder)
    for layer in encoder.layers:
        check_unchanged("a layer of the Transformer", layer, nn.TransformerEncoderLayer)
        check_unchanged("the attention of the Transformer", layer.self_attn, nn.MultiheadAttention)
    heads, width = layer.self_attn.num_heads, layer.linear1.out_features
    return TransformerInteraction(dim, len(encoder.layers), heads, layer.dropout.p, width)


def _encoder_settings(interaction: nn.Module) -> list[tuple[Any, ...]]:
    """What the ``repr`` of a Transformer's layers does not show."""
    layers = [x for x in interaction.modules() if isinstance(x, nn.TransformerEncoderLayer)]
    return [
        (
            x.norm_first,
            x.activation,
            a.num_heads,
            a.batch_first,
            a.add_zero_attn,
            a.bias_k,
            a.in_proj_bias is None,
        )
        for x in layers
        for a in [x.self_attn]
    ]


def _is_elementwise(layer: nn.Module) -> bool:
    if type(layer) is nn.PReLU:
        return layer.num_parameters == 1
    mixing = (nn.RReLU, nn.GLU, nn.Softmax, nn.Softmax2d, nn.Softmin, nn.LogSoftmax, nn.MultiheadAttention)
    from_torch = type(layer) is nn.Identity or type(layer).__module__ == nn.ReLU.__module__
    return from_torch and not isinstance(layer, mixing)
