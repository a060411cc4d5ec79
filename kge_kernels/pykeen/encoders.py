"""PyKEEN's R-GCN and literal representations, read as our models' arguments and weights."""

import contextlib
import copy
import inspect
from typing import Any, NamedTuple

import torch
from pykeen.nn import Embedding, combination, message_passing, modules, representation
from torch import Tensor, nn

from .. import models
from ..nn import NormBasedInteraction
from .arguments import COUNTERPARTS, Arguments
from .inspection import CannotConvert, check_unchanged
from .rgcn import WEIGHTINGS, check_rgcn

#: Models' arguments that their interactions know by another name.
_DECODER_NAMES = {
    "scoring_fct_norm": "p",
    "non_linearity": "activation",
    "inner_non_linearity": "inner_activation",
    "outer_non_linearity": "outer_activation",
    "dropout_0": "head_dropout",
    "dropout_1": "relation_dropout",
    "dropout_2": "head_relation_dropout",
}


class Encoder(NamedTuple):
    cls: Any
    #: PyKEEN's ``Embedding`` under the encoder.
    table: Any
    arguments: Arguments
    #: The arguments that differ for a model of one entity.
    outline: Arguments
    #: The encoder's weights, under our keys.
    state: dict[str, Tensor]


def read_encoder(model: Any, interaction: type, lost: list[str]) -> Encoder | None:
    """None where the entities are not made by an encoder that we have."""
    if len(model.entity_representations) != 1:
        return None
    (entities,) = model.entity_representations
    for known, read in (
        (message_passing.RGCNRepresentation, _rgcn),
        (representation.CombinedRepresentation, _literals),
    ):
        if isinstance(entities, known):
            check_unchanged("entity representation 0", entities, known)
            if entities.normalizer is not None:
                raise CannotConvert(f"entity representation 0 has the normalizer {entities.normalizer}")
            return read(model, entities, interaction, lost)
    return None


def _same(description: str, values: list[Any]) -> Any:
    if len(set(map(repr, values))) > 1:
        raise CannotConvert(f"its layers differ in {description}: {values}")
    return values[0]


def _linear(key: str, layer: Any) -> dict[str, Tensor]:
    check_unchanged(f"the encoder's {key}", layer, nn.Linear)
    return dict(layer.named_parameters(prefix=key))


def _plain_weight(description: str, table: Any) -> Tensor:
    check_unchanged(description, table, Embedding)
    if table.normalizer is not None or table._embeddings.max_norm is not None:
        raise CannotConvert(f"{description} is normalised")
    return table._embeddings.weight


def _decomposition(part: Any) -> tuple[Arguments, dict[str, Tensor]]:
    weights: dict[str, Tensor]
    if isinstance(part, message_passing.BlockDecomposition):
        kind, size, weights = "block", {"num_blocks": part.num_blocks}, {"matrices": part.blocks}
    else:
        mixed = part.relation_representations
        weights = {
            "matrices": _plain_weight("the table of bases", mixed.base),
            "coefficients": _plain_weight("the table of their weights", mixed.weight),
        }
        kind, size = "bases", {"num_bases": mixed.num_bases}
    return {"decomposition": kind, "decomposition_kwargs": size}, weights


