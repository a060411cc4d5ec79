"""Accelerated models give plain PyKEEN's scores, gradients, metrics and predictions."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from pykeen import evaluation, models, predict
from pykeen.evaluation import ogb_evaluator
from pykeen.nn import NodePieceRepresentation, message_passing, modules
from pykeen.triples import CoreTriplesFactory
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.pykeen import scoring
from tests.support.model_cases import perturb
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


@pytest.mark.parametrize("name", ["InductiveNodePiece", "InductiveNodePieceGNN"])
def test_inductive_models(name, capsys):
    factory = nations(inverse=True).training
    # The unseen graph has two entities more.
    more = torch.cat([factory.mapped_triples[::2], torch.tensor([[14, 0, 15], [15, 1, 14]])])
    unseen = CoreTriplesFactory(more, 16, factory.real_num_relations, create_inverse_triples=True)

    def run(model):
        hrt = some_triples()
        predicted = [model.predict(hrt[:size], "head", mode="testing") for size in (1, 5)]
        metrics = evaluate(model, evaluation.RankBasedEvaluator(mode="testing"))
        return predicted, metrics, steps(model, mode="training")

    factories = {"triples_factory": factory, "inference_factory": unseen, "test_factory": unseen}
    model = getattr(models, name)(embedding_dim=6, num_tokens=9, random_seed=0, **factories)
    model = perturb(model.double())
    assert len(fused(model, capsys)) == 6
    expected = run(copy.deepcopy(model))
    with kk.pykeen.patch(), forbidden(evaluation.Evaluator, "_evaluate_on_device"):
        assert_close(run(model), expected, equal_nan=True, **CLOSE)
    with forbidden(modules.DistMultInteraction, "forward"):
        kk.pykeen.accelerate(model).score_hrt(some_triples(), mode="validation")
    with pytest.raises(ValueError, match="does not support the transductive setting"):
        model.score_hrt(some_triples())


@pytest.mark.parametrize("interaction", ["rotate", "complex"])
@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.filterwarnings("ignore:(?s).*will be viewed as such")
def test_complex_interactions_on_real_vectors(interaction, encoded):
    def run(model):
        return scores(model), steps(model), evaluate(model)

    model = (
        make("NodePiece", True, interaction=interaction, embedding_dim=6) if encoded else custom(interaction)
    )
    expected = run(copy.deepcopy(model))
    with kk.pykeen.patch(), forbidden(type(model.interaction), "forward"):
        assert_close(run(model), expected, **CLOSE)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"edge_weighting": "inverseindegree", "activation": "relu", "num_layers": 3},
        {"edge_weighting": "inverseoutdegree", "use_bias": False, "edge_dropout": 0.0, "num_layers": 1},
        {"decomposition": "block", "decomposition_kwargs": {"num_blocks": 2}, "regularizer": "lp"},
    ],
)
@pytest.mark.parametrize("cache", [False, True])
def test_rgcn_passes_its_messages_through_the_kernels(settings, cache, capsys):
    def run(model):
        metrics = evaluate(model)
        model.post_parameter_update()
        trained = steps(model)
        model.entity_representations[0].targets[:500] = 3
        return metrics, trained, scores(model)

    model = make("RGCN", embedding_dim=6, **settings)
    model.entity_representations[0].cache = cache
    # PyKEEN's graph is a view of the dataset's triples.
    model = copy.deepcopy(model)
    assert "left to PyKEEN" not in explained(model, capsys)
    expected = run(copy.deepcopy(model))
    with kk.pykeen.patch(), forbidden(message_passing.Decomposition, "forward"):
        assert_close(run(model), expected, rtol=1e-3, atol=1e-4)


def test_an_rgcn_with_a_hooked_layer_is_left_to_pykeen(capsys):
    model = make("RGCN")
    model.entity_representations[0].layers[0].fwd.register_forward_hook(
        lambda module, inputs, output: -output
    )
    assert "left to PyKEEN: the work of its RGCNRepresentation" in explained(model, capsys)
    expected = scores(copy.deepcopy(model))
    assert_close(scores(kk.pykeen.accelerate(model)), expected, rtol=1e-3, atol=1e-4)


def test_tucker_trains_fused_on_pykeen_s_masks():
    model = make("TuckER", loss="bcewithlogits")
    expected = steps(copy.deepcopy(model))
    with kk.pykeen.patch(), forbidden(modules.TuckERInteraction, "forward"):
        assert_close(steps(model), expected, rtol=1e-3, atol=1e-4)


def sampled_evaluator():
    """Its negatives have repeats, true triples and the answers themselves."""
    factory, generator = nations().testing, torch.Generator().manual_seed(0)
    heads, tails = torch.randint(14, (2, factory.num_triples, 9), generator=generator)
    return evaluation.SampledRankBasedEvaluator(factory, head_negatives=heads, tail_negatives=tails)


@pytest.mark.parametrize(
    "cls", [evaluation.RankBasedEvaluator, evaluation.MacroRankBasedEvaluator, sampled_evaluator]
)
@pytest.mark.parametrize("inverse", [False, True])
def test_the_evaluation_loop(cls, inverse):
    def run():
        data = nations()
        loop = evaluation.LCWAEvaluationLoop(
            data.testing, cls(), model=model, additional_filter_triples=[data.training, data.testing]
        )
        indexes = [vars(index) for index in loop.dataset.filter_indices.values()]
        return indexes, loop.evaluate(use_tqdm=False, pin_memory=False).to_flat_dict()

    model = make("RotatE", inverse)
    expected = run()
    with kk.pykeen.patch(), forbidden(evaluation.LCWAEvaluationLoop, "process_batch"):
        assert_close(run(), expected, equal_nan=True, **CLOSE)


def test_the_ogb_evaluator_s_scores_are_fused():
    def run():
        arguments = {"evaluator": evaluation.RankBasedEvaluator(), "model": model, "target": "tail"}
        arguments |= {"mapped_triples": hrt, "negatives": hrt[:, ::2], "progress_bar": mock.Mock()}
        return ogb_evaluator._evaluate_ogb(batch_size=4, slice_size=model.num_entities, **arguments)

    model, hrt = make("TransE"), some_triples()
    expected = run()
    with kk.pykeen.patch(), forbidden(modules.TransEInteraction, "forward"):
        assert_close(run(), expected)


def test_an_evaluator_indexes_its_filter_again_only_when_it_changes():
    model, evaluator, known = (
        make("TransE"),
        evaluation.RankBasedEvaluator(),
        nations().training.mapped_triples.clone(),
    )

    def run():
        return evaluate(model, evaluator, additional_filter_triples=[known])

    with (
        kk.pykeen.patch(),
        mock.patch("kge_kernels.pykeen.evaluation.KnownTriples", wraps=kk.KnownTriples) as index,
    ):
        first = run()
        assert_close(run(), first, equal_nan=True)
        assert index.call_count == 1
        known[:, 2] = 0
        changed = run()
    assert_close(changed, run(), equal_nan=True)


def test_evaluated_triples_that_change_in_place_are_indexed_again():
    def run(model):
        evaluator, triples = evaluation.RankBasedEvaluator(), nations().testing.mapped_triples.clone()
        evaluator.evaluate(model, triples, use_tqdm=False)
        triples[:, 1] %= 3
        return evaluator.evaluate(model, triples, use_tqdm=False).to_flat_dict()

    assert_patch_keeps(make("TransE"), run)


@pytest.mark.parametrize(
    ("name", "loss"),
    [pytest.param("RGCN", "nssa", marks=pytest.mark.exhaustive_on_triton), ("DistMult", "bceaftersigmoid")],
)
def test_each_back_end(name, loss, device):
    def run(model):
        return steps(model), evaluate(model, sampled_evaluator())

    model = make(name, loss=loss, **{"num_layers": 1} if name == "RGCN" else {}).float().to(device)
    expected = run(copy.deepcopy(model))
    with kk.pykeen.patch(), forbidden(modules.DistMultInteraction, "forward"):
        assert_close(run(model), expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("entities", [[1, 1, *range(14)], list(range(9)), torch.arange(14) < 20])
def test_odd_subsets_rank_as_in_pykeen(entities):
    arguments = {"restrict_entities_to": entities, "do_time_consuming_checks": False}
    assert_patch_keeps(make("TransE"), lambda model: evaluate(model, **arguments))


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
        (sampled_evaluator, {}),
    ],
)
def test_all_metrics(cls, arguments):
    model = make("TransE")
    expected = evaluate(model, cls(), **arguments)
    with kk.pykeen.patch(), forbidden(evaluation.Evaluator, "_evaluate_on_device"):
        assert_close(evaluate(model, cls(), **arguments), expected, equal_nan=True, **CLOSE)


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
