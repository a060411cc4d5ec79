"""PyKEEN's R-GCN on our message passing, with PyKEEN's random draws."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from pykeen.nn import message_passing, weighting
from torch import Tensor

from .. import ops
from ..nn.graph import BundledGraph
from .inspection import CannotConvert, check_unchanged

WEIGHTINGS = {
    weighting.SymmetricEdgeWeighting: "symmetric",
    weighting.InverseInDegreeEdgeWeighting: "inverse_in_degree",
    weighting.InverseOutDegreeEdgeWeighting: "inverse_out_degree",
}
_graphs: WeakKeyDictionary[Any, tuple[Tensor, BundledGraph]] = WeakKeyDictionary()


def check_rgcn(encoder: Any) -> None:
    check_unchanged("the R-GCN", encoder, message_passing.RGCNRepresentation)
    if type(encoder.edge_weighting) not in WEIGHTINGS:
        raise CannotConvert(f"its edge weighting is {encoder.edge_weighting}, not one by degrees")
    check_unchanged("the edge weighting", encoder.edge_weighting, type(encoder.edge_weighting))
    (dim,) = encoder.shape
    for i, layer in enumerate(encoder.layers):
        check_unchanged(f"R-GCN layer {i}", layer, message_passing.RGCNLayer)
        blocks = isinstance(layer.fwd, message_passing.BlockDecomposition)
        for part in (layer.fwd, layer.bwd):
            known = message_passing.BlockDecomposition if blocks else message_passing.BasesDecomposition
            check_unchanged("the decomposition", part, known)
            if blocks and dim % part.num_blocks:
                raise CannotConvert(f"its {part.num_blocks} blocks do not divide the dimension {dim}")
        sizes = {(x.input_dim, x.output_dim, x.extra_repr()) for x in (layer.fwd, layer.bwd)}
        if sizes != {(dim, dim, layer.fwd.extra_repr())}:
            raise CannotConvert(f"the sizes of R-GCN layer {i} were changed")


def call_rgcn(encoder: Any, ids: Tensor | None) -> Tensor:
    """Call a checked R-GCN, with our encoding where it would make its own."""
    if encoder.enriched_embeddings is not None or not encoder.layers:
        return encoder(indices=ids)
    encoder.enriched_embeddings = _encode(encoder)
    try:
        return encoder(indices=ids)
    finally:
        if not encoder.cache:
            encoder.enriched_embeddings = None


def _graph(encoder: Any) -> BundledGraph:
    triples = torch.stack([encoder.sources, encoder.edge_types, encoder.targets])
    last = _graphs.get(encoder)
    if last is None or last[0].device != triples.device or not torch.equal(last[0], triples):
        # Training saves the graph for backward, which autograd refuses for tensors of inference mode.
        with torch.inference_mode(False):
            graph = BundledGraph(triples.T, encoder.max_id, encoder.layers[0].fwd.num_relations)
        last = _graphs[encoder] = triples, graph
    return last[1]


def _encode(encoder: Any) -> Tensor:
    x, graph = encoder.entity_embeddings(indices=None), _graph(encoder)
    kind, dtype = WEIGHTINGS[type(encoder.edge_weighting)], torch.promote_types(x.dtype, torch.float32)
    if encoder.training and encoder.edge_dropout is not None:
        kept = torch.rand(graph.num_edges, device=x.device) > encoder.edge_dropout
        weights = graph.kept_weights(kind, kept[graph.edges], dtype)
    else:
        weights = graph.weights(kind, 0.0, dtype)
    for layer in encoder.layers:
        # PyKEEN's "bwd" carries the messages from heads to tails.
        parts, coefficients = (layer.bwd, layer.fwd), None
        if isinstance(layer.fwd, message_passing.BlockDecomposition):
            matrices = torch.cat([part.blocks for part in parts]).flatten(1)
        else:
            matrices = torch.cat([part.bases for part in parts]).flatten(1)
            coefficients = torch.cat([part.base_weights for part in parts])
        bundles = graph.relations, graph.starts, graph.nodes, weights, graph.num_relations
        x = layer.dropout(layer.self_loop(x)) + ops.propagate(x, matrices, coefficients, *bundles)
        x = x if layer.activation is None else layer.activation(x)
    return x