def _rgcn(model: Any, entities: Any, interaction: type, lost: list[str]) -> Encoder:
    layers, table, dim = entities.layers, entities.entity_embeddings, entities.shape[0]
    if not layers or layers[-1].activation is not None:
        raise CannotConvert("its R-GCN must end with a layer that has no activation")
    check_rgcn(entities)
    check_unchanged("the representation under the R-GCN", table, Embedding)
    if table.dropout is not None or table.regularizer is not None:
        lost.append("dropout or regulariser on the embeddings under the R-GCN")

    state: dict[str, Tensor] = {}
    decompositions: list[Arguments] = []
    for i, layer in enumerate(layers):
        state |= _linear(f"layers.{i}.self_loop", layer.self_loop)
        if layer.activation is not None:
            state |= layer.activation.state_dict(prefix=f"layers.{i}.activation.", keep_vars=True)
        # PyKEEN's "bwd" carries the messages from heads to tails.
        settings, weights = zip(*(_decomposition(part) for part in (layer.bwd, layer.fwd)), strict=True)
        decompositions += settings
        _same("their decompositions", decompositions)
        for name in weights[0]:
            both = torch.stack([direction[name].detach() for direction in weights])
            both = both.view(2, both.shape[1], dim, -1) if name == "matrices" else both
            state[f"layers.{i}.{name}"] = both.requires_grad_(any(w[name].requires_grad for w in weights))

    triples = torch.stack([entities.sources, entities.edge_types, entities.targets], dim=1).cpu()
    activation = _same("their activations", [layer.activation for layer in layers[:-1]] or [None])
    arguments = {
        "triples": triples,
        "num_layers": len(layers),
        "use_bias": _same("their biases", [layer.self_loop.bias is not None for layer in layers]),
        "activation": copy.deepcopy(activation),
        "edge_dropout": entities.edge_dropout or 0.0,
        "self_loop_dropout": _same("their dropout", [layer.dropout.p for layer in layers]),
        "edge_weighting": WEIGHTINGS[type(entities.edge_weighting)],
        **decompositions[0],
        **_decoder(model, interaction, dim),
    }
    return Encoder(models.RGCN, table, arguments, {"triples": triples[:0]}, state)


def _decoder(model: Any, interaction: type, dim: int) -> Arguments:
    """The interaction by name, so that the converted model has a ``config``."""
    cls, read_arguments = COUNTERPARTS[interaction]
    given = read_arguments(model)
    shallow = cls(1, 1, dim, **given)
    decoder = shallow.interaction
    if tuple(decoder.entity_shape) != ("d",):
        raise CannotConvert(
            f"its R-GCN makes one vector for each entity, but {interaction.__name__} takes two"
        )
    # An activation of the user's own class has no name, and stays an object.
    with contextlib.suppress(TypeError):
        given = {
            name: value for name, value in shallow.config.items() if name.removesuffix("_kwargs") in given
        }
    accepted, kwargs = inspect.signature(type(decoder)).parameters, {}
    for name, value in given.items():
        stem = name.removesuffix("_kwargs")
        if (renamed := name.replace(stem, _DECODER_NAMES.get(stem, stem))) in accepted:
            kwargs[renamed] = value
    if isinstance(decoder, NormBasedInteraction):
        kwargs |= {"p": decoder.p, "power_norm": decoder.power_norm}
    sizes = {
        letter: size
        for name, letters in zip(shallow.relation_table_names, decoder.relation_shape, strict=True)
        for letter, size in zip(letters, shallow.tables[name].sizes, strict=True)
        if letter != "d"
    }
    return {"interaction": type(decoder).__name__, "interaction_kwargs": kwargs, "relation_sizes": sizes}


def _literals(model: Any, entities: Any, interaction: type, lost: list[str]) -> Encoder:
    if len(entities.base) != 2:
        raise CannotConvert(
            f"it combines {len(entities.base)} representations, not an embedding and literals"
        )
    table, fixed = entities.base
    literals = _plain_weight("the table of literals", fixed)
    if fixed.is_complex:
        raise CannotConvert("its literals are complex")
    if literals.requires_grad:
        lost.append("training of the literals")

    combined = entities.combination
    cls: type
    activation: type
    if interaction is modules.ComplExInteraction:
        check_unchanged("the combination", combined, combination.ComplexSeparatedCombination)
        cls, activation = models.ComplExLiteral, nn.Tanh
        parts = {
            "real_projection": combined.real_combination,
            "imaginary_projection": combined.imag_combination,
        }
    elif interaction is modules.DistMultInteraction:
        cls, activation, parts = models.DistMultLiteral, nn.Identity, {"projection": combined}
    else:
        raise CannotConvert(f"no model combines literals with the interaction {interaction.__name__}")

    state, rates = {"literals": literals}, []
    for key, part in parts.items():
        check_unchanged("the combination", part, combination.ConcatProjectionCombination)
        if [type(layer) for layer in part.projection] != [nn.Linear, nn.Dropout, activation]:
            raise CannotConvert(f"its combination is {part.projection}, unlike {cls.__name__}'s")
        state |= _linear(f"{key}.0", part.projection[0])
        rates.append(part.projection[1].p)
    values = literals.detach().to("cpu", copy=True)
    arguments = {"literals": values, "input_dropout": _same("their dropout", rates)}
    return Encoder(cls, table, arguments, {"literals": values[:1]}, state)
