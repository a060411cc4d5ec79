"""Ranks of true triples among all candidates, and the metrics made of them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..definitions.arguments import Sweep
from ..known import KnownTriples, as_known, filter_sets, locate
from ..models import Model
from ..targets import Target, layout
from .driver import Driver, checked_batch, checked_subset, driving, rankable, sets_of


class Ranks(NamedTuple):
    """``(B,)`` ranks from 1, with the true candidate first or last among those that tie with it."""

    optimistic: Tensor
    pessimistic: Tensor

    @property
    def realistic(self) -> Tensor:
        """The mean of the two, in float64."""
        return (self.optimistic + self.pessimistic).double() / 2


@dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """Averages over realistic ranks."""

    ranks: Tensor

    @property
    def mrr(self) -> float:
        return self.ranks.reciprocal().mean().item()

    @property
    def mean_rank(self) -> float:
        return self.ranks.mean().item()

    def hits_at(self, k: int) -> float:
        """The share of ranks that are k or better."""
        if not k >= 1:
            raise ValueError(f"k must be at least 1, got {k}")
        return (self.ranks <= k).double().mean().item()

    def __repr__(self) -> str:
        hits = ", ".join(f"hits@{k}={self.hits_at(k):.4f}" for k in (1, 3, 10))
        return f"{type(self).__name__}(mrr={self.mrr:.4f}, mean_rank={self.mean_rank:.1f}, {hits})"


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Metrics):
    """The metrics of both sides pooled, and of each alone."""

    head: Metrics
    tail: Metrics


def rank(
    model: Model | torch.nn.Module,
    triples: Tensor,
    target: Target = "tail",
    known: KnownTriples | Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    progress: bool | None = None,
) -> Ranks:
    """Rank each of ``(B, 3)`` triples against those with another ``target``, in the input's order.

    Triples in ``known`` do not compete. With ``(K,)`` ``candidates`` only those ids do; the true one need not
    be among them. ``progress=None`` shows a bar on long runs.
    """
    model = rankable(model)
    triples = checked_batch(model, "triples", triples, "ere")
    candidates = checked_subset(model, "candidates", candidates, layout(target).kind)
    known = None if known is None else as_known(known, model)
    with driving(model, "Ranking", len(triples), progress) as driver:
        return _rank(driver, triples, target, known, candidates, filter_own=False)


def evaluate(
    model: Model | torch.nn.Module,
    triples: Tensor,
    known: KnownTriples | Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    progress: bool | None = None,
) -> Evaluation:
    """Link-prediction metrics of ``(B, 3)`` triples, from the realistic ranks of their heads and tails.

    Given ``known``, neither its triples nor the other evaluated ones compete. Without it, all do.
    """
    model = rankable(model)
    triples = checked_batch(model, "triples", triples, "ere")
    check_evaluated(triples)
    candidates = checked_subset(model, "candidates", candidates, "e")
    known = None if known is None else as_known(known, model)
    filter_own = known is not None and not known.surely_holds(triples)
    with driving(model, "Evaluating", 2 * len(triples), progress) as driver:
        heads = _rank(driver, triples, "head", known, candidates, filter_own)
        tails = _rank(driver, triples, "tail", known, candidates, filter_own)
    return evaluation(heads, tails)


def check_evaluated(triples: Tensor) -> None:
    if not len(triples):
        raise ValueError(f"triples must hold a triple to average over, got shape {tuple(triples.shape)}")


def evaluation(heads: Ranks, tails: Ranks) -> Evaluation:
    ranks = torch.stack([heads.realistic, tails.realistic]).cpu()
    return Evaluation(ranks.flatten(), head=Metrics(ranks[0]), tail=Metrics(ranks[1]))


def _rank(
    driver: Driver,
    triples: Tensor,
    target: Target,
    known: KnownTriples | None,
    candidates: Tensor | None,
    filter_own: bool,
) -> Ranks:
    pairs, answers = layout(target).split(triples.to(driver.device))
    candidates = None if candidates is None else candidates.to(driver.device)
    sets = None
    if known is not None:
        sets = filter_sets(known.index(target), pairs, candidates, answers if filter_own else None)
    if candidates is None:
        tables = driver.tables(target, None)
        competitors = len(tables[0])
    else:
        # True answers outside the subset follow it in the same table, where they are scored but do not count.
        places, found = locate(answers, candidates)
        others, other_places = answers[~found].unique(return_inverse=True)
        competitors = len(candidates)
        answers = places.masked_scatter(~found, competitors + other_places)
        tables = driver.tables(target, torch.cat([candidates, others]))
    counts = pairs.new_empty(pairs.shape)

    def step(sweep: Sweep, queries: slice | Tensor) -> Tensor:
        counts[queries], nan = ops.sweep_rank(
            *sweep.flat(answers[queries], *sets_of(sets, queries), competitors)
        )
        return nan

    driver.run(target, pairs, tables, step)
    above, tied = counts.unbind(1)
    return Ranks(above + 1, above + tied + 1)
