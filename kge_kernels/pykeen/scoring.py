"""``ERModel``'s four scoring methods on our kernels. Each is PyKEEN's own wherever they might differ."""

import itertools
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from pykeen.models import ERModel, InductiveNodePieceGNN
from torch import Tensor

from ..nn import Interaction, Rows
from ..ops.library import why_unsupported
from ..plans import planned
from ..query.broadcast import Batch, Shape
from .fallbacks import attempt, note
from .formulas import on_real_rows, size_term, view_of
from .inspection import EQUIVALENTS, CannotConvert, check_known_model, check_no_global_hooks
from .lookups import Lookup, look_up

_THEIRS = {name: vars(ERModel)[name] for name in ("score_hrt", "score_h", "score_r", "score_t")}
#: With 16 bits PyKEEN rounds every step, and its scores tie where ours would not.
_DTYPES = (torch.float32, torch.float64)


class Scorer:
    """A model as it is right now. Raises ``CannotConvert`` if the kernels cannot score it."""

    def __init__(self, model: Any, mode: Any = None) -> None:
        check_known_model(model)
        check_no_global_hooks()
        self.model, self.mode = model, mode
        self.entities = list(model._get_entity_representations_from_inductive_mode(mode=mode))
        self.relations = list(model.relation_representations)
        if not self.entities:
            raise CannotConvert("it has no entity representation")
        self.num_entities = model._get_entity_len(mode=mode)
        self.interaction, self.size_term = view_of(model), size_term(model.interaction)
        self._check_representations()
        formats = {(p.dtype, p.device) for p in model.parameters()}
        if len(formats) != 1:
            raise CannotConvert(f"its parameters need one dtype and device, got {sorted(map(str, formats))}")
        ((self.dtype, self.device),) = formats
        if reason := why_unsupported(self.device):
            raise CannotConvert(reason)
        if self.dtype not in _DTYPES:
            raise CannotConvert(f"its parameters are {self.dtype}; call model.float()")

    def _check_representations(self) -> None:
        interaction = self.interaction
        sizes = dict(interaction.fixed_sizes)
        for kind, given, shapes in (
            ("entity", self.entities, interaction.entity_shape),
            ("relation", self.relations, interaction.relation_shape),
        ):
            if len(given) != len(shapes):
                raise CannotConvert(f"it has {len(given)} {kind} representations, not {len(shapes)}")
            for i, (representation, letters) in enumerate(zip(given, shapes, strict=True)):
                shape = representation.shape
                if len(shape) != len(letters) or any(
                    [sizes.setdefault(c, size) != size for c, size in zip(letters, shape, strict=True)]
                ):
                    raise CannotConvert(f"{kind} representation {i} has shape {shape}, not {letters!r}")
                if representation.max_id != given[0].max_id:
                    raise CannotConvert(f"its {kind} representations differ in max_id")

    def look_up(
        self, h: Tensor | None, r: Tensor | None, t: Tensor | None, parts: list[int] | None = None
    ) -> list[list[Lookup]]:
        if isinstance(self.model, InductiveNodePieceGNN):
            note("the work of its GNN", "no kernel has its layers")
            sides = zip((self.entities, self.relations, self.entities), (h, r, t), strict=True)
            outputs: Any = self.model._get_representations(h, r, t, mode=self.mode)
            return [[Lookup(each[0], ids, x, None)] for (each, ids), x in zip(sides, outputs, strict=True)]
        interaction = self.interaction
        heads = [self.entities[i] for i in interaction.head_indices]
        tails = [self.entities[i] for i in interaction.tail_indices]
        return look_up([(heads, h), (self.relations, r), (tails, t)], parts)

    def look_up_all(self) -> list[list[Lookup]]:
        """All rows of the entities, and of the relations."""
        if isinstance(self.model, InductiveNodePieceGNN):
            return self.look_up(None, None, None)[:2]
        return look_up([(self.entities, None), (self.relations, None)])

    def interaction_for(self, sides: Sequence[Sequence[Lookup]]) -> Interaction:
        """Raises unless the kernels take what the called representations returned."""
        dtypes = [self.dtype]
        if torch.is_autocast_enabled(self.device.type):
            dtypes.append(torch.get_autocast_dtype(self.device.type))
        lookups, interaction = list(itertools.chain(*sides)), self.interaction
        is_complex = interaction.is_complex and any([x.is_complex for x in lookups])
        for x in lookups:
            if x.is_complex != is_complex or not x.fits(dtypes):
                raise CannotConvert(
                    f"the rows of its {type(x.representation).__name__} do not have "
                    "the dtype and shape that its interaction takes"
                )
        return interaction if is_complex == interaction.is_complex else on_real_rows(self.model, interaction)

    def scores(self, sides: list[list[Lookup]], shapes: Sequence[Shape]) -> Tensor:
        """The scores of heads, relations and tails that are laid out in these batch shapes."""
        with attempt("scoring"):
            interaction = self.interaction_for(sides)
            scores = _planned_scores(interaction, sides, shapes)
            return scores + self.size_term * scores.shape[-1] if self.size_term else scores
        h, r, t = [_tensors(side, shape) for side, shape in zip(sides, shapes, strict=True)]
        return self.model.interaction(h=h, r=r, t=t)

    def triple_scores(self, hrt: Tensor, parts: list[int] | None = None) -> Tensor:
        sides = self.look_up(hrt[:, 0], hrt[:, 1], hrt[:, 2], parts)
        return self.scores(sides, [(len(hrt),)] * 3).unsqueeze(-1)

    def look_up_pairs(
        self, column: int, pairs: Tensor, candidates: Tensor | None
    ) -> tuple[list[list[Lookup]], list[Shape]]:
        """The sides and shapes that score ``candidates`` in this column of triples. None stands for all."""
        ids: list[Tensor | None] = [pairs[:, :1], pairs[:, 1:2]]
        shapes: list[Shape] = [(len(pairs), 1)] * 2
        ids.insert(column, candidates)
        if candidates is not None:
            shapes.insert(column, (1, len(candidates)) if candidates.ndim == 1 else tuple(candidates.shape))
        else:
            given = self.relations if column == 1 else self.entities
            shapes.insert(column, (1, given[0].max_id if given else self.model.num_relations))
        return self.look_up(ids[0], ids[1], ids[2]), shapes


