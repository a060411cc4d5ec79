"""The base class of interactions: PyKEEN's interface outside, queries inside."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..definitions.forms import check_norm
from ..definitions.internals import AnyBatchNorm, Module, is_hooked
from ..ops import Form
from ..plans import Watched, planned
from ..query.broadcast import Batch, score_broadcast
from ..query.distinct import distinct
from ..query.query import Fused, Query
from ..query.rows import Expression, Rows, concat, zeros

Representation = Tensor | Sequence[Tensor]
_CALLS = ("forward", "score", "score_hrt", "score_h", "score_r", "score_t")


class Interaction(nn.Module, ABC, metaclass=Watched):
    """A score function of head, relation and tail representations.

    A subclass names its shapes and writes ``tail_query`` and ``head_query``. These get ``Rows`` where
    ``forward`` gets a tensor, and a tuple of ``Rows`` where it gets a tuple.
    """

    #: One string for each tensor of a representation, with one letter for each of its dimensions.
    entity_shape: Sequence[str] = ("d",)
    relation_shape: Sequence[str] = ("d",)
    #: The letters that stand for one size only, each with its size.
    fixed_sizes: Sequence[tuple[str, int]] = ()
    is_complex: bool = False
    #: Whether the queries need a relation's tensors to have equal ids, even where only some broadcast.
    joins_relation = False
    #: Whether ``h`` and ``r`` may swap places, so that relations are scored as heads are. Not inherited.
    commutes = False
    #: Which of an entity's tensors a head or a tail uses; None for all.
    _head_indices: Sequence[int] | None = None
    _tail_indices: Sequence[int] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.commutes = vars(cls).get("commutes", False)
        # A parent's faster way for triples would keep the parent's formula.
        if "tail_query" in vars(cls) and "triple_scores" not in vars(cls):
            cls.triple_scores = Interaction.triple_scores  # type: ignore[method-assign]

    @abstractmethod
    def tail_query(self, h: Any, r: Any) -> Query:
        """Turn heads and relations into the queries that score tails."""

    @abstractmethod
    def head_query(self, r: Any, t: Any) -> Query:
        """Turn relations and tails into the queries that score heads."""

    #: Whether the queries meet ``transform_candidates`` of the entities, not the entities as they are.
    transforms_heads: bool = False
    transforms_tails: bool = False

    def transform_candidates(self, heads: bool, entities: Any) -> Sequence[Tensor]:
        """Make the one or two tables that queries meet from entity rows, the same way for every query."""
        raise NotImplementedError

    @property
    def mixes_batch(self) -> bool:
        """Whether a score now depends on the rest of its batch, which then must not be cut into chunks."""
        return any([m.training and isinstance(m, AnyBatchNorm) for m in self.modules()])

    def query(self, heads: bool, entity: Sequence[Rows], relation: Sequence[Rows]) -> Query:
        if heads:
            return self.head_query(unpack(relation), unpack(entity))
        return self.tail_query(unpack(entity), unpack(relation))

    def shared_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Tensor]:
        """The tables for ``Query.sweep`` and ``Query.reduce``."""
        if self.transforms_heads if heads else self.transforms_tails:
            return self.transform_candidates(heads, unpack([rows.flat() for rows in entities]))
        return [rows.gather() for rows in entities]

    def own_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Rows]:
        """The rows for ``Query.paired``. A transform runs once for an entity that comes up often."""
        if not (self.transforms_heads if heads else self.transforms_tails):
            return entities
        used, ids = distinct(entities[0])
        tables = self.shared_candidates(heads, [Rows(rows.table, used.ids) for rows in entities])
        return [Rows(table, ids) for table in tables]

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        """``(B, 1)`` scores. Override it where whole triples have a faster way than the tail query."""
        return self.query(False, h, r).paired(self.own_candidates(False, t))

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        """Scores of rows whose batch shapes broadcast, in the dtype that kernels compute in."""
        return score_broadcast(self, h, r, t)

    def forward(self, h: Representation, r: Representation, t: Representation) -> Tensor:
        """Score representations of any batch shapes that broadcast; the result has their dtype."""
        heads, relations, tails = _tensors("h", h), _tensors("r", r), _tensors("t", t)
        return planned(Interaction._scores, self, len(heads), len(relations), *heads, *relations, *tails)

    def _scores(self, h: int, r: int, *tensors: Tensor) -> Tensor:
        """The first ``h`` tensors are the head's, and the next ``r`` the relation's."""
        sizes = dict(self.fixed_sizes)
        heads = self._batches("h", tensors[:h], self.head_shape, sizes)
        relations = self._batches("r", tensors[h : h + r], self.relation_shape, sizes)
        tails = self._batches("t", tensors[h + r :], self.tail_shape, sizes)
        scores = self.broadcast_scores(heads, relations, tails)
        dtype = heads[0].rows.table.dtype
        if scores.dtype == dtype or any([b.rows.table.dtype != dtype for b in relations + tails]):
            return scores
        return scores.to(dtype)

    def _batches(
        self, name: str, tensors: Sequence[Tensor], shapes: Sequence[str], sizes: dict[str, int]
    ) -> list[Batch]:
        if len(tensors) != len(shapes):
            raise ValueError(f"{name} must be {len(shapes)} tensors of shapes {shapes}, got {len(tensors)}")
        batches = []
        for tensor, letters in zip(tensors, shapes, strict=True):
            if not (tensor.is_complex() if self.is_complex else tensor.is_floating_point()):
                kind = "complex" if self.is_complex else "real floats"
                raise TypeError(f"{name} must be {kind} for {type(self).__name__}, got {tensor.dtype}")
            shape, split = tuple(tensor.shape), tensor.ndim - len(letters)
            if split < 0 or any(
                [sizes.setdefault(c, shape[split + i]) != shape[split + i] for i, c in enumerate(letters)]
            ):
                raise ValueError(
                    f"{name} must have shape (..., {', '.join(letters)}) with {sizes}, got {shape}"
                )
            width = math.prod(shape[split:])
            if self.is_complex:
                tensor, width = torch.view_as_real(tensor.resolve_conj()), 2 * width
            if tensor.ndim != 2 or split != 1:
                tensor = tensor.reshape(math.prod(shape[:split]), width)
            batches.append(Batch(Rows(tensor), shape[:split]))
        return batches

    def score(
        self,
        h: Representation,
        r: Representation,
        t: Representation,
        slice_size: int | None = None,
        slice_dim: int = 1,
    ) -> Tensor:
        """``forward``. PyKEEN slices to save memory that the kernels never take, so slices are ignored."""
        return self(h=h, r=r, t=t)

    def score_hrt(self, h: Representation, r: Representation, t: Representation) -> Tensor:
        """``(B, 1)`` scores of B triples."""
        return self.score(h, r, t).unsqueeze(-1)

    def score_h(
        self,
        all_entities: Representation,
        r: Representation,
        t: Representation,
        slice_size: int | None = None,
    ) -> Tensor:
        """``(B, N)`` scores of all heads."""
        return self.score(_unsqueeze(all_entities, 0), _unsqueeze(r, 1), _unsqueeze(t, 1))

    def score_r(
        self,
        h: Representation,
        all_relations: Representation,
        t: Representation,
        slice_size: int | None = None,
    ) -> Tensor:
        """``(B, R)`` scores of all relations."""
        return self.score(_unsqueeze(h, 1), _unsqueeze(all_relations, 0), _unsqueeze(t, 1))

    def score_t(
        self,
        h: Representation,
        r: Representation,
        all_entities: Representation,
        slice_size: int | None = None,
    ) -> Tensor:
        """``(B, N)`` scores of all tails."""
        return self.score(_unsqueeze(h, 1), _unsqueeze(r, 1), _unsqueeze(all_entities, 0))

    @property
    def head_indices(self) -> Sequence[int]:
        return range(len(self.entity_shape)) if self._head_indices is None else self._head_indices

    @property
    def tail_indices(self) -> Sequence[int]:
        return range(len(self.entity_shape)) if self._tail_indices is None else self._tail_indices

    @property
    def head_shape(self) -> Sequence[str]:
        shape = self.entity_shape
        return shape if self._head_indices is None else [shape[i] for i in self._head_indices]

    @property
    def tail_shape(self) -> Sequence[str]:
        shape = self.entity_shape
        return shape if self._tail_indices is None else [shape[i] for i in self._tail_indices]

    @property
    def dimensions(self) -> set[str]:
        return {*self.entity_shape, *self.relation_shape}

    def reset_parameters(self) -> None:
        for module in self.modules():
            if module is not self and callable(reset := getattr(module, "reset_parameters", None)):
                reset()


class NormBasedInteraction(Interaction, ABC):
    """An interaction that scores ``-norm_p(x)``, or ``-norm_p(x)^p`` with ``power_norm``."""

    def __init__(self, p: float, power_norm: bool = False) -> None:
        super().__init__()
        check_norm(p, power_norm)
        self.p, self.power_norm = p, power_norm

    def form(self, name: str = "distance") -> Form:
        return Form(name, "power" if self.power_norm else "norm", float(self.p))

    def distance(self, *parts: Expression, form: str = "distance") -> Fused:
        return Fused(self.form(form), concat(*parts))

    def negative_norm(self, x: Expression, like: Rows) -> Tensor:
        """``(B, 1)`` scores of differences that are as wide as ``like``, in one kernel."""
        return self.distance(x).paired([zeros(x.size, like)])

    def extra_repr(self) -> str:
        return f"p={self.p}, power_norm={self.power_norm}"


def check_interaction(name: str, interaction: Any) -> None:
    """For one that a model or a wrapper scores by its queries."""
    if not isinstance(interaction, Interaction):
        raise TypeError(f"{name} must be an interaction of kge_kernels.nn, got {interaction!r}")
    _refuse_overrides(interaction)


def _refuse_overrides(module: nn.Module) -> None:
    base, own = Interaction if isinstance(module, Interaction) else nn.Module, module.__dict__
    for method in _CALLS if base is Interaction else _CALLS[:1]:
        if method in own or getattr(type(module), method) is not getattr(base, method):
            raise TypeError(
                f"{type(module).__name__} overrides {method}, which models and wrappers never call: "
                "put its formula in tail_query and head_query"
            )


def uncalled(module: Module) -> Module:
    """A module that is about to be used without a call, unless that would ignore a hook or an override."""
    _refuse_overrides(module)
    if is_hooked(module):
        raise RuntimeError(
            f"{type(module).__name__} is never called, so a hook on it or on all modules cannot act: "
            "hook a table or a layer, or put the change into tail_query and head_query"
        )
    return module


def unpack(rows: Sequence[Rows]) -> Rows | tuple[Rows, ...]:
    return rows[0] if len(rows) == 1 else tuple(rows)


def _tensors(name: str, x: Representation) -> Sequence[Tensor]:
    if not isinstance(x, Tensor | tuple | list):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, got {type(x).__name__}")
    return (x,) if isinstance(x, Tensor) else x


def _unsqueeze(x: Representation, dim: int) -> Representation:
    return x.unsqueeze(dim) if isinstance(x, Tensor) else [tensor.unsqueeze(dim) for tensor in x]
