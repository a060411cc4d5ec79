"""Whole programs under ``patch`` and ``accelerate``: copies, nested patches, pipelines and checkpoints."""

import contextlib
import copy
import pickle
import subprocess
import sys

import pytest
import torch
from pykeen import models, predict
from pykeen.hpo import hpo_pipeline
from pykeen.nn import modules
from pykeen.pipeline import pipeline
from torch import nn
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.pykeen import __main__ as launcher
from kge_kernels.pykeen import scoring
from kge_kernels.pykeen.patching import REPLACEMENTS
from tests.support.model_cases import DIM, perturb
from tests.support.pykeen_cases import (
    Doubled,
    custom,
    evaluate,
    forbidden,
    make,
    nations,
    scores,
    some_triples,
)

pytestmark = pytest.mark.usefixtures("quick_epochs")


def test_copies_and_pickles():
    model = make("ComplEx")
    expected = scores(model)
    assert kk.pykeen.accelerate(kk.pykeen.accelerate(model)) is model
    saved, clone = pickle.dumps(model), copy.deepcopy(model)
    assert b"kge_kernels" not in saved
    assert_close(kk.pykeen.convert(model).score_hrt(some_triples()), expected[0])
    perturb(model)
    assert_close(scores(pickle.loads(saved)), expected)
    with forbidden(modules.ComplExInteraction, "forward"):
        assert_close(scores(clone), expected)
        assert not torch.allclose(scores(model)[0], expected[0])


def test_leaving_the_context_restores_pykeen():
    def names():
        return [vars(owner).get(name) for owner, name, _ in REPLACEMENTS]

    before, model = names(), make("DistMult")
    with pytest.raises(ZeroDivisionError), kk.pykeen.patch():
        with kk.pykeen.patch():
            scores(model)
        assert names() == [replacement for *_, replacement in REPLACEMENTS]
        raise ZeroDivisionError
    assert names() == before
    with forbidden(modules.DistMultInteraction, "forward"), pytest.raises(AssertionError, match="ran"):
        scores(model)


def test_overlapping_patches_last_until_both_are_closed():
    theirs, first = models.ERModel.score_t, kk.pykeen.patch()
    with kk.pykeen.patch():
        first.close()
        first.close()
        assert models.ERModel.score_t is scoring.score_t
    assert models.ERModel.score_t is theirs


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="must be a PyKEEN model, got Linear"):
        kk.pykeen.accelerate(nn.Linear(1, 1))
    monkeypatch.setattr("pykeen.version.VERSION", "2.0.0")
    for call in (
        kk.pykeen.patch,
        lambda: kk.pykeen.accelerate(custom()),
        lambda: kk.pykeen.explain(custom()),
        lambda: kk.pykeen.convert(custom()),
    ):
        with pytest.raises(RuntimeError, match=r"2\.0\.0 is installed"):
            call()


@pytest.mark.parametrize(
    ("name", "inverse"),
    [("TransE", False), ("RotatE", False), ("ConvE", True), ("NodePiece", True), ("RGCN", False)],
)
def test_ranking_and_top_k_take_a_pykeen_model(name, inverse):
    model, hrt = make(name, inverse), some_triples()
    plain, known = copy.deepcopy(model), nations().training.mapped_triples
    for target, pairs, answers in (("tail", hrt[:, :2], hrt[:, 2:]), ("head", hrt[:, 1:], hrt[:, :1])):
        expected = plain.predict(hrt, target).detach()
        assert_close(kk.topk(model, pairs, 3, target).values, expected.topk(3).values, rtol=1e-4, atol=1e-4)
        above = (expected > expected.gather(1, answers) + 1e-9).sum(1)
        assert torch.equal(kk.rank(model, hrt, target).optimistic, above + 1)
    best = kk.topk_triples(model, 2)
    assert_close(best.values, plain.predict_hrt(best.triples).squeeze(1), rtol=1e-4, atol=1e-4)
    mrr = kk.evaluate(model, nations().testing.mapped_triples[::7], known).mrr
    assert mrr == pytest.approx(evaluate(plain)["both.realistic.inverse_harmonic_mean_rank"])
    assert all(module.training for module in model.modules())
    assert getattr(model.entity_representations[0], "enriched_embeddings", None) is None


def test_ranking_says_what_it_cannot_take_of_a_pykeen_model():
    with pytest.raises(ValueError, match=r"cannot score this ERModel: .*overrides forward"):
        kk.rank(custom(Doubled()), some_triples())
    with pytest.warns(UserWarning, match="scores are raw") as caught:
        kk.topk(make("sigmoid"), some_triples()[:, :2], 1)
    assert caught[0].filename == __file__


PROGRAM = """
import sys, beside
from pykeen.models import ERModel
print(__name__, sys.argv[1:], ERModel.score_t.__module__)
sys.exit(3)
"""


