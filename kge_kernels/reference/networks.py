"""The interactions with weights, without dropout. ``weights`` is the interaction's state_dict."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .interactions import Parts, vector_matrix

Weights = Mapping[str, Tensor]
Function = Callable[[Tensor], Tensor]


def linear(weights: Weights, layer: str, x: Tensor) -> Tensor:
    return x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]


def batch_norm(weights: Weights, layer: str, x: Tensor, training: bool, item_dims: int = 1) -> Tensor:
    """All batch dimensions are one batch. Training updates the statistics; an absent layer does nothing."""
    if f"{layer}.running_mean" not in weights:
        return x
    state = [weights[f"{layer}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
    batch = x.reshape(-1, *x.shape[-item_dims:])
    return functional.batch_norm(batch, state[0], state[1], state[2], state[3], training).view(x.shape)


def side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(torch.broadcast_tensors(*parts), -1)


def proje(
    h: Tensor,
    r: Tensor,
    t: Tensor,
    weights: Weights,
    inner: Function = torch.tanh,
    outer: Function = torch.clone,
) -> Tensor:
    combined = inner(weights["d_e"] * h + weights["d_r"] * r + weights["b_c"])
    return outer((combined * t).sum(-1) + weights["b_p"])


def ermlp(h: Tensor, r: Tensor, t: Tensor, weights: Weights, activation: Function = torch.relu) -> Tensor:
    hidden = activation(linear(weights, "hidden", side_by_side(h, r, t)))
    return linear(weights, "hidden_to_score", hidden).squeeze(-1)


def ermlpe(h: Tensor, r: Tensor, t: Tensor, weights: Weights, training: bool = False) -> Tensor:
    x = batch_norm(weights, "mlp.3", linear(weights, "mlp.1", side_by_side(h, r)), training).relu()
    x = batch_norm(weights, "mlp.7", linear(weights, "mlp.5", x), training).relu()
    return (x * t).sum(-1)


def convkb(h: Tensor, r: Tensor, t: Tensor, weights: Weights) -> Tensor:
    on_h, on_r, on_t = weights["conv.weight"].view(-1, 3, 1).unbind(1)
    h, r, t = (x.unsqueeze(-2) for x in (h, r, t))
    features = (on_h * h + on_r * r + on_t * t + weights["conv.bias"].unsqueeze(1)).relu()
    return linear(weights, "linear", features.flatten(-2)).squeeze(-1)


def conve(
    h: Tensor,
    r: Tensor,
    t: Sequence[Tensor],
    weights: Weights,
    image: tuple[int, int, int],
    training: bool = False,
) -> Tensor:
    """``image`` is the (channels, height, width) of one vector."""
    convolution = "hr2d.2" if "hr2d.0.weight" in weights else "hr2d.1"
    x = torch.cat(torch.broadcast_tensors(h.unflatten(-1, image), r.unflatten(-1, image)), -2)
    batch_shape = x.shape[:-3]
    x = batch_norm(weights, "hr2d.0", x.reshape(-1, *x.shape[-3:]), training, item_dims=3)
    x = functional.conv2d(x, weights[f"{convolution}.weight"], weights[f"{convolution}.bias"])
    x = batch_norm(weights, "hr2d.3", x, training, item_dims=3).relu()
    x = batch_norm(weights, "hr1d.2", linear(weights, "hr1d.0", x.flatten(1)), training).relu()
    tail, bias = t
    return (x.view(*batch_shape, x.shape[-1]) * tail).sum(-1) + bias


def tucker(h: Tensor, r: Tensor, t: Tensor, weights: Weights, training: bool = False) -> Tensor:
    matrix = torch.einsum("ijk,...j->...ik", weights["core_tensor"], r)
    x = vector_matrix(batch_norm(weights, "head_batch_norm", h, training), matrix)
    return (batch_norm(weights, "head_relation_batch_norm", x, training) * t).sum(-1)


def multilinear_tucker(h: Tensor, r: Tensor, t: Tensor, weights: Weights) -> Tensor:
    return tucker(h, r, t, weights)


def crosse(h: Tensor, r: Parts, t: Tensor, weights: Weights, activation: Function = torch.tanh) -> Tensor:
    relation, c = r
    return (activation(c * h + c * h * relation + weights["bias"]) * t).sum(-1)


def transformer(h: Tensor, r: Tensor, t: Tensor, weights: Weights, num_heads: int) -> Tensor:
    def norm(layer: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weights[f"{layer}.weight"], weights[f"{layer}.bias"])

    x = torch.stack(torch.broadcast_tensors(h, r), -2) + weights["position_embeddings"]
    for layer in [key.removesuffix(".norm1.bias") for key in weights if key.endswith(".norm1.bias")]:
        mixed = (
            x @ weights[f"{layer}.self_attn.in_proj_weight"].T + weights[f"{layer}.self_attn.in_proj_bias"]
        )
        q, k, v = [part.unflatten(-1, (num_heads, -1)).transpose(-2, -3) for part in mixed.chunk(3, -1)]
        attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        x = x + linear(weights, f"{layer}.self_attn.out_proj", attended.transpose(-2, -3).flatten(-2))
        x = norm(f"{layer}.norm1", x)
        hidden = linear(weights, f"{layer}.linear1", x).relu()
        x = norm(f"{layer}.norm2", x + linear(weights, f"{layer}.linear2", hidden))
    return (linear(weights, "final", x.sum(-2)) * t).sum(-1)


def monotonic_affine(
    h: object, r: object, t: object, weights: Weights, base: Callable[..., Tensor]
) -> Tensor:
    """Around an interaction that has no weights."""
    return weights["log_scale"].exp() * base(h, r, t) + weights["bias"]