def _planned_scores(interaction: Interaction, sides: list[list[Lookup]], shapes: Sequence[Shape]) -> Tensor:
    """A plan takes each tensor once, so that heads and tails of one table make one gradient."""
    places: dict[Tensor | None, int] = {}

    def place(rows: Rows) -> tuple[int, int]:
        return places.setdefault(rows.table, len(places)), places.setdefault(rows.ids, len(places))

    layout = tuple([tuple([place(lookup.rows()) for lookup in side]) for side in sides])
    # Nor may two of them share memory, as the columns of a batch do.
    tensors = [x if x is None or x.is_floating_point() else x.clone() for x in places]
    return planned(_scores, interaction, layout, tuple(shapes), *tensors)


def _scores(interaction: Interaction, layout: Any, shapes: Sequence[Shape], *tensors: Any) -> Tensor:
    h, r, t = [
        [Batch(Rows(tensors[table], tensors[ids]), shape) for table, ids in side]
        for side, shape in zip(layout, shapes, strict=True)
    ]
    return interaction.broadcast_scores(h, r, t).contiguous()


def _tensors(side: Sequence[Lookup], shape: Shape) -> Any:
    """A side as PyKEEN's interactions take it, where shared candidates get a leading dimension."""
    tensors = [
        x.tensor().unsqueeze(0) if x.ids is None or x.ids.ndim < len(shape) else x.tensor() for x in side
    ]
    return tensors[0] if len(tensors) == 1 else tensors


def scorer_of(model: Any, mode: Any = None, job: str = "scoring") -> Scorer | None:
    if torch.compiler.is_compiling():
        note(job, "torch.compile is tracing it; run the model uncompiled")
        return None
    with attempt(job):
        return Scorer(model, mode)
    return None


def _are_ids(ids: Any, ndims: tuple[int, ...]) -> bool:
    return isinstance(ids, Tensor) and ids.ndim in ndims and ids.numel() > 0


def score_hrt(self: Any, hrt_batch: Tensor, *, mode: Any = None) -> Tensor:
    scorer = scorer_of(self, mode) if _are_ids(hrt_batch, (2,)) else None
    if scorer is None:
        return _THEIRS["score_hrt"](self, hrt_batch, mode=mode)
    return scorer.triple_scores(hrt_batch)


def _score_pairs(model: Any, column: int, pairs: Tensor, slice_size: Any, mode: Any, ids: Any) -> Tensor:
    count = model.num_relations if column == 1 else model.num_entities
    usual = _are_ids(pairs, (2,)) and pairs.shape[1] >= 2 and (ids is None or _are_ids(ids, (1, 2)))
    # PyKEEN comes back here with each slice, which is also how its regularisers must see them.
    sliced = slice_size and slice_size < count
    scorer = scorer_of(model, mode) if usual and not sliced else None
    if scorer is None:
        candidates = {("heads", "relations", "tails")[column]: ids}
        return _THEIRS[f"score_{'hrt'[column]}"](model, pairs, slice_size=slice_size, mode=mode, **candidates)
    sides, shapes = scorer.look_up_pairs(column, pairs, ids)
    scores = scorer.scores(sides, shapes)
    return scores if sides[column] else scores.repeat(1, shapes[column][-1])


def score_h(
    self: Any, rt_batch: Tensor, *, slice_size: int | None = None, mode: Any = None, heads: Any = None
) -> Tensor:
    return _score_pairs(self, 0, rt_batch, slice_size, mode, heads)


def score_r(
    self: Any, ht_batch: Tensor, *, slice_size: int | None = None, mode: Any = None, relations: Any = None
) -> Tensor:
    return _score_pairs(self, 1, ht_batch, slice_size, mode, relations)


def score_t(
    self: Any, hr_batch: Tensor, *, slice_size: int | None = None, mode: Any = None, tails: Any = None
) -> Tensor:
    return _score_pairs(self, 2, hr_batch, slice_size, mode, tails)


def current_method(model: Any, method: Any) -> Any:
    """The model's scoring method for one of PyKEEN's that was taken from it before the patch."""
    name = getattr(method, "__name__", "")
    if name in _THEIRS and method == MethodType(_THEIRS[name], model):
        now = getattr(model, name)
        return now if now == MethodType(METHODS[name], model) else method
    return method


METHODS: dict[str, Any] = {method.__name__: method for method in (score_hrt, score_h, score_r, score_t)}
EQUIVALENTS.update(METHODS.values())