def test_a_script_runs_under_the_patch(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "beside.py").touch()
    command = [sys.executable, "-m", "kge_kernels.pykeen", tmp_path / "program.py", "-m", "x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', 'x'] kge_kernels.pykeen.scoring\n")


def test_pykeen_s_command_line_runs_under_the_patch(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    with contextlib.ExitStack() as patches, forbidden(modules.DistMultInteraction, "forward"):
        monkeypatch.setattr(launcher, "patch", lambda: patches.enter_context(kk.pykeen.patch()))
        with pytest.raises(SystemExit, match="0"):
            launcher.main(["-m", "pykeen", "train", "distmult", "--dataset=nations", "--number-epochs=1"])
    assert "inverse_harmonic_mean_rank" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "usage"), (["-m"], "usage"), (["no.py"], "no script")]
)
def test_the_launcher_needs_a_program(arguments, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(SystemExit, match=message):
        launcher.main(arguments)


def run_pipeline(epochs=2, train=None, **arguments):
    if "interaction" not in arguments:
        arguments |= {"model": "ComplEx", "model_kwargs": {"embedding_dim": DIM}}
    arguments |= {"epochs": epochs, "training_kwargs": train}
    return pipeline(dataset=nations(), random_seed=0, device="cpu", use_tqdm=False, **arguments)


def assert_same_result(actual, expected):
    assert_close(actual.losses, expected.losses, rtol=1e-4, atol=0)
    assert actual.get_metric("mrr") == pytest.approx(expected.get_metric("mrr"), abs=2e-3)


@pytest.mark.parametrize("loop", ["slcwa", "lcwa"])
def test_pipeline_with_early_stopping_and_predictions(loop, tmp_path):
    def run():
        stopper = {"frequency": 1, "patience": 1, "relative_delta": 0.5, "best_model_path": tmp_path / "best"}
        result = run_pipeline(5, training_loop=loop, stopper="early", stopper_kwargs=stopper)
        tails = predict.predict_target(
            result.model, head="usa", relation="embassy", triples_factory=result.training
        )
        best = predict.predict_all(result.model, k=5, batch_size=256)
        return result, (tails.df["tail_id"].tolist(), tails.df["score"].tolist(), best.result, best.scores)

    expected, predictions = run()
    with kk.pykeen.patch():
        actual, own = run()
        actual.save_to_directory(tmp_path / "saved")
    assert len(actual.losses) == 2
    assert_same_result(actual, expected)
    assert_close(own, predictions, rtol=1e-3, atol=1e-3)
    assert b"kge_kernels" not in (tmp_path / "saved" / "trained_model.pkl").read_bytes()


@pytest.mark.parametrize("patched_first", [False, True])
def test_checkpoints_resume_on_the_other_side(patched_first, tmp_path):
    train = {"checkpoint_name": "run.pt", "checkpoint_directory": tmp_path, "checkpoint_frequency": 0}
    for epochs, patched in ((1, patched_first), (2, not patched_first)):
        with kk.pykeen.patch() if patched else contextlib.nullcontext():
            result = run_pipeline(epochs, dict(train))
    assert_same_result(result, run_pipeline(2))


def test_hpo_pipeline():
    def run():
        result = hpo_pipeline(
            dataset=nations(),
            model="DistMult",
            model_kwargs={"embedding_dim": DIM, "random_seed": 0},
            training_kwargs={"num_epochs": 1, "batch_size": 512, "use_tqdm": False},
            sampler="random",
            sampler_kwargs={"seed": 0},
            n_trials=2,
            device="cpu",
        )
        return [(trial.params, trial.value) for trial in result.study.trials]

    expected = run()
    with kk.pykeen.patch(), forbidden(modules.DistMultInteraction, "forward"):
        actual = run()
    assert "negative_sampler.num_negs_per_pos" in actual[0][0]
    assert actual == [(params, pytest.approx(value, abs=2e-3)) for params, value in expected]


@pytest.mark.parametrize("patched", [False, True])
def test_our_interactions_in_pykeen_s_entry_points(patched):
    dimensions = {"d": DIM, "k": 2, "kd": 0, "kdd": 0}  # PyKEEN asks for whole shapes too.
    expected = run_pipeline(1, interaction=modules.NTNInteraction(), dimensions=dimensions)
    with kk.pykeen.patch() if patched else contextlib.nullcontext():
        assert_same_result(
            run_pipeline(1, interaction=kk.nn.NTNInteraction(), dimensions=dimensions), expected
        )
        made = [
            models.make_model(
                DIM, source.TransEInteraction(p=1), triples_factory=nations().training, random_seed=0
            )
            for source in (kk.nn, modules)
        ]
        assert_close(scores(made[0]), scores(made[1]))
