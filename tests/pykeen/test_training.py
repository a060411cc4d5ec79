"""Patched training loops take plain PyKEEN's steps."""

import copy
import functools
import gc
import pickle
from unittest import mock

import pytest
import torch
from pykeen import models, training
from pykeen.nn import modules
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.models import swept
from kge_kernels.plans.plan import Plan
from kge_kernels.pykeen import garbage, lcwa
from tests.support.pykeen_cases import CLOSE, assert_patch_keeps, forbidden, make, nations, step, steps

pytestmark = pytest.mark.usefixtures("quick_epochs")


@pytest.mark.parametrize(
    "name",
    ["ComplEx", "RotatE", "NTN", "TransR", "ConvE", "ERMLP", "UM", "clamped", "MuRE", "BoxE", "AutoSF"],
)
@pytest.mark.parametrize(
    ("loss", "reduction", "smoothing", "target"),
    [
        ("bcewithlogits", "mean", 0.1, "tail"),
        ("bcewithlogits", "sum", 0.0, "head"),
        ("crossentropy", "mean", 0.1, "tail"),
        ("crossentropy", "sum", 0.0, "head"),
        ("softplus", "mean", 0.0, "tail"),
        ("softplus", "mean", 0.1, "tail"),
        ("marginranking", "mean", 0.0, "head"),
        ("softmarginranking", "sum", 0.0, "tail"),
        ("nssa", "mean", 0.0, "tail"),
        ("nssa", "sum", 0.0, "head"),
        ("crossentropy", "mean", 0.0, "relation"),
    ],
)
def test_lcwa_losses(name, loss, reduction, smoothing, target):
    model = make(name, loss=loss, loss_kwargs={"reduction": reduction}).double()
    other = copy.deepcopy(model)
    expected = step(model, training.LCWATrainingLoop, smoothing, target=target)
    fused = target != "relation" and (loss, smoothing) != ("softplus", 0.1)
    with kk.pykeen.patch(), forbidden(lcwa, "_their_step", when=fused):
        # PyKEEN's labels are float32.
        actual = step(other, training.LCWATrainingLoop, smoothing, target=target)
    assert_close(actual, expected, rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("name", ["DistMult", "TransE", "ConvE"])
@pytest.mark.parametrize(("scale", "reduction"), [(0.2, "mean"), (0.2, "sum"), (300, "mean")])
def test_the_loss_after_a_sigmoid_saturates_as_in_pykeen(name, scale, reduction):
    model = make(name, loss="bceaftersigmoid", loss_kwargs={"reduction": reduction}).float()
    model.entity_representations[0]._embeddings.weight.data *= scale
    other = copy.deepcopy(model)
    expected = step(model, training.LCWATrainingLoop, 0.1)
    with kk.pykeen.patch(), forbidden(type(model.loss), "forward", when=scale < 1):
        assert_close(step(other, training.LCWATrainingLoop, 0.1), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["DistMult", "RESCAL", "ERMLPE", "NodePiece"])
def test_autocast_errs_no_more_than_pykeen_s(name):
    def run(model):
        results = steps(model)
        return torch.cat([x.flatten() for loss, grads, _ in results for x in (loss, *grads)]), results[1][2]

    model = make(
        name, True, loss="bcewithlogits", **{"aggregation": "mlp"} if name == "NodePiece" else {}
    ).float()
    exact, _ = run(copy.deepcopy(model))
    with torch.autocast("cpu"):
        expected, random = run(copy.deepcopy(model))
    with torch.autocast("cpu"), kk.pykeen.patch(), forbidden(type(model.interaction), "forward"):
        actual, same_random = run(model)
    assert (actual - exact).norm() <= 2 * (expected - exact).norm() + 1e-6 * exact.norm()
    assert same_random == random


@pytest.mark.parametrize("name", ["ComplEx", "RESCAL"])
@pytest.mark.parametrize("triples", [1, 40])
@pytest.mark.parametrize("scored", [False, True])
def test_regularizers_on_few_and_on_many_rows(name, triples, scored, monkeypatch):
    monkeypatch.setattr(swept, "_LARGE_TABLE", 1)

    def term(model):
        scores = model.train().score_hrt(nations().training.mapped_triples[::31][:triples])
        value = model.collect_regularization_term() + (scores.sum() if scored else 0)
        return value, torch.autograd.grad(value, list(model.parameters()))

    assert_patch_keeps(make(name), term)


@pytest.mark.parametrize("name", ["TransE", "DistMult", "RotatE", "RESCAL"])
def test_repeated_steps_are_replayed_and_follow_each_change(name):
    def run(model):
        results = []
        for i in range(14):
            if i == 7 and name == "TransE":
                model.interaction.p = 2
            if i == 7 and name == "DistMult":
                model.relation_representations[0].regularizer.p = 3.0
            for weight in model.parameters():
                weight.data = weight.data.roll(1, 0)
            results.append(step(model, training.SLCWATrainingLoop))
        return results

    with mock.patch.object(Plan, "replay", autospec=True, side_effect=Plan.replay) as replay:
        assert_patch_keeps(make(name), run)
    # The scores, and DistMult's penalty.
    assert len({id(call.args[0]) for call in replay.call_args_list}) >= (3 if name == "DistMult" else 1)


@pytest.mark.parametrize("loss", ["marginranking", "nssa", "crossentropy", "bcewithlogits"])
@pytest.mark.parametrize("filtered", [False, True])
def test_slcwa_scores_a_batch_in_one_call(loss, filtered):
    sampler = {"num_negs_per_pos": 5, "filtered": filtered, "filterer": "python-set" if filtered else None}
    run = functools.partial(step, make("ComplEx", loss=loss), training.SLCWATrainingLoop)
    expected = run(negative_sampler_kwargs=sampler)
    with kk.pykeen.patch(), forbidden(models.ERModel, "score_hrt"):
        assert_close(run(negative_sampler_kwargs=sampler), expected, **CLOSE)


@pytest.mark.parametrize(
    ("optimizer", "settings", "fused"),
    [
        ("adam", {}, True),
        ("adam", {"decoupled_weight_decay": True, "weight_decay": 0.1, "amsgrad": True}, True),
        ("adam", {"foreach": False}, False),
        ("adagrad", {"lr_decay": 0.1, "weight_decay": 0.01}, True),
        ("sgd", {"lr": 0.1}, True),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}, True),
    ],
)
def test_the_optimizer_keeps_its_state_and_settings(optimizer, settings, fused, monkeypatch):
    name = "_fused_adamw_" if "decoupled_weight_decay" in settings else f"_fused_{optimizer}_"
    kernel = mock.Mock(wraps=getattr(torch, name))
    monkeypatch.setattr(torch, name, kernel)

    def run():
        model, factory = make("DistMult"), nations().training
        loop = training.SLCWATrainingLoop(
            model=model,
            triples_factory=factory,
            optimizer=optimizer,
            optimizer_kwargs=settings,
            lr_scheduler="exponential",
            lr_scheduler_kwargs={"gamma": 0.5},
        )
        loop.train(factory, 2, 512, use_tqdm=False, pin_memory=False)
        return str(loop.optimizer), (model.state_dict(), loop.optimizer.state_dict()["state"])

    expected = run()
    with kk.pykeen.patch():
        actual = run()
    assert (actual[0], kernel.called) == (expected[0], fused)
    assert_close(actual[1], expected[1], **CLOSE)


