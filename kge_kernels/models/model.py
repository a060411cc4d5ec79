"""The base class of models: id batches in, scores out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..nn import Fused, Interaction, Query, Rows
from ..nn.interaction import check_interaction, uncalled
from ..ops.checks import COMPUTE_DTYPES
from ..plans import Watched, planned
from ..query.broadcast import Batch
from .config import plain_config, snapshot
from .ids import assert_range, check_candidates, check_ranges, columns
from .modes import evaluating
from .swept import gather_beside
from .tables import check_sizes


class Model(nn.Module, ABC, metaclass=Watched):
    """Representations of entities and relations, and one interaction. A subclass says where rows come from.

    With ``inverse_relations``, row ``2r`` of a relation table is relation r and row ``2r + 1`` its inverse.
    """

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Only here are the arguments of the outermost constructor in view, so subclasses get config for free.
        model = super().__new__(cls)
        model._arguments = snapshot((args, kwargs))
        return model

    def __init__(
        self, num_entities: int, num_relations: int, interaction: Interaction, inverse_relations: bool = False
    ) -> None:
        super().__init__()
        check_sizes(num_entities=num_entities, num_relations=num_relations)
        check_interaction("interaction", interaction)
        self.num_entities, self.num_relations = int(num_entities), int(num_relations)
        self.interaction, self.inverse_relations = interaction, bool(inverse_relations)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, for ``type(model)(**model.config)``."""
        return plain_config(type(self), *self._arguments)

    @abstractmethod
    def entity_rows(self, *ids: Tensor | None) -> list[Sequence[Rows]]:
        """For each tensor of ids (None: all entities), one ``Rows`` for each of ``entity_shape``.

        One call asks for all that a score needs, so that an encoder runs once. The ``Rows`` of an entry
        share their ids: as many as were given and in that shape, or None if the tables hold just those rows.
        """

    @abstractmethod
    def relation_rows(self, rows: Tensor) -> Sequence[Rows]:
        """One ``Rows`` for each of ``relation_shape``. ``rows`` count the inverses too."""

    def penalty(self, hrt: Tensor) -> Tensor:
        """The weighted regulariser for ``(B, 3)`` triples: a scalar to add to their mean loss."""
        return torch.zeros((), device=hrt.device)

    def post_parameter_update(self) -> None:
        """Apply the model's constraints in place. Call it after each step of the optimiser."""

    def entity_vectors(self, part: int = 0) -> Tensor:
        """A copy of all entities' vectors in eval mode; complex where the model is.

        ``part`` chooses among an entity's tensors, in the order of the interaction's ``entity_shape``.
        """
        parts = len(self.interaction.entity_shape)
        if not 0 <= part < parts:
            raise IndexError(f"part must be 0 to {parts - 1} for {type(self).__name__}, got {part}")
        with evaluating(self):
            vectors = self.entity_rows(None)[0][part].gather()
            if not self.interaction.is_complex:
                return vectors.clone()
            pairs = vectors.unflatten(1, (-1, 2)).to(COMPUTE_DTYPES[vectors.dtype])
            return torch.complex(*pairs.unbind(2))

    def relation_row_ids(self, relations: Tensor, inverse: bool = False) -> Tensor:
        if not self.interaction.relation_shape:
            assert_range("the batch", "r", relations, self.num_relations)
        if not self.inverse_relations:
            return relations
        # The clamp keeps an id that is far out of range from wrapping around into it.
        doubled = 2 * relations.clamp(-1, self.num_relations)
        return doubled + 1 if inverse else doubled

    def role(self, entities: Sequence[Rows], head: bool) -> Sequence[Rows]:
        """The parts of entities that they use as heads, or as tails."""
        if len(entities) == 1:
            return entities
        return [
            entities[i] for i in (self.interaction.head_indices if head else self.interaction.tail_indices)
        ]

    def folds_heads(self, heads: bool) -> bool:
        """Whether candidates take the head's place. With inverse relations, heads are the inverse's tails."""
        return heads and not self.inverse_relations

    def query(self, heads: bool, entities: Sequence[Rows], relations: Tensor) -> Query:
        """The queries for the missing heads, or tails, of these entities and relations."""
        rows = self.relation_rows(self.relation_row_ids(relations, inverse=heads))
        as_heads = self.folds_heads(heads)
        return uncalled(self.interaction).query(as_heads, self.role(entities, not as_heads), rows)

    def shared_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Tensor]:
        """The tables that those queries sweep."""
        as_heads = self.folds_heads(heads)
        return self.interaction.shared_candidates(as_heads, self.role(entities, as_heads))

    def query_and_tables(
        self, heads: bool, known: Tensor, relations: Tensor, candidates: Tensor | None
    ) -> tuple[Query, Sequence[Tensor]]:
        """Both, from ids."""
        entities, rows = self.entity_rows(known, candidates)
        tables = self.shared_candidates(heads, rows)
        if not torch.is_grad_enabled():
            return self.query(heads, entities, relations), tables
        entities, swept = gather_beside(entities, tables)
        query = self.query(heads, entities, relations)
        return query, swept if isinstance(query, Fused) else tables

    def forward(self, hrt: Tensor) -> Tensor:
        return self.score_hrt(hrt)

    def score_hrt(self, hrt: Tensor) -> Tensor:
        """``(B, 1)`` scores of ``(B, 3)`` triples."""
        try:
            return planned(Model._score_hrt, self, hrt)
        except IndexError:
            self.check_ids("hrt", hrt, "ere")
            raise

    def score_t(self, hr: Tensor, tails: Tensor | None = None) -> Tensor:
        """``(B, N)`` scores of all tails, or ``(B, K)`` of ``tails``: ``(K,)`` shared or ``(B, K)``."""
        try:
            return planned(Model._score_t, self, hr, tails)
        except IndexError:
            self.check_ids("hr", hr, "er")
            self.check_ids("tails", tails, "e")
            raise

    def score_h(self, rt: Tensor, heads: Tensor | None = None) -> Tensor:
        """``(B, N)`` scores of all heads, or ``(B, K)`` of ``heads``: ``(K,)`` shared or ``(B, K)``."""
        try:
            return planned(Model._score_h, self, rt, heads)
        except IndexError:
            self.check_ids("rt", rt, "re")
            self.check_ids("heads", heads, "e")
            raise

    def score_r(self, ht: Tensor, relations: Tensor | None = None) -> Tensor:
        """``(B, R)`` scores of all relations, or ``(B, K)`` of ``relations``: ``(K,)`` or ``(B, K)``."""
        try:
            return planned(Model._score_r, self, ht, relations)
        except IndexError:
            self.check_ids("ht", ht, "ee")
            self.check_ids("relations", relations, "r")
            raise

    def _score_hrt(self, hrt: Tensor) -> Tensor:
        h, r, t = columns("hrt", hrt, 3)
        interaction, (heads, tails) = uncalled(self.interaction), self.entity_rows(h, t)
        relations = self.relation_rows(self.relation_row_ids(r))
        return interaction.triple_scores(self.role(heads, True), relations, self.role(tails, False))

    def _score_t(self, hr: Tensor, tails: Tensor | None) -> Tensor:
        h, r = columns("hr", hr, 2)
        return self._score_entities(False, h, r, "tails", tails)

    def _score_h(self, rt: Tensor, heads: Tensor | None) -> Tensor:
        r, t = columns("rt", rt, 2)
        return self._score_entities(True, t, r, "heads", heads)

    def _score_r(self, ht: Tensor, relations: Tensor | None) -> Tensor:
        h, t = columns("ht", ht, 2)
        if relations is None:
            relations = torch.arange(self.num_relations, device=ht.device)
        check_candidates("relations", relations, ht.shape[0])
        heads, tails = self.entity_rows(h, t)
        return self.relation_scores(heads, tails, relations)

    def relation_scores(self, heads: Sequence[Rows], tails: Sequence[Rows], relations: Tensor) -> Tensor:
        h, t = [
            [Rows(rows.gather()) for rows in side]
            for side in (self.role(heads, True), self.role(tails, False))
        ]
        shape = (h[0].table.shape[0], 1)
        r = [
            Batch(rows, tuple(relations.shape))
            for rows in self.relation_rows(self.relation_row_ids(relations))
        ]
        scores = uncalled(self.interaction).broadcast_scores(
            [Batch(x, shape) for x in h], r, [Batch(x, shape) for x in t]
        )
        return scores if r else scores.repeat(1, relations.shape[-1])

    def _score_entities(self, heads: bool, known: Tensor, r: Tensor, name: str, ids: Tensor | None) -> Tensor:
        if ids is not None:
            check_candidates(name, ids, known.shape[0])
        if ids is None or ids.ndim == 1:
            query, tables = self.query_and_tables(heads, known, r, ids)
            return query.sweep(tables)
        entities, candidates = self.entity_rows(known, ids)
        query, as_heads = self.query(heads, entities, r), self.folds_heads(heads)
        scores = query.paired(self.interaction.own_candidates(as_heads, self.role(candidates, as_heads)))
        return scores if ids.shape[0] else scores.view(ids.shape)

    def refuse_overrides(self, *methods: str) -> None:
        """For code that scores by the interaction's queries, and so would ignore these methods."""
        for method in methods:
            if method in self.__dict__ or getattr(type(self), method) is not _SCORES[method]:
                raise TypeError(
                    f"{type(self).__name__} overrides {method}, which ranking, top-k and the losses never "
                    "call: put its formula in its interaction"
                )

    def check_ids(self, name: str, ids: Tensor | None, kinds: str) -> None:
        """Raise an error in the user's terms for an id out of range. ``kinds`` has e or r for each column.

        The kernels check ids as they read them, so scoring comes here only after one has failed.
        """
        if ids is not None:
            counts = [self.num_entities if kind == "e" else self.num_relations for kind in kinds]
            check_ranges(name, ids, kinds, counts)


_SCORES = {name: getattr(Model, name) for name in ("score_hrt", "score_t", "score_h", "score_r")}
