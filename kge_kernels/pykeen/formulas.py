"""Our interaction as a view of one of PyKEEN's: the same weights, layers and settings, quirks included."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pykeen.nn import modules, sim
from pykeen.utils import estimate_cost_of_sequence
from torch import Tensor, nn

from .. import nn as ours
from ..nn import Interaction, Query, Rows
from ..nn.broadcast import Shape
from ..nn.image_shape import ConvEShapeInformation
from ..nn.layers import is_dynamic
from ..ops.forms import check_norm
from .arguments import COUNTERPARTS, known_interaction, norm_order, similarity_arguments
from .conversion import check_layers
from .inspection import CannotConvert, check_unchanged

#: Ours read the weights of these interactions' layers, and do not always call them.
_LAYERED = (
    modules.ConvEInteraction,
    modules.ConvKBInteraction,
    modules.ERMLPEInteraction,
    modules.ERMLPInteraction,
    modules.TuckERInteraction,
)
_checked_layers: set[tuple[Any, ...]] = set()


class _RotatEOfTails(ours.RotatEInteraction):
    """``-norm(h - conj(r) t)``, which equals ``h r - t`` only on the unit circle, and not in gradient."""

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h, r.conjugate(), form="scaled_complex_distance")

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t.complex_multiply(r.conjugate()), form="complex_distance")

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return self.query(True, t, r).paired(h)


_ROTATE_HEADS, _ROTATE_TAILS, _SIMPLE = ours.RotatEInteraction(), _RotatEOfTails(), ours.SimplEInteraction()


class Formula:
    """What a model's interaction computes right now. It is made for each call, and so is never stale."""

    def __init__(self, model: Any) -> None:
        theirs = model.interaction
        #: What each position of a batch's last dimension adds to every score.
        self.size_term = 0.0
        if isinstance(theirs, Interaction):
            check_unchanged("the interaction", theirs, Interaction)
            self.interaction = theirs
            return
        self.interaction = _view(model, known_interaction(theirs))
        for name in ("head_indices", "tail_indices"):
            if list(getattr(theirs, name)) != list(getattr(self.interaction, name)):
                raise CannotConvert(f"the interaction has other {name} than its class")
        if isinstance(theirs, modules.KG2EInteraction):
            likelihood = isinstance(theirs.similarity, sim.ExpectedLikelihood)
            self.size_term = math.log(2 * math.pi) if likelihood and theirs.similarity.exact else 0.0

    def for_shapes(self, h: Shape, r: Shape, t: Shape) -> Interaction:
        """PyKEEN's RotatE rotates whichever side costs less for these batch shapes."""
        if self.interaction is not _ROTATE_HEADS:
            return self.interaction
        cheaper = estimate_cost_of_sequence(h, r) < estimate_cost_of_sequence(r, t)
        return _ROTATE_HEADS if cheaper else _ROTATE_TAILS

    def for_sweep(self, heads: bool, entities: int) -> Interaction:
        h, t = (entities, 1) if heads else (1, entities)
        return self.for_shapes((h,), (1,), (t,))


def reordered_dropout(interaction: nn.Module) -> nn.Dropout | None:
    """The dropout whose mask we would draw in another order than PyKEEN, and so change a seeded run."""
    if isinstance(interaction, modules.TuckERInteraction):
        return interaction.relation_dropout
    return interaction.hidden_dropout if isinstance(interaction, modules.ConvKBInteraction) else None


def _view(model: Any, known: type) -> Interaction:
    theirs = model.interaction
    if known is modules.RotatEInteraction:
        return _ROTATE_HEADS
    if known is modules.KG2EInteraction:
        return ours.KG2EInteraction(*similarity_arguments(theirs.similarity))
    if known in (modules.SimplEInteraction, modules.ClampedInteraction):
        bounds = COUNTERPARTS[known][1](model)["clamp_score"]
        if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise CannotConvert(f"clamp_score is {bounds}, not a pair")
        return _SIMPLE if bounds is None else _checked(ours.ClampedInteraction, _SIMPLE, None, bounds)
    _check_layers(model, known)
    view = object.__new__(getattr(ours, known.__name__))
    state = vars(view)
    state.update(vars(theirs))
    if isinstance(theirs, modules.NormBasedInteraction):
        state["p"] = norm_order(model)
        _checked(check_norm, state["p"], theirs.power_norm)
    if known is modules.TransRInteraction and not theirs.max_projection_norm > 0:
        raise CannotConvert(f"max_projection_norm is {theirs.max_projection_norm}")
    if known is modules.ConvEInteraction:
        state["shape_info"] = ConvEShapeInformation(**vars(theirs.shape_info))
    if known is modules.TuckERInteraction:
        state["relation_shape"] = ("e",)
    return view


def _checked(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise CannotConvert(f"the kernels do not take the interaction's settings: {error}") from None


def _check_layers(model: Any, known: type) -> None:
    theirs = model.interaction
    if not theirs._modules:
        return
    layers = list(theirs.named_modules(prefix="interaction"))[1:]
    for name, layer in layers:
        check_unchanged(name, layer, type(layer))
        # Ours apply an activation to other shapes, and to a candidate once for many queries.
        if "activation" in name and not _is_elementwise(layer):
            raise CannotConvert(f"{name} ({layer}) is not known to be a fixed, elementwise function")
    if is_dynamic(reordered_dropout(theirs)):
        raise CannotConvert("its dropout is training")
    if known not in _LAYERED:
        return
    dim = model.entity_representations[0].shape[-1]
    key = (known, dim, repr(theirs), *[type(layer) for _, layer in layers])
    if key not in _checked_layers:
        cls, read_arguments = COUNTERPARTS[known]
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            outline = _checked(lambda: cls(1, 1, embedding_dim=dim, **read_arguments(model)))
        check_layers(theirs, outline.interaction)
        _checked_layers.add(key)


def _is_elementwise(layer: nn.Module) -> bool:
    if type(layer) is nn.PReLU:
        return layer.num_parameters == 1
    mixing = (nn.RReLU, nn.GLU, nn.Softmax, nn.Softmax2d, nn.Softmin, nn.LogSoftmax, nn.MultiheadAttention)
    from_torch = type(layer) is nn.Identity or type(layer).__module__ == nn.ReLU.__module__
    return from_torch and not isinstance(layer, mixing)