def sampled(name, **arguments):
    return {"negative_sampler": name, "negative_sampler_kwargs": {"num_negs_per_pos": 3, **arguments}}


WEIGHTED = {"loss_weighter": "relation", "loss_weighter_kwargs": {"weights": torch.linspace(0.1, 2, 55)}}
CLIPPED = {"callbacks": "gradient-norm-clipping", "callbacks_kwargs": {"max_norm": 0.01}}


@pytest.mark.parametrize(
    ("kind", "loss", "of_loop", "of_training"),
    [
        ("slcwa", "nssa", sampled("bernoulli", filtered=True), {"sub_batch_size": 33}),
        ("slcwa", "softplus", sampled("pseudotyped"), {"label_smoothing": 0.1}),
        ("slcwa", "infonce", sampled("basic", corruption_scheme=["head", "relation"]), CLIPPED),
        ("slcwa", "bcewithlogits", WEIGHTED, {}),
        ("lcwa", "bcewithlogits", WEIGHTED, {}),
        ("lcwa", "bcewithlogits", {}, {"slice_size": 5}),
        ("lcwa", "crossentropy", {}, {"sub_batch_size": 33, "label_smoothing": 0.1, **CLIPPED}),
        ("lcwa", "nssa", {}, {"sub_batch_size": 33}),
        ("symmetriclcwa", "crossentropy", {}, {}),
    ],
)
def test_training_settings(kind, loss, of_loop, of_training):
    def run(model):
        torch.manual_seed(0)
        factory = nations().validation
        loop = training.training_loop_resolver.make(
            kind, of_loop, model=model, triples_factory=factory, automatic_memory_optimization=False
        )
        history = loop.train(factory, 2, 100, use_tqdm=False, pin_memory=False, **of_training)
        return history, model.state_dict(), torch.rand(())

    assert_patch_keeps(make("ComplEx", loss=loss), run)


@pytest.mark.parametrize("loss", ["bcewithlogits", "mse"])
def test_an_lcwa_loop_from_before_the_patch_is_fused(loss):
    factory = nations().training
    loop = training.LCWATrainingLoop(model=make("DistMult", loss=loss).float(), triples_factory=factory)

    def run(loop):
        torch.manual_seed(0)
        return loop.train(factory, 1, 512, use_tqdm=False, pin_memory=False)

    expected, method = run(copy.deepcopy(loop)), loop.score_method
    with kk.pykeen.patch(), forbidden(modules.DistMultInteraction, "forward"):
        assert run(loop) == pytest.approx(expected, rel=1e-5)
    assert loop.score_method is method


def test_sparse_batches_give_pykeen_s_labels_after_pickling():
    def batch(model):
        torch.manual_seed(0)
        factory = nations().training
        loop = training.LCWATrainingLoop(model=model, triples_factory=factory)
        loader = loop._create_training_data_loader(factory, sampler=None, batch_size=9, shuffle=True)
        first = copy.copy(pickle.loads(pickle.dumps(next(iter(loader)))))
        return "target" in first, first.get("target"), first.get("weights"), first["pairs"], first["target"]

    assert_patch_keeps(make("DistMult"), batch)


def test_garbage_is_collected_for_a_small_share_of_the_time(monkeypatch):
    now, collected = [0.0], []

    def collect():
        collected.append(now[0])
        now[0] += 1

    monkeypatch.setattr(garbage, "monotonic", lambda: now[0])
    monkeypatch.setattr(gc, "collect", collect)
    collector = garbage.Collector()
    for _ in range(7):
        collector.collect()
        now[0] += 8
    assert collected == [0, 25, 50]
