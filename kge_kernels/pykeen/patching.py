"""``patch``: the names in PyKEEN that are replaced, and their way back."""

from contextlib import ExitStack
from importlib import import_module
from unittest import mock

from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ERModel
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop
from pykeen.training.callbacks import OptimizerTrainingCallback

from . import evaluation, garbage, lcwa, optimizers, prediction, scoring, slcwa

REPLACEMENTS = [
    *[(ERModel, name, method) for name, method in scoring.METHODS.items()],
    (RankBasedEvaluator, "_evaluate_on_device", evaluation.evaluate_on_device),
    (
        import_module("pykeen.evaluation.evaluator"),
        "prepare_filter_triples",
        evaluation.prepare_filter_triples,
    ),
    (LCWATrainingLoop, "_create_training_data_loader", lcwa.create_training_data_loader),
    (LCWATrainingLoop, "_process_batch", lcwa.process_batch),
    (SLCWATrainingLoop, "_process_batch", slcwa.process_batch),
    (OptimizerTrainingCallback, "post_batch", optimizers.post_batch),
    (import_module("pykeen.training.training_loop"), "gc", garbage.Collector()),
    (import_module("pykeen.predict"), "consume_scores", prediction.consume_scores),
]


def is_patched() -> bool:
    return ERModel.score_hrt is scoring.score_hrt


def apply_patch() -> ExitStack:
    with ExitStack() as stack:
        if not is_patched():
            for owner, name, replacement in REPLACEMENTS:
                stack.enter_context(mock.patch.object(owner, name, replacement))
        return stack.pop_all()
