"""Our interaction as a view of one of PyKEEN's: the same weights, layers and settings, quirks included."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from pykeen.nn import modules, sim
from pykeen.utils import einsum, estimate_cost_of_sequence
from torch import Tensor, nn

from .. import nn as ours
from ..definitions import internals
from ..definitions.forms import check_norm
from ..nn import Interaction, Query, Rows
from ..nn.image_shape import ConvEShapeInformation
from ..nn.quate import is_multiplication_table
from ..nn.wrapper import ScoreWrapper
from ..ops.tracing import is_readable
from ..query.broadcast import Batch, Shape
from ..query.layers import is_dynamic
from .arguments import norm_order, similarity_arguments
from .fallbacks import note
from .inspection import CannotConvert, check_unchanged, checked
from .layers import check_foldable

#: Each of PyKEEN's interactions has one of ours with its name.
_DROP_INS: dict[Any, Any] = {
    getattr(modules, name): getattr(ours, name)
    for name in ours.__all__
    if name.endswith("Interaction") and name not in ("Interaction", "NormBasedInteraction")
}
_MODULE_KEYS = set(vars(nn.Module()))
_WRAPPERS = (
    modules.ClampedInteraction,
    modules.DirectionAverageInteraction,
    modules.MonotonicAffineTransformationInteraction,
)


class _RotatEOfTails(ours.RotatEInteraction):
    """``-norm(h - conj(r) t)``, which equals ``h r - t`` only on the unit circle, and not in gradient."""

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h, r.conjugate(), form="scaled_complex_distance")

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t.complex_multiply(r.conjugate()), form="complex_distance")

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return self.query(True, t, r).paired(h)


_OF_HEADS, _OF_TAILS = ours.RotatEInteraction(), _RotatEOfTails()


class _RotatEByShape(ours.RotatEInteraction):
    """PyKEEN's RotatE rotates whichever side costs less: against all entities, that is the known one."""

    def head_query(self, r: Rows, t: Rows) -> Query:
        return _OF_TAILS.head_query(r, t)

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        first, second = [estimate_cost_of_sequence(r[0].shape, side[0].shape) for side in (h, t)]
        return (_OF_HEADS if first < second else _OF_TAILS).broadcast_scores(h, r, t)


class _TuckER(ours.TuckERInteraction):
    def _times_matrices(self, x: Rows, r: Batch, shape: Shape) -> Any:
        if not is_dynamic(self.relation_dropout):
            return super()._times_matrices(x, r, shape)
        note("TuckER's products with its core", "their dropout must draw the same masks; set dropout_1=0")
        # A mask follows the order in memory, which this product decides.
        matrices = einsum("ijk,...j->...ik", self.core_tensor, r.rows.gather().view(*r.shape, -1))
        product = einsum("...ik,...i->...k", self.relation_dropout(matrices), x.gather().view(*shape, -1))
        return Rows(product.reshape(x.size, -1))


_DROP_INS[modules.TuckERInteraction] = _TuckER
_ROTATE, _SIMPLE, _DISTMULT = _RotatEByShape(), ours.SimplEInteraction(), ours.DistMultInteraction()


def view_of(model: Any) -> Interaction:
    """What a model's interaction computes right now. It is chosen for each call, and so is never stale."""
    return _view(model, model.interaction)


def on_real_rows(model: Any, view: Interaction) -> Interaction:
    """What a complex interaction of PyKEEN's makes of real vectors: ComplEx takes them as they are."""
    if isinstance(model.interaction, modules.ComplExInteraction):
        return _DISTMULT
    # RotatE pairs neighbours, as our rows do. It would take the one pair of a vector for a scalar.
    width = model.entity_representations[0].shape[-1]
    if view is _ROTATE and width > 2 and width % 2 == 0:
        return view
    raise CannotConvert("its representations are real and its interaction complex; set dtype=torch.cfloat")


def size_term(theirs: nn.Module) -> float:
    """What each position of a batch's last dimension adds to every score."""
    if not isinstance(theirs, modules.KG2EInteraction):
        return 0.0
    likelihood = isinstance(theirs.similarity, sim.ExpectedLikelihood)
    return math.log(2 * math.pi) if likelihood and theirs.similarity.exact else 0.0


