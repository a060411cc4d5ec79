"""Accelerated models give plain PyKEEN's scores, gradients, metrics and predictions."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from pykeen import evaluation, models, predict
from pykeen.nn import NodePieceRepresentation, modules
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.pykeen import scoring
from tests.support.pykeen_cases import (
    CLOSE,
    INTERACTIONS,
    SINGLE,
    VARIANTS,
    assert_patch_keeps,
    custom,
    evaluate,
    explained,
    forbidden,
    fused,
    make,
    nations,
    scores,
    some_triples,
    steps,
)

#: These need other data or another model, and have tests of their own.
SPECIAL = ["CooccurrenceFilteredModel", "FixedModel", "InductiveNodePiece", "InductiveNodePieceGNN"]
# PyKEEN cannot construct its DistMultLiteralGated.
MODELS = sorted({cls.__name__ for cls in models.model_resolver} - {*SPECIAL, "DistMultLiteralGated"})
# PyKEEN's R-GCN refuses inverse triples, and these two need them.
CASES = [
    (name, inverse)
    for name in [*MODELS, *INTERACTIONS, *VARIANTS]
    for inverse in (False, True)
    if (name, inverse) not in [("RGCN", True), ("NodePiece", False), ("CompGCN", False)]
]


@pytest.mark.parametrize(("name", "inverse"), CASES)
def test_every_model(name, inverse, capsys):
    plain, model = make(name, inverse), kk.pykeen.accelerate(make(name, inverse))
    close = {"rtol": 1e-3, "atol": 1e-4} if name in SINGLE else CLOSE
    assert repr(model) == repr(plain) and list(model.state_dict()) == list(plain.state_dict())
    assert "scoring in eval mode" in fused(model, capsys)
    expected = scores(plain)
    alone = kk.pykeen.accelerate(make(name, inverse))
    owner = next(cls for cls in type(model.interaction).__mro__ if "forward" in vars(cls))
    with forbidden(owner, "forward"):
        assert_close([scores(model), scores(alone)], [expected] * 2, **close)
    expected, metrics = steps(plain), evaluate(plain)
    assert_close((steps(alone), evaluate(alone)), (expected, metrics), **close)
    with kk.pykeen.patch():
        assert_close(steps(model), expected, **close)
        with forbidden(evaluation.Evaluator, "_evaluate_on_device", when=name != "sigmoid"):
            assert_close(evaluate(model), metrics, **close)
    assert_close(model.state_dict(), plain.state_dict(), **close)


@pytest.mark.parametrize(
    "entities",
    [
        {"dropout": 0.3, "regularizer": "lp"},
        {"normalizer": "normalize", "regularizer": "powersum"},
        {"normalizer": "softmax", "normalizer_kwargs": {"dim": 0}},
        {"normalizer": "normalize", "normalizer_kwargs": {"dim": -1}, "regularizer": "powersum"},
        {"normalizer": "normalize", "normalizer_kwargs": {"dim": -1, "p": 1}, "regularizer": "normlimit"},
        {"regularizer": "normlimit"},
        {"regularizer": "lp", "regularizer_kwargs": {"dim": 0}},
    ],
)
def test_representation_settings(entities):
    def run(model):
        return scores(model), steps(model), evaluate(model), predict.predict_all(model, k=3).scores

    assert_patch_keeps(custom(**entities), run)


@pytest.mark.parametrize("inverse", [False, True])
def test_the_filtered_and_the_fixed_model(inverse, capsys):
    factory = nations(inverse).training
    plain = models.CooccurrenceFilteredModel(triples_factory=factory, base="ComplEx", random_seed=0).double()

    def run(model):
        hrt = some_triples()
        return [model.predict(hrt, target).detach() for target in ("head", "tail")], evaluate(model)

    expected, model = (run(plain), steps(plain)), kk.pykeen.accelerate(copy.deepcopy(plain))
    for context in (contextlib.nullcontext, kk.pykeen.patch):
        with context(), forbidden(modules.ComplExInteraction, "forward"):
            assert_close((run(model), steps(model)), expected, **CLOSE)
    assert "ComplEx is accelerated" in explained(model, capsys)
    assert b"kge_kernels" not in pickle.dumps(model)
    assert_patch_keeps(kk.pykeen.accelerate(models.FixedModel(triples_factory=factory)), run)


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (evaluation.RankBasedEvaluator, {}),
        (evaluation.RankBasedEvaluator, {"additional_filter_triples": None, "targets": ["tail"]}),
        (
            evaluation.RankBasedEvaluator,
            {"restrict_entities_to": list(range(9)), "pre_filtered_triples": False},
        ),
        (evaluation.MacroRankBasedEvaluator, {}),
    ],
)
def test_all_metrics(cls, arguments):
    assert_patch_keeps(make("TransE"), lambda model: evaluate(model, cls(), **arguments))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_diverged_and_tied_scores_rank_as_in_pykeen(value):
    model = make("TransE")
    model.entity_representations[0]._embeddings.weight.data[2:5] = value
    assert_patch_keeps(model, evaluate)


def test_a_diverged_encoder_ranks_as_in_pykeen():
    model = make("NodePiece", inverse=True)
    next(model.entity_representations[0].parameters()).data.fill_(float("nan"))
    assert_patch_keeps(model, evaluate)


@pytest.mark.parametrize("slice_size", [5, None])
def test_entities_that_do_not_fit_are_encoded_in_slices(slice_size, monkeypatch):
    model = make("NodePiece", inverse=True)
    expected, theirs = evaluate(model), NodePieceRepresentation._plain_forward

    def encode(self, indices=None):
        if indices is None:
            # A GPU reports it, and PyKEEN then finds a slice size. On a CPU the user must give one.
            raise AssertionError("the process is killed") if slice_size else torch.OutOfMemoryError()
        return theirs(self, indices)

    monkeypatch.setattr(NodePieceRepresentation, "_plain_forward", encode)
    with kk.pykeen.patch():
        assert_close(evaluate(model, slice_size=slice_size), expected)


@pytest.mark.parametrize("target", ["head", "relation", "tail"])
@pytest.mark.parametrize("k", [7, None])
def test_predict_all_takes_its_queries_together(target, k):
    model = make("RotatE").float()
    expected = predict.predict_all(model, k=k, target=target)
    with kk.pykeen.patch(), mock.patch.object(scoring, "_score_pairs", wraps=scoring._score_pairs) as calls:
        actual = predict.predict_all(model, k=k, target=target)
    assert calls.call_count == 1
    assert_close(actual.scores, expected.scores)
    assert k is None or torch.equal(actual.result, expected.result)
