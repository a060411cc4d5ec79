"""``convert``: a PyKEEN model's weights in one of our models."""

import math
import warnings
from typing import Any

import torch
from pykeen.models import ERModel
from pykeen.nn import Embedding
from torch import nn

from .. import models
from ..models.constraints import unit_norm_
from ..models.modes import evaluating
from ..ops.checks import COMPUTE_DTYPES
from .arguments import COUNTERPARTS, known_interaction
from .encoders import read_encoder
from .inspection import CannotConvert, check_no_global_hooks, check_pykeen_model, check_unchanged, same_effect
from .lookups import check_fixed_rows
from .training import compare_constraints, dropout_arguments, penalty_arguments


def convert_model(model: Any) -> models.Model:
    check_pykeen_model(model)
    lost = ["predict_with_sigmoid (scores are raw)"] if model.predict_with_sigmoid else []
    try:
        # Our constructors draw initial weights, which must not advance the user's random numbers.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            converted = _convert(model, lost)
    except CannotConvert as reason:
        raise ValueError(f"cannot convert this {type(model).__name__}: {reason}") from None
    if lost:
        warnings.warn(
            f"convert does not carry over this {type(model).__name__}'s {'; '.join(lost)}", stacklevel=3
        )
    return converted


def _convert(model: Any, lost: list[str]) -> models.Model:
    check_unchanged("the model", model, ERModel)
    check_no_global_hooks()
    known = known_interaction(model.interaction)
    encoder = read_encoder(model, known, lost)
    tables = {
        "entity": [encoder.table] if encoder else model.entity_representations,
        "relation": model.relation_representations,
    }
    _check_plain(model, tables)
    cls, read_arguments = (encoder.cls, lambda _: encoder.arguments) if encoder else COUNTERPARTS[known]
    arguments = {
        "num_relations": model.num_real_relations,
        "embedding_dim": tables["entity"][0].shape[-1],
        "inverse_relations": model.use_inverse_triples,
        **read_arguments(model),
    }

    # A model of one entity shows which tables the arguments make.
    outline = cls(num_entities=1, **arguments | (encoder.outline if encoder else {}))
    representations = _match_tables(tables, outline)
    penalised = representations | {"entity_embeddings": model.entity_representations[0]}
    arguments |= dropout_arguments(model, outline, lost) | penalty_arguments(model, penalised, lost)
    converted = cls(num_entities=model.num_entities, **arguments)
    check_layers(model.interaction, converted.interaction)
    compare_constraints(representations, converted, lost)
    _copy_state(model, representations, encoder.state if encoder else {}, converted)
    if cls is models.RotatE:
        _check_rotations(converted.relation_embeddings.weight)
    return converted


def _check_plain(model: Any, tables: dict[str, Any]) -> None:
    if not model.entity_representations:
        raise CannotConvert("it has no entity representation")
    weights = set()
    for kind, count in (("entity", model.num_entities), ("relation", model.num_relations)):
        for i, representation in enumerate(tables[kind]):
            description = f"{kind} representation {i}"
            check_unchanged(description, representation, Embedding)
            check_unchanged(f"the table of {description}", representation._embeddings, nn.Embedding)
            if representation.max_id != count:
                raise CannotConvert(f"{description} has {representation.max_id} rows for {count} ids")
            if representation._embeddings.max_norm is not None:
                raise CannotConvert(f"the table of {description} has a max_norm")
            if representation._embeddings.weight in weights:
                raise CannotConvert(f"{description} shares its weights with another")
            weights.add(representation._embeddings.weight)
    formats = {(p.dtype, p.device) for p in weights}
    if len(formats) > 1:
        raise CannotConvert(f"its tables differ in dtype or device: {sorted(map(str, formats))}")


def _match_tables(tables: dict[str, Any], ours: models.EntityEmbeddingModel) -> dict[str, Any]:
    """PyKEEN's representation for each of our tables."""
    matched = {}
    for kind in ("entity", "relation"):
        names, given = getattr(ours, f"{kind}_table_names"), tables[kind]
        if len(names) != len(given):
            raise CannotConvert(f"it has {len(given)} {kind} representations, not {len(names)}")
        for i, (name, representation) in enumerate(zip(names, given, strict=True)):
            description, shape = f"{kind} representation {i}", ours.tables[name].sizes
            if representation.is_complex != ours.interaction.is_complex:
                raise CannotConvert(f"{description} is {'complex' if representation.is_complex else 'real'}")
            if math.prod(representation.shape) != math.prod(shape):
                raise CannotConvert(f"{description} has shape {representation.shape}, not {shape}")
            if isinstance(ours, models.PairRE) and kind == "entity":
                if not same_effect(representation, representation.normalizer, unit_norm_):
                    raise CannotConvert(
                        f"{description} needs the L2 normalizer, got {representation.normalizer}"
                    )
                with evaluating(representation):
                    check_fixed_rows([representation])
            elif representation.normalizer is not None:
                raise CannotConvert(f"{description} has the normalizer {representation.normalizer}")
            matched[name] = representation
    return matched


def _torch_layers(interaction: nn.Module) -> dict[str, nn.Module]:
    """The leaves that are not part of PyKEEN's formula or of ours."""
    return {
        name: module
        for name, module in interaction.named_modules()
        if name
        and not any(module.children())
        and (
            isinstance(module, nn.Dropout)
            or not type(module).__module__.startswith(("pykeen.", "kge_kernels."))
        )
    }


def check_layers(theirs: nn.Module, ours: nn.Module) -> None:
    given, made = _torch_layers(theirs), _torch_layers(ours)
    for name in sorted(given | made):
        if repr(given.get(name)) != repr(made.get(name)):
            raise CannotConvert(f"interaction.{name} is {given.get(name)}, where ours is {made.get(name)}")
        kind = nn.Dropout if isinstance(made[name], nn.Dropout) else type(made[name])
        check_unchanged(f"interaction.{name}", given[name], kind)


def _copy_state(
    model: Any, representations: dict[str, Any], more: dict[str, Any], ours: models.Model
) -> None:
    tables = {name: representation._embeddings for name, representation in representations.items()}
    source = nn.ModuleDict({"interaction": model.interaction, **tables})
    weight = tables["entity_embeddings"].weight
    ours.to(weight.device, weight.dtype)
    state = source.state_dict(keep_vars=True) | more
    try:
        ours.load_state_dict(state)
    except RuntimeError as error:
        raise CannotConvert(f"its parameters differ from ours: {error}") from None
    for name, parameter in ours.named_parameters():
        parameter.requires_grad_(state[name].requires_grad)
    ours.train(model.training)
    for name, layer in _torch_layers(model.interaction).items():
        ours.interaction.get_submodule(name).train(layer.training)


def _check_rotations(relations: torch.Tensor) -> None:
    pairs = relations.detach().to(COMPUTE_DTYPES[relations.dtype]).unflatten(1, (-1, 2))
    error = float((pairs.norm(dim=2) - 1).abs().max())
    # A float64 model has usually been cast from float32, and keeps that rounding.
    if not error <= 4 * max(torch.finfo(relations.dtype).eps, torch.finfo(torch.float32).eps):
        raise CannotConvert(
            f"its relations are not rotations, as a modulus is {error:.2g} away from 1; "
            "PyKEEN's post_parameter_update() normalises them"
        )
