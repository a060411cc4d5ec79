"""The table of models, and the PyKEEN model whose weights every side shares."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pykeen.models
import torch
from pykeen.triples import CoreTriplesFactory

from bench.graphs import Graph


def _nothing(dim: int) -> float:
    return 0


class Layers(NamedTuple):
    """Multiply-adds in a model's shared weights, for each distinct thing that they act on."""

    head: float = 0
    relation: float = 0
    tail: float = 0
    query: float = 0
    """For a pair of head and relation. Heads as candidates take ``Case.projection`` in its place."""
    core: float = 0
    """For a query's relation or else for its entity, whichever are fewer; then ``query`` on either side."""


def _no_layers(dim: int) -> Layers:
    return Layers()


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
    layers: Callable[[int], Layers] = _no_layers


def _square(dim: int) -> float:
    return dim * dim


def _rank_one(dim: int) -> float:
    """Such a projection changes a distance through one dot of the relation's vector with the candidate."""
    return dim


# A layer after a ReLU can skip its zero inputs, which are about half.
ACTIVE = 0.5


def _ermlp(dim: int) -> Layers:
    """``W [h; r; t]`` is a sum of three products."""
    return Layers(head=dim**2, relation=dim**2, tail=dim**2)


def _ermlpe(dim: int) -> Layers:
    """The first layer is a sum of two products; only the second needs both head and relation."""
    return Layers(head=dim**2, relation=dim**2, query=ACTIVE * dim**2)


def _conve(dim: int) -> Layers:
    """The dense layer on 32 filters of 3 x 3. Only two rows of their output see both images.

    At d=200 an image is 10 x 20, so there are 8 + 2 + 8 rows of 32 x 18 features.
    """
    height = max(n for n in range(1, math.isqrt(dim) + 1) if dim % n == 0)
    row = ACTIVE * 32 * (dim // height - 2) * dim
    return Layers(head=(height - 2) * row, relation=(height - 2) * row, query=2 * row)


def _tucker(dim: int) -> Layers:
    """The core makes a matrix of one vector, which then takes the other."""
    return Layers(core=dim**3, query=dim**2)


def _ermlpe_heads(dim: int) -> float:
    return _ermlpe(dim).query


def _conve_heads(dim: int) -> float:
    """For one relation, ``relu(x) = x + relu(-x)`` halves the active features again."""
    return _conve(dim).query / 2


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
        Case("TransH", "distance", std=0.07, projection=_rank_one),
        Case("TransD", "distance", std=0.07, projection=_rank_one),
        Case("UM", "distance", std=0.07),
        Case("PairRE", "distance"),
        Case("HolE", "dot"),
        Case("SimplE", "dot", width=2),
        Case("KG2E", "gaussian", std=0.07, width=2),
        Case("ProjE", "hidden"),
        Case("ERMLP", "hidden", layers=_ermlp),
        Case("ERMLPE", "hidden", projection=_ermlpe_heads, projects_tails=False, layers=_ermlpe),
        Case("ConvKB", "filters", arguments={"num_filters": 64}),
        Case("ConvE", "hidden", projection=_conve_heads, projects_tails=False, layers=_conve),
        Case("TuckER", "dot", layers=_tucker),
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
        if name == "table":
            continue  # QuatE's multiplication table is its formula.
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            is_shift = name.endswith(("bias", "mean", "b_c", "b_p"))
            tensor.normal_(0 if is_shift else 1, 0.1)
