"""Regularisers: pure functions of a model's parameters and a batch of triples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from class_resolver import ClassResolver
from torch import Tensor
from torch.nn import functional

from ..nn import Rows
from ..nn.rows import widen

if TYPE_CHECKING:
    from .embedding import EntityEmbeddingModel


class Regularizer(ABC):
    @abstractmethod
    def check(self, model: "EntityEmbeddingModel") -> None:
        """Raise if the model lacks a parameter that this reads."""

    @abstractmethod
    def __call__(self, model: "EntityEmbeddingModel", batch: dict[str, Rows]) -> Tensor:
        """The unweighted penalty.

        ``batch`` has each table's rows: ids ``(B, 2)`` for the heads and tails, and ``(B, 1)`` for the
        relations, or ``(B, 2)`` with their inverses.
        """


def _entity_total(values: Tensor) -> Tensor:
    """The mean over the heads plus the mean over the tails."""
    return 2 * values.sum() / max(values.shape[0], 1)


def _relation_mean(values: Tensor, ids: Tensor | None) -> Tensor:
    """``values`` come from the whole table, so that no relation's matrices are copied for each triple."""
    selected = Rows(values.unsqueeze(1), ids).gather()
    return selected.sum() / max(selected.shape[0], 1)


class VectorRegularizer(Regularizer, ABC):
    """Adds up, for h, r, t and each of their tables, the batch's mean of a function of vectors.

    A matrix counts as the mean of its rows, and complex numbers by their moduli. ``on`` names the tables to
    penalise, by default all, and may name other parameters, such as ``"interaction.linear.weight"``.
    """

    def __init__(self, p: float = 2, normalize: bool = False, on: Sequence[str] | None = None) -> None:
        if not 1 <= p < math.inf:
            raise ValueError(f"p of a regularizer must be finite and at least 1, got {p}")
        if on is not None and (isinstance(on, str) or not on):
            raise ValueError(f"on must be a list of one or more names, got {on!r}")
        self.p, self.normalize, self.on = p, normalize, None if on is None else list(on)

    @abstractmethod
    def measure(self, x: Tensor) -> Tensor:
        """Reduce the last dimension."""

    def check(self, model: "EntityEmbeddingModel") -> None:
        names = [*model.tables, *dict(model.interaction.named_parameters(prefix="interaction"))]
        for name in self.on or ():
            if name not in names:
                raise ValueError(f"on must name some of {', '.join(names)}, got {name!r}")

    def __call__(self, model: "EntityEmbeddingModel", batch: dict[str, Rows]) -> Tensor:
        terms = []
        for name in self.on or batch:
            if name not in batch:
                # Not get_parameter, which refuses the tensors that functional_call puts in place.
                owner, _, attribute = name.rpartition(".")
                weight = getattr(model.get_submodule(owner), attribute)
                terms.append(self.measure(widen(torch.atleast_1d(weight))).mean())
            elif name in model.entity_table_names:
                terms.append(_entity_total(self._row_values(model, name, batch[name].gather())))
            else:
                values = self._row_values(model, name, batch[name].table)
                terms.append(_relation_mean(values, batch[name].ids))
        return torch.stack(terms).sum()

    def _row_values(self, model: "EntityEmbeddingModel", name: str, rows: Tensor) -> Tensor:
        x = widen(rows)
        if model.interaction.is_complex:
            # The clamp makes the gradient at zero zero.
            x = (x[:, 0::2].square() + x[:, 1::2].square()).clamp(min=torch.finfo(x.dtype).tiny).sqrt()
        return self.measure(x.unflatten(1, (-1, model.tables[name].sizes[-1]))).mean(1)


class LpRegularizer(VectorRegularizer):
    """``norm_p(x)``; ``normalize`` divides by about the norm of a standard normal vector."""

    def measure(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x, self.p, dim=-1)
        if not self.normalize:
            return norms
        moment = 2 ** (self.p / 2) * math.gamma((self.p + 1) / 2) / math.sqrt(math.pi)
        return norms / (moment * x.shape[-1]) ** (1 / self.p)


class PowerSumRegularizer(VectorRegularizer):
    """``sum(abs(x)^p)``; ``normalize`` makes the sum a mean."""

    def measure(self, x: Tensor) -> Tensor:
        powers = x.abs() ** self.p
        return powers.mean(-1) if self.normalize else powers.sum(-1)


class N3Regularizer(PowerSumRegularizer):
    """The weighted nuclear 3-norm ``sum(abs(x)^3)`` (Lacroix et al., 2018)."""

    def __init__(self, on: Sequence[str] | None = None) -> None:
        super().__init__(p=3, on=on)


class OrthogonalityRegularizer(Regularizer):
    """TransH's soft constraints: a translation lies in its hyperplane, and an entity in the unit ball."""

    def __init__(self, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon

    def check(self, model: "EntityEmbeddingModel") -> None:
        if "relation_normals" not in model.tables:
            raise ValueError(
                f"regularizer 'orthogonality' needs TransH's relation_normals, got {type(model).__name__}"
            )

    def __call__(self, model: "EntityEmbeddingModel", batch: dict[str, Rows]) -> Tensor:
        normals, translations = batch["relation_normals"], batch["relation_embeddings"]
        cosines = functional.cosine_similarity(widen(normals.table), widen(translations.table))
        excess = (batch["entity_embeddings"].gather().square().sum(1) - 1).relu()
        return _relation_mean((cosines.square() - self.epsilon).relu(), normals.ids) + _entity_total(excess)


regularizer_resolver: ClassResolver[Regularizer] = ClassResolver(
    [LpRegularizer, PowerSumRegularizer, N3Regularizer, OrthogonalityRegularizer],
    base=Regularizer,  # type: ignore[type-abstract]
)
