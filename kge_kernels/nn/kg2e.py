import math
from collections.abc import Mapping
from typing import Any

from class_resolver import ClassResolver
from torch import nn

from ..ops import Form
from ..query.query import Fused, Query
from ..query.rows import Expression, Rows, concat, constant
from ..query.score_ops import define_score_op
from .interaction import Interaction, uncalled

Gaussian = tuple[Rows, Rows]


class KG2ESimilarity(nn.Module):
    """How the Gaussian of ``h - t`` is compared with the relation's.

    Without ``exact``, the factor 1/2 and the constant are left out. ``reverse`` gives PyKEEN's sign and
    scale, which differ for the expected likelihood only: there, farther scores higher.
    """

    def __init__(self, exact: bool = True, reverse: bool = False) -> None:
        super().__init__()
        self.exact, self.reverse = exact, reverse

    def query(self, mean: Expression, variance: Rows, relation_variance: Rows) -> Query:
        raise NotImplementedError

    def _query(self, variant: str, mean: Expression, variance: Rows, r: Expression, offset: float) -> Query:
        if not self.exact:
            return Fused(Form("gaussian", variant, -1.0), concat(mean, variance, r))
        bias = constant(-0.5 * offset * variance.width, 1, variance)
        return Fused(Form("gaussian", variant, -0.5, query_bias=True), concat(mean, variance, r, bias))

    def extra_repr(self) -> str:
        return f"exact={self.exact}, reverse={self.reverse}"


class NegativeKullbackLeiblerDivergence(KG2ESimilarity):
    def query(self, mean: Expression, variance: Rows, relation_variance: Rows) -> Query:
        return self._query("kl", mean, variance, relation_variance.then("precision"), -1.0)


class ExpectedLikelihood(KG2ESimilarity):
    """The logarithm of the integral of the two densities' product."""

    def query(self, mean: Expression, variance: Rows, relation_variance: Rows) -> Query:
        if self.reverse:
            return Fused(Form("gaussian", "likelihood", 1.0), concat(mean, variance, relation_variance))
        return self._query("likelihood", mean, variance, relation_variance, math.log(2 * math.pi))


_SIMILARITIES = ClassResolver(
    [NegativeKullbackLeiblerDivergence, ExpectedLikelihood],
    base=KG2ESimilarity,
    synonyms={"kl": NegativeKullbackLeiblerDivergence, "el": ExpectedLikelihood},
    default=NegativeKullbackLeiblerDivergence,
)


class KG2EInteraction(Interaction):
    """The similarity of the Gaussians of ``h - t`` and of ``r`` (He et al., 2015).

    Each is ``(mean, diagonal variance)``. ``similarity`` is ``"kl"`` (the default) or ``"el"``, or the name,
    the class or an instance of one of the two similarities, here or in PyKEEN.
    """

    entity_shape = ("d", "d")
    relation_shape = ("d", "d")

    def __init__(
        self,
        similarity: str | type[nn.Module] | nn.Module | None = None,
        similarity_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        kwargs = dict(similarity_kwargs or {})
        if isinstance(similarity, nn.Module):
            kwargs = {
                key: getattr(similarity, key) for key in ("exact", "reverse") if hasattr(similarity, key)
            } | kwargs
            similarity = type(similarity)
        name = similarity.__name__ if isinstance(similarity, type) else similarity
        try:
            self.similarity = _SIMILARITIES.lookup(name)(**kwargs)
        except KeyError:
            raise ValueError(
                f"similarity must be one of {sorted(_SIMILARITIES.options)}, got {name!r}"
            ) from None

    def tail_query(self, h: Gaussian, r: Gaussian) -> Query:
        return uncalled(self.similarity).query(h[0] - r[0], h[1], r[1])

    def head_query(self, r: Gaussian, t: Gaussian) -> Query:
        return uncalled(self.similarity).query(t[0] + r[0], t[1], r[1])


define_score_op(
    "kg2e",
    lambda similarity, exact: KG2EInteraction(similarity, {"exact": exact}),
    h="h_mean h_variance",
    r="r_mean r_variance",
    t="t_mean t_variance",
    scalars="str similarity='kl', bool exact=True",
)