def _view(model: Any, theirs: Any) -> Interaction:
    if isinstance(theirs, Interaction):
        check_unchanged("the interaction", theirs, Interaction)
        return theirs
    known: Any = next((cls for cls in type(theirs).__mro__ if cls in _DROP_INS), None)
    if known is None:
        raise CannotConvert(
            f"its interaction, {type(theirs).__name__}, is neither PyKEEN's own nor a kk.nn.Interaction"
        )
    check_unchanged("the interaction", theirs, known)
    if known is modules.SimplEInteraction:
        check_unchanged("SimplE's base", theirs.base, modules.DistMultInteraction)
        view: Interaction = _SIMPLE
    elif known in _WRAPPERS:
        view = _wrapper_view(model, theirs, known)
    elif theirs is model.interaction:
        view = _plain_view(model, known)
    else:
        sides = {
            name: getattr(model, name) for name in ("entity_representations", "relation_representations")
        }
        view = _plain_view(SimpleNamespace(interaction=theirs, **sides), known)
    # Inside a wrapper, nothing reads them.
    for name in ("head_indices", "tail_indices") if theirs is model.interaction else ():
        if list(getattr(theirs, name)) != list(getattr(view, name)):
            raise CannotConvert(f"the interaction has other {name} than its formula takes")
    return view


def _wrapper_view(model: Any, theirs: Any, known: type) -> Interaction:
    base = _view(model, theirs.base)
    if size_term(theirs.base):
        raise CannotConvert("the wrapped scores have a term in the batch size")
    if known is modules.DirectionAverageInteraction:
        return checked(ours.DirectionAverageInteraction, base)
    if known is modules.ClampedInteraction:
        bounds = theirs.clamp_score
        if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise CannotConvert(f"clamp_score is {bounds}, not a pair")
        return checked(ours.ClampedInteraction, base, None, bounds)
    view = object.__new__(ours.MonotonicAffineTransformationInteraction)
    ScoreWrapper.__init__(view, base)
    vars(view).update(bias=theirs.bias, log_scale=theirs.log_scale)
    return view


#: For each QuatE on a GPU: the table that was found right, with its address and version at the time.
_RIGHT_TABLES: WeakKeyDictionary[nn.Module, tuple[Tensor, int, int]] = WeakKeyDictionary()


def _has_quaternion_table(interaction: Any) -> bool:
    """Reading it waits for a GPU, so there it is read again only after a change."""
    table = interaction.table
    if is_readable(table) or table.is_inference():
        return is_multiplication_table(table)
    known, now = _RIGHT_TABLES.get(interaction), (table, table.data_ptr(), internals.version(table))
    if known is None or known[0] is not table or known[1:] != now[1:]:
        if not is_multiplication_table(table):
            return False
        _RIGHT_TABLES[interaction] = now
    return True


def _plain_view(model: Any, known: type) -> Interaction:
    theirs = model.interaction
    if known is modules.RotatEInteraction:
        return _ROTATE
    if known is modules.KG2EInteraction:
        return ours.KG2EInteraction(*similarity_arguments(theirs.similarity))
    check_foldable(model, known)
    view = object.__new__(_DROP_INS[known])
    state = vars(view)
    state.update(vars(theirs))
    if isinstance(theirs, modules.NormBasedInteraction):
        state["p"] = norm_order(model)
        checked(check_norm, state["p"], theirs.power_norm)
    if known is modules.AutoSFInteraction:
        checked(view.check_coefficients)
    if known is modules.ConvEInteraction:
        state["shape_info"] = ConvEShapeInformation(**vars(theirs.shape_info))
    if known is modules.QuatEInteraction and not _has_quaternion_table(theirs):
        raise CannotConvert("its table is not the quaternions' multiplication table")
    if known is modules.TransRInteraction and not 0 < theirs.max_projection_norm < math.inf:
        raise CannotConvert(f"max_projection_norm is {theirs.max_projection_norm}")
    if known is modules.TripleREInteraction and not isinstance(theirs.u, int | float | None):
        raise CannotConvert(f"u is a {type(theirs.u).__name__}, not a number")
    if known is modules.TuckERInteraction:
        state["relation_shape"] = ("e",)
    has_weights = theirs._modules or theirs._parameters or theirs._buffers
    if has_weights or state.keys() - _MODULE_KEYS - {"p", "power_norm"}:
        return view
    return _lasting(_DROP_INS[known], **{key: state[key] for key in ("p", "power_norm") if key in state})


@functools.lru_cache(maxsize=64)
def _lasting(cls: Any, **norm: Any) -> Interaction:
    """One view for all interactions that are just a formula and a norm, so that it keeps its plans."""
    view = object.__new__(cls)
    nn.Module.__init__(view)
    vars(view).update(norm)
    return view
