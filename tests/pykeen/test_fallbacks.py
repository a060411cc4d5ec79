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
from kge_kernels.pykeen import fallbacks, scoring
from tests.support.pykeen_cases import (
    Doubled,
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


def test_a_normalizer_that_depends_on_the_batch_s_shape_is_explained(capsys):
    assert "depend on the batch's shape" in explained(custom(normalizer="normalize"), capsys)
    assert "ranking" in fused(make("PairRE"), capsys)


@pytest.mark.parametrize("name", ["RGCN", "ConvE", "ComplEx"])
def test_explaining_changes_nothing(name, capsys):
    model = make(name)
    model.interaction.eval()
    other = copy.deepcopy(model)
    random = torch.get_rng_state()
    explained(model, capsys)
    assert torch.equal(torch.get_rng_state(), random)
    assert [x.training for x in model.modules()] == [x.training for x in other.modules()]
    assert_close((model.state_dict(), steps(model)), (other.state_dict(), steps(other)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("NodePiece", {"interaction": "rotate"}), ("NodePiece", {}), ("ConvKB", {"hidden_dropout_rate": 0.2})],
)
@pytest.mark.parametrize("mode", ["eval mode", "training"])
@pytest.mark.filterwarnings("ignore:(?s).*will be viewed as such")
def test_explain_says_fused_where_pykeen_s_formula_does_not_run(name, arguments, mode, capsys):
    model = make(name, inverse=True, **arguments)
    says_fused = f"scoring in {mode}" in fused(model, capsys)
    with kk.pykeen.patch(), torch.profiler.profile() as profile:
        model.train(mode == "training").score_hrt(some_triples())
    calls = [event for event in profile.events() if event.name.startswith("kge_kernels::")]
    assert says_fused == bool(calls)


def test_explain_names_an_encoder_that_pykeen_runs(capsys):
    assert "left to PyKEEN: the work of its SingleCompGCN" in explained(make("CompGCN", True), capsys)


@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (
            "forward_hook",
            lambda module, inputs, output: 2 * output if isinstance(module, Embedding) else None,
        ),
        ("forward_pre_hook", lambda module, inputs: inputs[0] // 2 if type(module) is nn.Embedding else None),
        (
            "full_backward_pre_hook",
            lambda module, grads: (2 * grads[0],) if type(module) is Embedding else None,
        ),
        ("full_backward_hook", lambda module, grads, _: tuple(g if g is None else 2 * g for g in grads)),
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")
def test_global_hooks_act(register, hook, capsys, monkeypatch):
    # torch remembers for good which kind of backward hook came first.
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)

    def run(model):
        return scores(model), steps(model), evaluate(model)

    model = make("DistMult", loss="softplus")
    unhooked = run(copy.deepcopy(model))
    with getattr(nn.modules.module, f"register_module_{register}")(hook):
        with pytest.raises(AssertionError, match="not close"):
            assert_close(run(copy.deepcopy(model)), unhooked)
        assert_patch_keeps(model, run)
        assert "all of torch's modules" in explained(model, capsys)
        with pytest.raises(ValueError, match="all of torch's modules"):
            kk.pykeen.convert(model)


def test_a_hook_on_the_loss_s_activation_acts():
    model = make("DistMult", loss="softplus")
    model.loss.margin_activation.register_forward_hook(lambda module, inputs, output: output**2)
    assert_patch_keeps(model, steps)


def test_a_device_without_kernels_is_left_to_pykeen_and_logged_once(monkeypatch, caplog, capsys):
    monkeypatch.setattr(fallbacks, "_logged", set())
    monkeypatch.setattr(scoring, "why_unsupported", lambda device: f"no kernel runs on {device}")
    model = make("DistMult", loss="bcewithlogits")
    with forbidden(scoring.Scorer, "look_up"):
        assert_patch_keeps(model, lambda model: (scores(model), steps(model), evaluate(model)))
    said = [record.message for record in caplog.records if record.name == "kge_kernels.pykeen"]
    assert said == ["kge_kernels leaves scoring to PyKEEN: no kernel runs on cpu"]
    assert fused(model, capsys) == ["the step of Adam"]


def test_each_reason_is_logged_once_with_its_setting(monkeypatch, caplog):
    monkeypatch.setattr(fallbacks, "_logged", set())
    model, factory = make("DistMult", loss="mse", predict_with_sigmoid=True).float(), nations().testing
    with kk.pykeen.patch():
        loop = training.LCWATrainingLoop(model=model, triples_factory=factory, optimizer="rmsprop")
        loop.train(factory, 1, 64, use_tqdm=False, pin_memory=False)
        evaluate(model), evaluate(model)
    said = [record.message for record in caplog.records if record.name == "kge_kernels.pykeen"]
    assert len(said) == 3
    for message, setting in zip(said, ["BCEWithLogitsLoss", "Adagrad", "predict_with_sigmoid"], strict=True):
        assert setting in message


def test_explain_leads_with_what_is_not_fused(capsys):
    model = make("DistMult", loss="mse")
    kk.pykeen.explain(model, torch.optim.Adam(model.parameters(), foreach=True))
    _, loss, optimizer, rest = capsys.readouterr().out.splitlines()
    assert loss.startswith("  left to PyKEEN: the LCWA loss, since this MSELoss")
    assert optimizer == "  left to PyKEEN: the step of Adam, since optimizer_kwargs sets foreach"
    assert rest == "  fused: scoring in eval mode, scoring in training, ranking, the sLCWA step"


def test_a_compiled_model_is_left_to_pykeen_and_logged(monkeypatch, caplog, fresh_compiler):
    monkeypatch.setattr(fallbacks, "_logged", set())
    model, hrt = make("TransE"), some_triples()
    expected = model.score_hrt(hrt)
    with kk.pykeen.patch():
        assert_close(torch.compile(model.score_hrt, backend="eager")(hrt), expected)
    assert "torch.compile is tracing it" in caplog.text


def test_a_model_on_the_meta_device_is_left_to_pykeen():
    with kk.pykeen.patch():
        assert make("DistMult").to("meta").score_hrt(some_triples()).is_meta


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
        (training.SLCWATrainingLoop, "_process_batch"),
        (training.LCWATrainingLoop, "_process_batch"),
    ],
)
def test_a_method_replaced_on_pykeen_s_class_is_used(owner, name, monkeypatch):
    method = altered(getattr(owner, name))
    model = make("DistMult", loss="bcewithlogits")
    monkeypatch.setattr(owner, name, method)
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
    assert models.ERModel.score_hrt is not scoring.score_hrt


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
        (custom(modules.ClampedInteraction("complex")), "are real"),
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
