"""``explain``: each patched call is tried on two triples, so the answer is that of the code that decides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pykeen.models import CooccurrenceFilteredModel

from . import evaluation, lcwa, optimizers, scoring, slcwa
from .acceleration import is_accelerated
from .fallbacks import listening
from .inspection import CannotConvert, check_pykeen_model


def explanation(model: Any, optimizer: Any) -> Iterator[str]:
    check_pykeen_model(model)
    name = type(model).__name__
    if isinstance(model, CooccurrenceFilteredModel):
        yield f"{name} masks its base's scores, and leaves ranks and losses to PyKEEN. Of the base alone:"
        yield from explanation(model.base, optimizer)
        return
    fused: list[str] = []
    left: dict[str, str] = {}
    for job, training, call in _calls(model, optimizer):
        try:
            with _restoring(model), listening(left):
                model.train(training)
                call()
            fused += [job] * (job not in left)
        except CannotConvert as reason:
            left[job] = str(reason)
    yield f"{name} is accelerated." if is_accelerated(model) else f"{name} is not accelerated. Under patch():"
    for reason_left in dict.fromkeys(left.values()):
        jobs = [job for job in left if left[job] == reason_left]
        yield f"  left to PyKEEN: {', '.join(jobs)}, since {reason_left}"
    yield f"  fused: {', '.join(fused) or 'nothing'}"


def _calls(model: Any, optimizer: Any) -> list[tuple[str, bool, Callable[[], object]]]:
    """Each job, whether it is one of training, and a call that does it."""
    triples = torch.zeros(2, 3, dtype=torch.int64)
    pairs, count = triples[:, :2], model.num_entities
    batch = {
        "positives": triples,
        "negatives": triples[:, None],
        "pairs": pairs,
        "target": torch.eye(2, count),
    }

    optimizer = optimizer or torch.optim.Adam([{"params": model.parameters()}])

    def scores() -> object:
        return scoring.score_hrt(model, triples), scoring.score_t(model, pairs)

    return [
        ("scoring in eval mode", False, scores),
        ("scoring in training", True, scores),
        ("ranking", False, lambda: evaluation.ranks(scoring.Scorer(model), triples, triples, ["tail"], True)),
        ("the sLCWA step", True, lambda: slcwa.process_batch(model, model.loss, None, batch, 0, 2)),
        (
            "the LCWA loss",
            True,
            lambda: lcwa.process_batch(model, model.score_t, model.loss, count, None, batch, 0, 2),
        ),
        (f"the step of {type(optimizer).__name__}", True, lambda: optimizers.groups_to_fuse(optimizer)),
    ]


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """Undo what a call does to modes, caches, running statistics and random numbers."""
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    cards = list({x.device for x in model.parameters() if x.is_cuda})
    try:
        with torch.random.fork_rng(cards), torch.no_grad():
            for state, _ in states:
                state["_buffers"] = {
                    name: x if x is None else x.clone() for name, x in state["_buffers"].items()
                }
            yield
    finally:
        for state, before in states:
            state.clear()
            state.update(before)
