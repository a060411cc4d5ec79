"""The table of models, and the PyKEEN model whose weights every side shares."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pykeen.models
import torch
from pykeen.triples import CoreTriplesFactory

from bench.graphs import Graph


def _nothing(dim: int) -> float:
    return 0


@dataclass(frozen=True)
class Case:
    """A model with PyKEEN's default formula.

    The work, in multiply-adds, is the least that we know a job to need: it gives the limit.
    """

    name: str
    form: str
    dim: int = 200
    std: float = 0.3
    arguments: dict[str, Any] = field(default_factory=dict)
    width: int = 1
    """Multiply-adds per (query, candidate) pair and dimension."""
    projection: Callable[[int], float] = _nothing
    """Multiply-adds per (relation, candidate) pair, given the dimension."""
    projects_tails: bool = True
    has_matrices: bool = False


def _square(dim: int) -> float:
    return dim * dim


CASES = {
    case.name: case
    for case in [
        Case("NTN", "slices", 100, arguments={"num_slices": 4}, width=4, has_matrices=True),
        Case("RotatE", "distance", std=0.07, width=2),
        Case("ComplEx", "dot", width=2),
        Case("DistMult", "dot"),
        Case("TransE", "distance", std=0.07),
        Case("RESCAL", "dot", 128, has_matrices=True),
        Case("SE", "distance", 128, std=0.09, projection=_square, has_matrices=True),
        Case("TransR", "distance", 128, std=0.09, projection=_square, has_matrices=True),
        Case("TransH", "distance", std=0.07),
        Case("TransD", "distance", std=0.07),
        Case("UM", "distance", std=0.07),
        Case("PairRE", "distance"),
        Case("HolE", "dot"),
        Case("SimplE", "dot", width=2),
        Case("KG2E", "gaussian", std=0.07, width=2),
        Case("ProjE", "hidden"),
        Case("ERMLP", "hidden"),
        Case("ERMLPE", "hidden", projection=_square, projects_tails=False),
        Case("ConvKB", "filters", arguments={"num_filters": 64}),
        Case("ConvE", "hidden", projection=_square, projects_tails=False),
        Case("TuckER", "dot"),
    ]
}
CORE = list(CASES)[:5]


def build(case: Case, graph: Graph, dim: int) -> Any:
    """A PyKEEN model in eval mode, without regularisers, whose scores spread as a trained model's do."""
    logging.getLogger("pykeen").setLevel(logging.ERROR)
    factory = CoreTriplesFactory(
        graph.train, num_entities=graph.num_entities, num_relations=graph.num_relations
    )
    arguments = {
        "embedding_dim": dim,
        **({"relation_dim": dim} if case.name == "TransR" else {}),
        **case.arguments,
    }
    model = getattr(pykeen.models, case.name)(triples_factory=factory, random_seed=0, **arguments)
    model.weight_regularizers = torch.nn.ModuleList()
    with torch.no_grad():
        for tables in (model.entity_representations, model.relation_representations):
            for index, table in enumerate(tables):
                table.regularizer = None
                (weight,) = table.parameters()
                if case.name == "KG2E" and index == 1:
                    weight.uniform_(0.5, 1.0)
                else:
                    weight.normal_(0, dim**-0.5 if table.shape[-2:] == (dim, dim) else case.std)
        _randomise_layers(model.interaction)
        model.post_parameter_update()
        if case.name == "TransH":
            (normals,) = model.relation_representations[0].parameters()
            normals /= normals.norm(dim=1, keepdim=True)
    return model.eval()


def _randomise_layers(interaction: torch.nn.Module) -> None:
    """Zero biases, equal filters and identity BatchNorm would let a wrong formula pass the check."""
    for name, tensor in interaction.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            is_shift = name.endswith(("bias", "mean", "b_c", "b_p"))
            tensor.normal_(0 if is_shift else 1, 0.1)
