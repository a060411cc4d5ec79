"""``patch``: the names in PyKEEN that are replaced, and their way back."""

import threading
from contextlib import ExitStack
from importlib import import_module
from inspect import ismodule
from typing import Any
from unittest import mock

from pykeen.evaluation import RankBasedEvaluator
from pykeen.evaluation.evaluation_loop import FilterIndex, LCWAEvaluationLoop
from pykeen.models import ERModel
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop
from pykeen.training.callbacks import OptimizerTrainingCallback

from . import evaluation, garbage, lcwa, optimizers, prediction, scoring, slcwa
from .inspection import is_foreign

REPLACEMENTS: list[tuple[Any, str, Any]] = [
    *[(ERModel, name, method) for name, method in scoring.METHODS.items()],
    (RankBasedEvaluator, "_evaluate_on_device", evaluation.evaluate_on_device),
    (
        import_module("pykeen.evaluation.evaluator"),
        "prepare_filter_triples",
        evaluation.prepare_filter_triples,
    ),
    (LCWAEvaluationLoop, "evaluate", evaluation.evaluate_loop),
    (FilterIndex, "from_df", classmethod(evaluation.filter_index)),
    (LCWATrainingLoop, "_create_training_data_loader", lcwa.create_training_data_loader),
    (LCWATrainingLoop, "_process_batch_static", staticmethod(lcwa.process_batch)),
    (SLCWATrainingLoop, "_process_batch_static", staticmethod(slcwa.process_batch)),
    (OptimizerTrainingCallback, "post_batch", optimizers.post_batch),
    (import_module("pykeen.training.training_loop"), "gc", garbage.Collector()),
    (import_module("pykeen.predict"), "consume_scores", prediction.consume_scores),
]
_lock, _undo = threading.Lock(), ExitStack()
_open_patches = 0


def apply_patch() -> ExitStack:
    global _open_patches
    with _lock:
        if not _open_patches:
            _check_replaceable()
            for owner, name, replacement in REPLACEMENTS:
                _undo.enter_context(mock.patch.object(owner, name, replacement))
        _open_patches += 1
    handle = ExitStack()
    handle.callback(_close_patch)
    return handle


def _close_patch() -> None:
    global _open_patches
    with _lock:
        _open_patches -= 1
        if not _open_patches:
            _undo.close()


def _check_replaceable() -> None:
    for owner, name, _ in REPLACEMENTS:
        theirs = getattr(owner, name)
        if not ismodule(theirs) and is_foreign(theirs):
            raise RuntimeError(
                f"cannot patch PyKEEN, since {owner.__name__}.{name} was replaced by {theirs!r}"
            )
