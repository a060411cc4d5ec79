"""``explain``: each patched call is tried on two triples, so the answer is that of the code that decides."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import CooccurrenceFilteredModel, InductiveERModel

from . import evaluation, lcwa, optimizers, scoring, slcwa
from .acceleration import is_accelerated
from .fallbacks import listening
from .inspection import CannotConvert, check_pykeen_model, restoring


def explanation(model: Any, optimizer: Any) -> Iterator[str]:
    check_pykeen_model(model)
    name = type(model).__name__
    if isinstance(model, CooccurrenceFilteredModel):
        yield f"{name} masks its base's scores, and leaves ranks and losses to PyKEEN. Of the base alone:"
        yield from explanation(model.base, optimizer)
        return
    fused: list[str] = []
    left: dict[str, str] = {}
    cards = list({x.device for x in model.parameters() if x.is_cuda})
    for job, training, call in _calls(model, optimizer):
        try:
            with restoring(model), torch.random.fork_rng(cards), torch.no_grad(), listening(left):
                # BatchNorm updates its statistics in place.
                for module in model.train(training).modules():
                    module._buffers = {
                        key: x if x is None else x.clone() for key, x in module._buffers.items()
                    }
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
    mode = "training" if isinstance(model, InductiveERModel) else None
    hrt, count, loss = torch.zeros(2, 3, dtype=torch.int64), model.num_entities, model.loss
    batch = {"positives": hrt, "negatives": hrt[:, None], "pairs": hrt[:, :2], "target": torch.eye(2, count)}
    optimizer = optimizer or torch.optim.Adam([{"params": model.parameters()}])

    def scores() -> object:
        return scoring.score_hrt(model, hrt, mode=mode), scoring.score_t(model, hrt[:, :2], mode=mode)

    def ranks() -> object:
        return evaluation.ranks(
            RankBasedEvaluator(), scoring.Scorer(model, mode), hrt, hrt, ["tail"], None, True
        )

    return [
        ("scoring in eval mode", False, scores),
        ("scoring in training", True, scores),
        ("ranking", False, ranks),
        ("the sLCWA step", True, lambda: slcwa.process_batch(model, loss, mode, batch, 0, 2)),
        (
            "the LCWA loss",
            True,
            lambda: lcwa.process_batch(model, model.score_t, loss, count, mode, batch, 0, 2),
        ),
        (f"the step of {type(optimizer).__name__}", True, lambda: optimizers.groups_to_fuse(optimizer)),
    ]
