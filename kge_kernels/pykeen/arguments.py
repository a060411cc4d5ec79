"""For each of PyKEEN's interactions, our model and the arguments that give it the same formula."""

import copy
from collections.abc import Callable
from typing import Any

from pykeen.nn import modules, sim
from torch import nn

from .. import models
from .inspection import CannotConvert, check_unchanged

Arguments = dict[str, Any]


def _nothing(model: Any) -> Arguments:
    return {}


def _norm(model: Any) -> Arguments:
    return {"scoring_fct_norm": norm_order(model), "power_norm": model.interaction.power_norm}


def norm_order(model: Any) -> float:
    p = model.interaction.p
    return 2 if p == "fro" else float(p) if isinstance(p, str) else p


def _relation_dim(model: Any) -> Arguments:
    return {"relation_dim": model.relation_representations[0].shape[-1]}


def _transr(model: Any) -> Arguments:
    limit = model.interaction.max_projection_norm
    return {**_norm(model), **_relation_dim(model), "max_projection_norm": limit}


def _transd(model: Any) -> Arguments:
    norm = {"p": norm_order(model), "power_norm": model.interaction.power_norm}
    return {**_relation_dim(model), "interaction_kwargs": norm}


def _pairre(model: Any) -> Arguments:
    return {"p": norm_order(model), "power_norm": model.interaction.power_norm}


def similarity_arguments(similarity: Any) -> tuple[str, Arguments]:
    likelihood = isinstance(similarity, sim.ExpectedLikelihood)
    known = sim.ExpectedLikelihood if likelihood else sim.NegativeKullbackLeiblerDivergence
    check_unchanged("the similarity", similarity, known)
    if likelihood:
        return "el", {"exact": similarity.exact, "reverse": True}
    return "kl", {"exact": similarity.exact}


def _kg2e(model: Any) -> Arguments:
    name, kwargs = similarity_arguments(model.interaction.similarity)
    bounds = getattr(model.entity_representations[-1].constrainer, "keywords", {})
    return {
        "dist_similarity": name,
        "dist_similarity_kwargs": kwargs,
        **{f"c_{end}": bounds[end] for end in ("min", "max") if bounds.get(end)},
    }


def _simple(model: Any) -> Arguments:
    interaction, clamp_score = model.interaction, None
    if isinstance(interaction, modules.ClampedInteraction):
        interaction, clamp_score = interaction.base, interaction.clamp_score
        check_unchanged("the clamped interaction", interaction, modules.SimplEInteraction)
    check_unchanged("SimplE's base", interaction.base, modules.DistMultInteraction)
    return {"clamp_score": clamp_score, "symmetric": True}


def _ntn(model: Any) -> Arguments:
    slices = model.relation_representations[0].shape[0]
    return {"num_slices": slices, "non_linearity": copy.deepcopy(model.interaction.activation)}


def _proje(model: Any) -> Arguments:
    return {
        "inner_non_linearity": copy.deepcopy(model.interaction.inner_activation),
        "outer_non_linearity": copy.deepcopy(model.interaction.outer_activation),
    }


def _ermlp(model: Any) -> Arguments:
    interaction = model.interaction
    return {
        "hidden_dim": interaction.hidden.out_features,
        "activation": copy.deepcopy(interaction.activation),
    }


def _layers(module: nn.Module, kind: type | tuple[type, ...], count: int) -> list[Any]:
    layers = [layer for layer in module.modules() if isinstance(layer, kind)]
    if len(layers) != count:
        raise CannotConvert(f"the layers of {type(module).__name__} were changed: {module}")
    return layers


def _ermlpe(model: Any) -> Arguments:
    first, second, _ = _layers(model.interaction, nn.Dropout, 3)
    hidden, _ = _layers(model.interaction, nn.Linear, 2)
    return {"hidden_dim": hidden.out_features, "input_dropout": first.p, "hidden_dropout": second.p}


def _convkb(model: Any) -> Arguments:
    interaction = model.interaction
    return {"num_filters": interaction.num_filters, "hidden_dropout_rate": interaction.hidden_dropout.p}


def _conve(model: Any) -> Arguments:
    interaction, shape = model.interaction, model.interaction.shape_info
    dropouts = _layers(interaction, (nn.Dropout, nn.Dropout2d), 3)
    names = ("input_dropout", "feature_map_dropout", "output_dropout")
    return {
        **{name: layer.p for name, layer in zip(names, dropouts, strict=True)},
        "input_channels": shape.input_channels,
        "output_channels": shape.output_channels,
        "embedding_height": shape.image_height,
        "embedding_width": shape.image_width,
        "kernel_height": shape.kernel_height,
        "kernel_width": shape.kernel_width,
        "apply_batch_normalization": isinstance(interaction.hr2d[0], nn.BatchNorm2d),
    }


def _tucker(model: Any) -> Arguments:
    dropouts = _layers(model.interaction, nn.Dropout, 3)
    return {
        **_relation_dim(model),
        **{f"dropout_{i}": layer.p for i, layer in enumerate(dropouts)},
        "apply_batch_normalization": model.interaction.head_batch_norm is not None,
    }


COUNTERPARTS: dict[type, tuple[Any, Callable[[Any], Arguments]]] = {
    modules.ClampedInteraction: (models.SimplE, _simple),
    modules.ComplExInteraction: (models.ComplEx, _nothing),
    modules.ConvEInteraction: (models.ConvE, _conve),
    modules.ConvKBInteraction: (models.ConvKB, _convkb),
    modules.DistMultInteraction: (models.DistMult, _nothing),
    modules.ERMLPEInteraction: (models.ERMLPE, _ermlpe),
    modules.ERMLPInteraction: (models.ERMLP, _ermlp),
    modules.HolEInteraction: (models.HolE, _nothing),
    modules.KG2EInteraction: (models.KG2E, _kg2e),
    modules.NTNInteraction: (models.NTN, _ntn),
    modules.PairREInteraction: (models.PairRE, _pairre),
    modules.ProjEInteraction: (models.ProjE, _proje),
    modules.RESCALInteraction: (models.RESCAL, _nothing),
    # PyKEEN's RotatE takes the L2 norm whatever its p and power_norm say.
    modules.RotatEInteraction: (models.RotatE, _nothing),
    modules.SEInteraction: (models.SE, _norm),
    modules.SimplEInteraction: (models.SimplE, _simple),
    modules.TransDInteraction: (models.TransD, _transd),
    modules.TransEInteraction: (models.TransE, _norm),
    modules.TransHInteraction: (models.TransH, _norm),
    modules.TransRInteraction: (models.TransR, _transr),
    modules.TuckERInteraction: (models.TuckER, _tucker),
    modules.UMInteraction: (models.UM, _norm),
}


def known_interaction(interaction: Any) -> type:
    """The class in ``COUNTERPARTS`` whose formula this interaction computes."""
    known = next((cls for cls in type(interaction).__mro__ if cls in COUNTERPARTS), None)
    if known is None:
        raise CannotConvert(f"no model has the interaction {type(interaction).__name__}")
    check_unchanged("the interaction", interaction, known)
    return known
