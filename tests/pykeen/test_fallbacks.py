"""What the kernels cannot reproduce is left to PyKEEN, and ``explain`` says why."""

import copy
import functools

import pytest
import torch
from pykeen import evaluation, losses, models, regularizers, training
from pykeen.models import baseline
from pykeen.nn import Embedding, modules
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import kge_kernels as kk
from kge_kernels.pykeen.patching import is_patched
from tests.support.model_cases import DIM
from tests.support.pykeen_cases import (
    CLOSE,
    Doubled,
    assert_patch_keeps,
    custom,
    evaluate,
    explained,
    make,
    nations,
    scores,
    some_triples,
    steps,
)


def test_a_normalizer_that_depends_on_the_batch_s_shape_is_explained(capsys):
    assert "depend on the batch's shape" in explained(custom(normalizer="normalize"), capsys)
    assert "fused filtered rank" in explained(make("PairRE"), capsys)


def test_explaining_leaves_an_encoder_s_cache_empty(capsys):
    model = make("RGCN")
    explained(model, capsys)
    assert model.entity_representations[0].enriched_embeddings is None


@pytest.mark.parametrize("name", ["InductiveNodePiece", "InductiveNodePieceGNN"])
def test_inductive_models_are_left_to_pykeen(name, capsys):
    factory = nations(inverse=True).training
    factories = dict.fromkeys(("triples_factory", "inference_factory", "test_factory"), factory)

    def run(prepare):
        model = prepare(getattr(models, name)(embedding_dim=DIM, random_seed=0, **factories))
        assert "left to PyKEEN" in explained(model, capsys)
        return steps(model, mode="training"), evaluate(model, evaluation.RankBasedEvaluator(mode="testing"))

    expected = run(lambda model: model)
    with kk.pykeen.patch():
        assert_close(run(kk.pykeen.accelerate), expected, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("cls", [baseline.MarginalDistributionBaseline, baseline.SoftInverseTripleBaseline])
def test_baselines_are_left_to_pykeen(cls, capsys):
    model = cls(triples_factory=nations().training)
    pairs = some_triples()[:, :2]
    expected = model.score_t(pairs)
    with kk.pykeen.patch():
        assert_close(kk.pykeen.accelerate(model).score_t(pairs), expected)
    assert "left to PyKEEN" in explained(model, capsys)


def altered(function):
    """A function with another result, which changes ranks too."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        return tree_map_only(torch.Tensor, torch.sin, function(*args, **kwargs))

    return call


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modules.DistMultInteraction, "forward"),
        (modules.Interaction, "score"),
        (Embedding, "_plain_forward"),
        (models.ERModel, "_get_representations"),
        (models.Model, "predict_t"),
        (losses.BCEWithLogitsLoss, "forward"),
        (training.SLCWATrainingLoop, "_process_batch_static"),
        (training.LCWATrainingLoop, "_process_batch_static"),
    ],
)
def test_a_method_replaced_on_pykeen_s_class_is_used(owner, name, monkeypatch):
    method = altered(getattr(owner, name))
    model = make("DistMult", loss="bcewithlogits")
    monkeypatch.setattr(owner, name, staticmethod(method) if "static" in name else method)
    assert_patch_keeps(model, lambda model: (scores(model), steps(model), evaluate(model)))


def test_a_replaced_way_to_rank_is_used(monkeypatch):
    theirs = evaluation.RankBasedEvaluator.process_scores_

    def reverse(self, scores, true_scores, **arguments):
        theirs(self, scores=-scores, true_scores=-true_scores, **arguments)

    monkeypatch.setattr(evaluation.RankBasedEvaluator, "process_scores_", reverse)
    assert_patch_keeps(make("DistMult"), evaluate)


def test_patch_does_not_overwrite_a_replaced_method(monkeypatch):
    monkeypatch.setattr(models.ERModel, "score_t", altered(models.ERModel.score_t))
    with pytest.raises(RuntimeError, match=r"ERModel\.score_t was replaced"):
        kk.pykeen.patch()
    assert not is_patched()


@pytest.mark.parametrize(
    "name", ["boxe_kg_arity_position_score", "compute_box", "point_to_box_distance", "product_normalize"]
)
def test_a_part_of_boxe_s_formula_is_used(name, monkeypatch, capsys):
    model, method = make("BoxE"), altered(getattr(modules.BoxEInteraction, name))
    monkeypatch.setattr(modules.BoxEInteraction, name, staticmethod(method))
    assert_patch_keeps(model, scores)
    assert f"{name} was replaced" in explained(model, capsys)


def test_a_regularizer_s_own_update_gets_pykeen_s_order():
    class OfHeads(regularizers.LpRegularizer):
        calls = 0

        def update(self, *tensors):
            self.calls += 1
            if self.calls % 2:
                super().update(*tensors)

    assert_patch_keeps(custom(regularizer=OfHeads), steps)


def test_what_overrides_the_formula_is_left_alone(capsys):
    class Negated(models.ERModel):
        def score_t(self, *args, **kwargs):
            return -super().score_t(*args, **kwargs)

    hooked, changed = kk.pykeen.accelerate(custom()), kk.pykeen.accelerate(make("ERMLPE"))
    scores(changed)
    hooked.interaction.register_forward_hook(lambda module, inputs, output: -output)
    changed.interaction.mlp[4] = nn.Tanh()
    quate, transformer = make("QuatE"), kk.pykeen.accelerate(make("Transformer"))
    scores(transformer)
    quate.interaction.table = -quate.interaction.table
    transformer.interaction.transformer.layers[1].norm_first = True
    for model, reason in [
        (quate, "multiplication table"),
        (transformer, "settings of its Transformer"),
        (custom(Doubled()), "overrides forward"),
        (custom(cls=Negated), "overrides score_t"),
        (custom("complex"), "is real"),
        (make("NTN", non_linearity=nn.Softmax(-1)), "elementwise"),
        (custom().bfloat16(), "bfloat16"),
        (hooked, "forward hook"),
        (changed, "mlp.4 is Tanh"),
    ]:
        plain = copy.copy(model)
        expected = scores(plain), evaluate(plain)
        with kk.pykeen.patch():
            assert_close((scores(kk.pykeen.accelerate(model)), evaluate(model)), expected, rtol=0, atol=0)
        assert reason in explained(model, capsys)
