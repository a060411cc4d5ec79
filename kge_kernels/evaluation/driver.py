"""What ranking and top-k share: eval mode, entities encoded once, queries in chunks, and one NaN check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from ..known import Sets
from ..models import Model
from ..models.ids import check_id_tensor, columns
from ..models.modes import evaluating
from ..nn import Interaction, Rows
from ..ops.library import traits
from ..query.query import Reduction, reduce_given
from ..targets import Target, entity_and_relation
from .progress import Progress

#: Queries folded at once. A sweep costs about as much as ten more queries.
CHUNK = 8192
#: Fewer queries would take hardly less time, which then goes into reading the candidates.
FEW = 12
#: Sorting the queries of a sweep with fewer scores takes longer than it saves.
FEW_SCORES = 1 << 13

#: Gets the sweep of some queries, and their numbers. Returns whether a score was NaN, and keeps the other
#: results itself.
Step = Callable[[Sweep, slice | Tensor], Tensor]


def rankable(model: Any) -> Model:
    """The model, or a view of a PyKEEN model's tables. PyKEEN is not imported to tell."""
    if any(cls.__module__ == "pykeen.models.base" for cls in type(model).__mro__):
        from ..pykeen import as_model

        return as_model(model)
    return model


def check_model(model: Model) -> None:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            "model must not be a DistributedDataParallel, which averages the gradients of its forward only: "
            "wrap a module whose forward computes the loss, and rank with the model itself"
        )
    if isinstance(model, Interaction):
        raise TypeError(
            f"model must be a model, but {type(model).__name__} is an interaction and has no tables: "
            "give it some with kk.models.EntityRelationEmbeddingModel"
        )
    # Not isinstance, which would turn away the wrapper that torch.compile returns.
    if not hasattr(model, "refuse_overrides"):
        raise TypeError(
            f"model must be a kge_kernels model (kk.pykeen.convert makes one of a PyKEEN model), "
            f"got {type(model).__module__}.{type(model).__name__}"
        )
    model.refuse_overrides("score_hrt", "score_t", "score_h")


def checked_batch(model: Model, name: str, batch: Tensor, kinds: str) -> Tensor:
    check_model(model)
    columns(name, batch, len(kinds))
    model.check_ids(name, batch, kinds)
    return batch.long()


def checked_subset(model: Model, name: str, ids: Tensor | None, kind: str) -> Tensor | None:
    """The distinct ids in increasing order, so that a lower place among them is a lower id."""
    if ids is None:
        return None
    check_id_tensor(name, ids)
    if ids.ndim != 1:
        raise ValueError(f"{name} must have shape (K,), got {tuple(ids.shape)}")
    model.check_ids(name, ids, kind)
    return ids.long().unique()


def sets_of(sets: Sets | None, queries: slice | Tensor) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if sets is None else (sets.spans[queries], sets.members)


class Driver:
    """Runs queries against one encoding of a model's entities. ``driving`` makes it."""

    def __init__(self, model: Model, advance: Callable[[int], Any]) -> None:
        self.model, self.advance = model, advance
        (self.entities,) = model.entity_rows(None)
        self.device = self.entities[0].table.device
        self.chunk = CHUNK * min(traits(self.entities[0].table).chunk_scale, 4)
        self.dtype = torch.promote_types(self.entities[0].table.dtype, torch.float32)
        self.nans: list[Tensor] = []

    def take_nan(self) -> Tensor:
        """Whether any score so far was NaN. The caller answers for it."""
        nans, self.nans[:] = self.nans[:], []
        if not nans:
            return torch.zeros((), dtype=torch.bool, device=self.device)
        return nans[0] if len(nans) == 1 else torch.stack(nans).any()

    def select(self, ids: Tensor | None) -> Sequence[Rows]:
        return [Rows(rows.table, ids) for rows in self.entities]

    def tables(self, target: Target, candidates: Tensor | None) -> Sequence[Tensor]:
        """What ``run`` sweeps: the candidates' transformed rows, or for relations their ids."""
        if target != "relation":
            return self.model.shared_candidates(target == "head", self.select(candidates))
        self.model.refuse_overrides("score_r")
        if candidates is None:
            return [torch.arange(self.model.num_relations, device=self.device)]
        return [candidates]

    def run(
        self, target: Target, pairs: Tensor, tables: Sequence[Tensor], step: Step, most: int | None = None
    ) -> None:
        """Call ``step`` until it has seen every pair's query once, ``most`` at a time or fewer."""
        few = max(FEW, FEW_SCORES // max(1, tables[0].shape[0])) if traits(pairs).synchronous else self.chunk
        if 0 < pairs.shape[0] <= min(few, self.chunk):
            return self._reduce(target, pairs, tables, self._reduction(None, step, most or self.chunk))
        if target == "relation":
            order = torch.arange(len(pairs), device=self.device)
        else:
            # Models that project the candidates by relation then do so about once for each, and the CPU
            # kernel ranks equal neighbours from one row of scores.
            entities, relations = entity_and_relation(target, pairs)
            order = (relations * self.model.num_entities + entities).argsort(stable=True)
        for start in range(0, len(pairs), self.chunk):
            numbers = order[start : start + self.chunk]
            self._reduce(target, pairs[numbers], tables, self._reduction(numbers, step, most or self.chunk))

    def _reduce(self, target: Target, pairs: Tensor, tables: Sequence[Tensor], reduction: Reduction) -> None:
        if target == "relation":

            def scores(chunk: slice | Tensor) -> Tensor:
                heads, tails = pairs[chunk].unbind(1)
                return self.model.relation_scores(self.select(heads), self.select(tails), tables[0])

            reduce_given(len(pairs), len(tables[0]), scores, reduction, pairs)
        else:
            entities, relations = entity_and_relation(target, pairs)
            self.model.query(target == "head", self.select(entities), relations).reduce(tables, reduction)

    def _reduction(self, numbers: Tensor | None, step: Step, most: int) -> Reduction:
        """Without ``numbers`` the queries are in their own order, and slices spare the indexing."""

        def reduction(sweep: Sweep, positions: slice | Tensor) -> tuple[Tensor, ...]:
            count, own = len(sweep.queries), positions if numbers is None else numbers[positions]
            for start in range(0, count, most):
                stop = min(start + most, count)
                if isinstance(own, slice):
                    some: slice | Tensor = slice((own.start or 0) + start, (own.start or 0) + stop)
                else:
                    some = own[start:stop]
                self.nans.append(step(sweep.part(slice(start, stop)), some))
                self.advance(stop - start)
            return ()

        return reduction


@contextmanager
def driving(model: Model, description: str, queries: int, progress: bool | None) -> Iterator[Driver]:
    """A driver for this many queries. Leaving the block waits for the device, and raises on a NaN score."""
    with evaluating(model), Progress(description, queries, progress) as bar:
        driver = Driver(model, bar.advance)
        yield driver
        if driver.nans:
            refuse_nan(driver.take_nan())


def refuse_nan(nan: Tensor) -> None:
    if nan:
        raise ValueError("the model gave a NaN score, which has no rank; look for NaN in its weights")
