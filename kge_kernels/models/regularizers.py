"""Regularisers: pure functions of a model's parameters and a batch of triples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from class_resolver import ClassResolver
from torch import Tensor
from torch.nn import functional

from ..nn import Fused, Rows
from ..ops import Form
from ..ops.checks import widen
from ..query.rows import zeros

if TYPE_CHECKING:
    from .embedding import EntityEmbeddingModel

#: Higher powers of small weights underflow in float32.
_LARGEST_UNSCALED_P = 4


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


def _norms(rows: Rows, p: float, power: bool, is_complex: bool = False) -> Tensor:
    """Each row's distance from the origin, from one kernel that also gathers them."""
    form = Form("complex_distance" if is_complex else "distance", "power" if power else "norm", float(p))
    if power or p <= _LARGEST_UNSCALED_P:
        return -Fused(form, rows).paired([zeros(rows.size, rows)]).squeeze(1)
    x = widen(rows.gather())
    scale = x.detach().abs().amax(1, keepdim=True).clamp_min(torch.finfo(x.dtype).eps ** 2)
    scaled = Rows(x / scale)
    return -(Fused(form, scaled).paired([zeros(rows.size, scaled)]) * scale).squeeze(1)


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

    #: Whether the function is the p-th power of the p-norm, and not the norm.
    power: ClassVar[bool]

    def __init__(self, p: float = 2, normalize: bool = False, on: Sequence[str] | None = None) -> None:
        if not 1 <= p < math.inf:
            raise ValueError(f"p of a regularizer must be finite and at least 1, got {p}")
        if on is not None and (isinstance(on, str) or not on):
            raise ValueError(f"on must be a list of one or more names, got {on!r}")
        self.p, self.normalize, self.on = p, normalize, None if on is None else list(on)

    @abstractmethod
    def normalizer(self, size: int) -> float:
        """What ``normalize`` divides by, for vectors of this size."""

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
                weight = torch.atleast_2d(getattr(model.get_submodule(owner), attribute))
                terms.append(self._measure(Rows(weight.flatten(0, -2)), is_complex=False).mean())
            elif name in model.entity_table_names:
                terms.append(_entity_total(self._row_values(model, name, batch[name].flat())))
            else:
                values = self._row_values(model, name, Rows(batch[name].table))
                terms.append(_relation_mean(values, batch[name].ids))
        return torch.stack(terms).sum()

    def _row_values(self, model: "EntityEmbeddingModel", name: str, rows: Rows) -> Tensor:
        is_complex, (*outer, size) = model.interaction.is_complex, model.tables[name].sizes
        if not outer:
            return self._measure(rows, is_complex)
        vectors = Rows(rows.gather().reshape(-1, size * (2 if is_complex else 1)))
        return self._measure(vectors, is_complex).view(-1, math.prod(outer)).mean(1)

    def measure(self, x: Tensor) -> Tensor:
        """The function of real vectors along the last dimension. Override it for another penalty."""
        return self._fused(Rows(x.reshape(-1, x.shape[-1])), is_complex=False).view(x.shape[:-1])

    def _measure(self, rows: Rows, is_complex: bool) -> Tensor:
        if type(self).measure is VectorRegularizer.measure and "measure" not in self.__dict__:
            return self._fused(rows, is_complex)
        x = widen(rows.gather())
        return self.measure(torch.linalg.vector_norm(x.unflatten(1, (-1, 2)), dim=2) if is_complex else x)

    def _fused(self, rows: Rows, is_complex: bool) -> Tensor:
        values = _norms(rows, self.p, self.power, is_complex)
        return values / self.normalizer(rows.width // (2 if is_complex else 1)) if self.normalize else values


class LpRegularizer(VectorRegularizer):
    """``norm_p(x)``; ``normalize`` divides by about the norm of a standard normal vector."""

    power = False

    def normalizer(self, size: int) -> float:
        moment = 2 ** (self.p / 2) * math.gamma((self.p + 1) / 2) / math.sqrt(math.pi)
        return (moment * size) ** (1 / self.p)


class PowerSumRegularizer(VectorRegularizer):
    """``sum(abs(x)^p)``; ``normalize`` makes the sum a mean."""

    power = True

    def normalizer(self, size: int) -> float:
        return size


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
        excess = (_norms(batch["entity_embeddings"].flat(), 2, power=True) - 1).relu()
        return _relation_mean((cosines.square() - self.epsilon).relu(), normals.ids) + _entity_total(excess)


regularizer_resolver: ClassResolver[Regularizer] = ClassResolver(
    [LpRegularizer, PowerSumRegularizer, N3Regularizer, OrthogonalityRegularizer],
    base=Regularizer,  # type: ignore[type-abstract]
)
