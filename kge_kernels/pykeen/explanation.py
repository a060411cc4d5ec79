"""``explain``: the checks that choose each path, in words."""

from collections.abc import Callable, Iterator
from typing import Any

from pykeen.models import CooccurrenceFilteredModel
from pykeen.nn import Embedding

from ..models.modes import evaluating
from .acceleration import is_accelerated
from .evaluation import check_rankable
from .inspection import CannotConvert, check_pykeen_model
from .layers import reordered_dropout
from .lcwa import link_of
from .lookups import check_fixed_rows, why_called
from .patching import is_patched
from .scoring import Scorer


def explanation(model: Any) -> Iterator[str]:
    check_pykeen_model(model)
    name = type(model).__name__
    if isinstance(model, CooccurrenceFilteredModel):
        yield f"{name} masks its base's scores, and leaves ranks and losses to PyKEEN. Of the base alone:"
        yield from explanation(model.base)
        return
    try:
        with evaluating(model):
            scorer = Scorer(model)
    except CannotConvert as reason:
        yield f"{name} is left to PyKEEN: {reason}"
        return
    if is_accelerated(model):
        yield f"{name} is accelerated"
    else:
        yield f"{name} is not accelerated. After accelerate() or patch():"
    dropout = reordered_dropout(model.interaction)
    if dropout is not None and dropout.p:
        yield "  scores: fused in eval mode; PyKEEN's in training, so that dropout draws the same numbers"
    else:
        yield "  scores: fused"
    for kind, representations in (("entity", scorer.entities), ("relation", scorer.relations)):
        reasons = [why_called(representation, training=True) for representation in representations]
        for i, reason_called in enumerate(reasons):
            way = (
                f"called as usual, since {reason_called or 'another one is'}"
                if any(reasons)
                else "fused gather"
            )
            yield f"  {kind} representation {i}: {way}"
    when = "" if is_patched() else " under patch()"
    with evaluating(model):
        verdict = _verdict(_evaluation, scorer)
    yield f"  evaluation{when}: {verdict}"
    if dropout is None or not dropout.p:
        yield f"  LCWA loss{when}: {_verdict(_loss, scorer)}"


def _evaluation(scorer: Scorer) -> str:
    check_rankable(scorer)
    # An encoder would cache its output, without the gradient that the next training step needs.
    check_fixed_rows([x for x in scorer.entities + scorer.relations if isinstance(x, Embedding)])
    return "fused filtered rank"


def _loss(scorer: Scorer) -> str:
    return "on fused scores, with sparse labels" if link_of(scorer) == "margin" else "fused"


def _verdict(way: Callable[[Scorer], str], scorer: Scorer) -> str:
    try:
        return way(scorer)
    except CannotConvert as reason:
        return f"PyKEEN's on fused scores, since {reason}"
