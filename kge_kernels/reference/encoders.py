"""The encoders of R-GCN and the literal models, without dropout. ``weights`` is the model's state_dict."""

import torch
from torch import Tensor

from .networks import Function, Weights, linear


def edge_weights(triples: Tensor, weighting: str, dtype: torch.dtype) -> Tensor:
    """Degrees count the edges of the same relation that leave the head, or that reach the tail."""

    def degrees(pairs: Tensor) -> Tensor:
        _, inverse, counts = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        return counts[inverse].to(dtype)

    leaving, reaching = degrees(triples[:, :2]), degrees(triples[:, 1:])
    means = {"inverse_out_degree": leaving, "inverse_in_degree": reaching}
    return 1 / {**means, "symmetric": (leaving * reaching).sqrt()}[weighting]


def relation_matrices(matrices: Tensor, coefficients: Tensor | None) -> Tensor:
    """``(2, R, d, d)`` from ``(2, R, d, k)`` blocks, or from ``(2, B, d, k)`` and ``(2, R, B)``."""
    if coefficients is not None:
        matrices = torch.einsum("srb,sbik->srik", coefficients, matrices)
    d, k = matrices.shape[2:]
    i = torch.arange(d, device=matrices.device)
    return torch.where(i[:, None] // k == i // k, matrices[..., i % k], 0)


def messages(x: Tensor, matrices: Tensor, triples: Tensor, weights: Tensor) -> Tensor:
    """Each edge sends a message from its head to its tail, and one back with the same weight."""
    h, r, t = triples.unbind(1)
    to_tails = torch.einsum("e,ei,eij->ej", weights, x[h], matrices[0, r])
    to_heads = torch.einsum("e,ei,eij->ej", weights, x[t], matrices[1, r])
    return torch.zeros_like(x).index_add(0, t, to_tails).index_add(0, h, to_heads)


def rgcn(
    weights: Weights, triples: Tensor, weighting: str = "symmetric", activation: Function = torch.relu
) -> Tensor:
    x = weights["entity_embeddings.weight"]
    for i in range(sum(name.endswith(".matrices") for name in weights)):
        x, layer = activation(x) if i else x, f"layers.{i}"
        matrices = relation_matrices(weights[f"{layer}.matrices"], weights.get(f"{layer}.coefficients"))
        loop = x @ weights[f"{layer}.self_loop.weight"].T + weights.get(f"{layer}.self_loop.bias", 0)
        x = loop + messages(x, matrices, triples, edge_weights(triples, weighting, x.dtype))
    return x


def distmult_literal(weights: Weights) -> Tensor:
    return linear(
        weights, "projection.0", torch.cat([weights["entity_embeddings.weight"], weights["literals"]], 1)
    )


def complex_literal(weights: Weights) -> Tensor:
    """Real and imaginary parts are interleaved."""
    table = weights["entity_embeddings.weight"]
    parts = [
        linear(weights, f"{name}_projection.0", torch.cat([table[:, i::2], weights["literals"]], 1)).tanh()
        for i, name in enumerate(("real", "imaginary"))
    ]
    return torch.stack(parts, 2).flatten(1)
