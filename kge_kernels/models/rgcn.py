"""R-GCN: message passing over the training graph, then an interaction."""

import copy
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from class_resolver import ClassResolver
from torch import Tensor

from .. import nn
from ..definitions.hints import check_kwargs
from ..nn.graph import EDGE_WEIGHTINGS, BundledGraph
from ..nn.rgcn import RGCNLayer
from ..ops.checks import COMPUTE_DTYPES
from ..query.activations import Activation, make_activation
from .embedding import Options
from .encoder import EncoderModel, beside
from .ids import columns
from .tables import Table, check_sizes

_DECOMPOSITIONS = {"bases": "num_bases", "block": "num_blocks"}

interaction_resolver: ClassResolver[nn.Interaction] = ClassResolver(
    [cls for name, cls in vars(nn).items() if name.endswith("Interaction") and not inspect.isabstract(cls)],
    base=nn.Interaction,  # type: ignore[type-abstract]
)


class RGCN(EncoderModel):
    """Relational graph convolutions over ``triples``, then a decoder (Schlichtkrull et al., 2018).

    ``decomposition`` is ``"bases"`` or ``"block"``, with ``num_bases`` or ``num_blocks`` in its kwargs.
    ``edge_weighting`` is ``"symmetric"``, ``"inverse_in_degree"`` or ``"inverse_out_degree"``.
    ``interaction`` is any whose entities are one vector. ``relation_sizes`` gives the letters of its
    ``relation_shape`` other than d; by default e is d, and k is 4.
    """

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 500,
        *,
        triples: Tensor,
        num_layers: int = 2,
        use_bias: bool = True,
        activation: Activation = "relu",
        activation_kwargs: Mapping[str, Any] | None = None,
        edge_dropout: float = 0.4,
        self_loop_dropout: float = 0.2,
        edge_weighting: str | None = "symmetric",
        decomposition: str | None = "bases",
        decomposition_kwargs: Mapping[str, int | None] | None = None,
        interaction: str | type[nn.Interaction] | nn.Interaction = "DistMult",
        interaction_kwargs: Mapping[str, Any] | None = None,
        relation_sizes: Mapping[str, int] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim, num_layers=num_layers)
        for name, rate in (("edge_dropout", edge_dropout), ("self_loop_dropout", self_loop_dropout)):
            if not 0 <= rate <= 1:
                raise ValueError(f"{name} must be between 0 and 1, got {rate}")
        if options.get("sparse"):
            raise ValueError("RGCN has no sparse gradients, as it encodes all entities; got sparse=True")
        decoder = _decoder(interaction, interaction_kwargs, embedding_dim)
        relations = _relation_tables(decoder, embedding_dim, relation_sizes or {})
        super().__init__(num_entities, num_relations, decoder, embedding_dim, relations, **options)

        columns("triples", triples, 3)
        device = beside("triples", triples, self.entity_embeddings.weight)
        self.check_ids("triples", triples, "ere")
        self.edge_dropout = float(edge_dropout)
        self.edge_weighting = _choice("edge_weighting", edge_weighting, EDGE_WEIGHTINGS)
        dim = self.entity_embeddings.embedding_dim
        shape = _decompose(decomposition, decomposition_kwargs or {}, dim, self.num_relations)
        if activation is None and activation_kwargs:
            raise ValueError(f"activation is None, so it takes no activation_kwargs, got {activation_kwargs}")
        between = (
            None if activation is None else make_activation(activation, activation_kwargs, torch.nn.ReLU)
        )
        # An activation may have weights, and each layer learns its own.
        activations = [*(copy.deepcopy(between) for _ in range(num_layers - 1)), None]
        self.layers = torch.nn.ModuleList(
            RGCNLayer(self.num_relations, dim, *shape, use_bias, self_loop_dropout, own)
            for own in activations
        )
        # torch.export keeps the name "graph" for itself.
        self.bundles = BundledGraph(triples, self.num_entities, self.num_relations).to(device)

    @property
    def config(self) -> dict[str, Any]:
        given = self._arguments[1].get("interaction")
        if isinstance(given, nn.Interaction) and any(given.children()):
            raise TypeError(
                f"config cannot tell the arguments of this {type(given).__name__}; "
                "pass interaction as a name, with interaction_kwargs"
            )
        return super().config

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for layer in self.layers:
            assert isinstance(layer, RGCNLayer)
            layer.reset_parameters()

    def encode(self) -> Tensor:
        (x,) = self.weights(self.entity_table_names)
        dropout = self.edge_dropout if self.training else 0.0
        weights = self.bundles.weights(self.edge_weighting, dropout, COMPUTE_DTYPES[x.dtype])
        for layer in self.layers:
            x = layer(x, self.bundles, weights)
        return x


def _choice(argument: str, value: object, choices: Mapping[str, object]) -> str:
    """The choice of this name, whatever its case and punctuation. None is the first."""
    for choice in choices:
        if value is None or re.sub(r"[\W_]", "", str(value)).lower() == choice.replace("_", ""):
            return choice
    raise ValueError(f"{argument} must be one of {', '.join(choices)}, got {value!r}")


def _decompose(
    hint: str | None, kwargs: Mapping[str, Any], dim: int, num_relations: int
) -> tuple[int, int | None]:
    """The block size, and the number of bases."""
    argument = _DECOMPOSITIONS[_choice("decomposition", hint, _DECOMPOSITIONS)]
    if set(kwargs) - {argument}:
        raise ValueError(f"decomposition_kwargs may hold only {argument}, got {dict(kwargs)}")
    count = kwargs.get(argument)
    if count is not None:
        check_sizes(**{argument: count})
    if argument == "num_bases":
        return dim, count or math.ceil(math.sqrt(num_relations))
    if count is not None and count > dim:
        raise ValueError(f"num_blocks must be at most the vectors' width {dim}, got {count}")
    return math.ceil(dim / (count or dim)), None


def _decoder(hint: Any, kwargs: Mapping[str, Any] | None, dim: int) -> nn.Interaction:
    decoder = hint
    check_kwargs("interaction", hint, kwargs)
    if isinstance(hint, str | type):
        try:
            cls = interaction_resolver.lookup(hint)
        except (KeyError, TypeError):
            choices = ", ".join(sorted(interaction_resolver.options))
            raise ValueError(f"interaction must be one of {choices}, got {hint!r}") from None
        sized = {"embedding_dim": dim} if "embedding_dim" in inspect.signature(cls).parameters else {}
        decoder = cls(**{**sized, **(kwargs or {})})
    if not isinstance(decoder, nn.Interaction):
        raise TypeError(f"interaction must be a kge_kernels interaction or its name, got {hint!r}")
    if tuple(decoder.entity_shape) != ("d",):
        raise ValueError(
            f"interaction must take one vector for each entity, but {type(decoder).__name__} "
            f"takes the shapes {decoder.entity_shape}"
        )
    return decoder


def _relation_tables(decoder: nn.Interaction, dim: int, given: Mapping[str, int]) -> dict[str, Table]:
    letters, sizes = set("".join(decoder.relation_shape)) - {"d"}, {"d": dim, "e": dim, "k": 4, **given}
    if not set(given) <= letters <= set(sizes):
        raise ValueError(
            f"relation_sizes must give {sorted(letters)} for this interaction, got {dict(given)}"
        )
    return {
        "relation_embeddings" + (f"_{i}" if i else ""): Table(tuple(sizes[letter] for letter in shape) or 1)
        for i, shape in enumerate(decoder.relation_shape)
    }
