"""``accelerate``, ``patch`` and ``explain``, with plain PyKEEN as the oracle."""

import contextlib
import copy
import functools
import gc
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import kge_kernels as kk
from tests.model_cases import DIM, arguments_of, perturb

pytest.importorskip("pykeen")

from pykeen import datasets, evaluation, losses, models, predict, regularizers, training
from pykeen.datasets.nations import NationsLiteral
from pykeen.hpo import hpo_pipeline
from pykeen.models import baseline
from pykeen.nn import Embedding, NodePieceRepresentation, modules
from pykeen.pipeline import pipeline

from kge_kernels.pykeen import garbage, scoring
from kge_kernels.pykeen.patching import REPLACEMENTS, is_patched


class AveragedPairs(modules.DirectionAverageInteraction):
    """PyKEEN's own class declares one vector for an entity, and takes two."""

    entity_shape = relation_shape = ("d", "d")


#: Makers of the interactions that no model class has.
INTERACTIONS = {
    "LineaRE": lambda: modules.LineaREInteraction(p=2),
    "MultiLinearTucker": lambda: modules.MultiLinearTuckerInteraction(DIM),
    "Transformer": lambda: modules.TransformerInteraction(DIM, num_heads=2, dim_feedforward=7),
    "TripleRE": modules.TripleREInteraction,
    "affine": lambda: modules.MonotonicAffineTransformationInteraction(
        modules.MuREInteraction(p=1), 1, True, 2
    ),
    "affine-rotate": lambda: modules.MonotonicAffineTransformationInteraction(modules.RotatEInteraction()),
    "average": lambda: AveragedPairs("ERMLP", {"embedding_dim": DIM}),
    "average-rotate": lambda: AveragedPairs("RotatE"),
    "clamped-transe": lambda: modules.ClampedInteraction("TransE", {"p": 1}, (-7.0, None)),
}
#: These need other data or another model, and have tests of their own.
SPECIAL = ["CooccurrenceFilteredModel", "FixedModel", "InductiveNodePiece", "InductiveNodePieceGNN"]
# PyKEEN cannot construct its DistMultLiteralGated.
MODELS = sorted({cls.__name__ for cls in models.model_resolver} - {*SPECIAL, "DistMultLiteralGated"})
VARIANTS = {
    "likelihood": ("KG2E", {"dist_similarity": "el"}),
    "clamped": ("SimplE", {"clamp_score": 0.2}),
    "sigmoid": ("DistMult", {"predict_with_sigmoid": True}),
    "once": ("ComplEx", {"regularizer": "lp", "regularizer_kwargs": {"apply_only_once": True}}),
    "cubes": ("ComplEx", {"regularizer": "powersum", "regularizer_kwargs": {"p": 3, "normalize": True}}),
    "plain-boxe": ("BoxE", {"tanh_map": False, "p": 1}),
    "plain-tucker": ("TuckER", {"dropout_1": 0.0}),
}
# PyKEEN's R-GCN refuses inverse triples, and these two need them.
CASES = [
    (name, inverse)
    for name in [*MODELS, *INTERACTIONS, *VARIANTS]
    for inverse in (False, True)
    if (name, inverse) not in [("RGCN", True), ("NodePiece", False), ("CompGCN", False)]
]
#: PyKEEN cannot train these in float64.
SINGLE = ["CompGCN", "ConvE", "RGCN", "ERMLPE", "TuckER", "plain-tucker"]
#: PyKEEN keeps regularisation terms and labels in float32.
CLOSE = {"rtol": 1e-6, "atol": 1e-8, "check_dtype": False}


@pytest.fixture(autouse=True)
def _quick_epochs(monkeypatch):
    """PyKEEN collects garbage after every epoch, which takes longer than the epoch."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@functools.cache
def nations(inverse=False, literal=False):
    data = (NationsLiteral if literal else datasets.Nations)(create_inverse_triples=inverse)
    if literal:
        data.training.numeric_literals /= abs(data.training.numeric_literals).max(0)
    return data


def make(name, inverse=False, **arguments):
    name, variant = VARIANTS.get(name, (name, {}))
    factory = nations(inverse, "Literal" in name).training
    if name in INTERACTIONS:
        torch.manual_seed(0)
        interaction, dtype = INTERACTIONS[name](), torch.cfloat if "rotate" in name else torch.float
        for kind in ("entity", "relation"):
            shapes = getattr(interaction, f"{kind}_shape")
            arguments[f"{kind}_representations"] = [None] * len(shapes)
            arguments[f"{kind}_representations_kwargs"] = [
                {"shape": (DIM,) * len(x), "dtype": dtype} for x in shapes
            ]
        model = models.ERModel(triples_factory=factory, random_seed=0, interaction=interaction, **arguments)
    else:
        arguments = arguments_of(name) | variant | arguments
        model = getattr(models, name)(triples_factory=factory, random_seed=0, **arguments)
    return perturb(model if name in SINGLE else model.double())


def custom(interaction="distmult", cls=models.ERModel, **entities):
    return cls(
        triples_factory=nations().training,
        interaction=interaction,
        entity_representations_kwargs={"shape": DIM, **entities},
        relation_representations_kwargs={"shape": DIM},
        random_seed=0,
    ).double()


def some_triples():
    return nations().testing.mapped_triples[::29]


@torch.no_grad()
def scores(model):
    hrt, shared = some_triples(), torch.tensor([3, 0, 3])
    results = [model.predict_hrt(hrt), model.predict(hrt, "tail", slice_size=5)]
    for ids in (None, shared, (hrt[:, :1] + shared) % 14):
        results += [model.predict(hrt, target, ids=ids) for target in ("head", "relation", "tail")]
    return results


def step(model, cls, smoothing=0.0, factory=None, **arguments):
    """The loss and the gradients of part of a batch, and the random numbers that follow."""
    torch.manual_seed(0)
    factory = factory or nations(model.use_inverse_triples).training
    loop = cls(model=model.train(), triples_factory=factory, **arguments)
    batch = next(
        iter(
            loop._create_training_data_loader(
                factory, sampler=None, batch_size=9, drop_last=False, shuffle=True
            )
        )
    )
    loss = loop._process_batch(batch, 1, 8, smoothing)
    grads = torch.autograd.grad(loss, list(model.get_grad_params()), allow_unused=True)
    model.post_parameter_update()
    return loss, grads, torch.rand(())


def steps(model, **arguments):
    return [
        step(model, training.SLCWATrainingLoop, negative_sampler_kwargs={"num_negs_per_pos": 3}, **arguments),
        step(model, training.LCWATrainingLoop, **arguments),
    ]


def evaluate(model, evaluator=None, **arguments):
    data = nations()
    evaluator = evaluator or evaluation.RankBasedEvaluator(metrics=["amr", "mrr"], add_defaults=False)
    arguments = {"additional_filter_triples": [data.training.mapped_triples]} | arguments
    triples = data.testing.mapped_triples[::7]
    return evaluator.evaluate(model, triples, batch_size=32, use_tqdm=False, **arguments).to_flat_dict()


@contextlib.contextmanager
def forbidden(cls, name):
    def fail(*args, **kwargs):
        raise AssertionError(f"PyKEEN's {cls.__name__}.{name} ran")

    # It must pass for PyKEEN's own, or it would be called for that reason.
    fail = types.FunctionType(fail.__code__, {"__name__": cls.__module__}, closure=fail.__closure__)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(cls, name, fail)
        yield


def assert_patch_keeps(model, run):
    other = copy.deepcopy(model)
    expected = run(model)
    with kk.pykeen.patch():
        assert_close(run(other), expected, equal_nan=True, **CLOSE)


def explained(model, capsys):
    kk.pykeen.explain(model)
    return capsys.readouterr().out


@pytest.mark.parametrize(("name", "inverse"), CASES)
def test_every_model(name, inverse, capsys):
    plain, model = make(name, inverse), kk.pykeen.accelerate(make(name, inverse))
    close = {"rtol": 1e-3, "atol": 1e-4} if name in SINGLE else CLOSE
    assert repr(model) == repr(plain) and list(model.state_dict()) == list(plain.state_dict())
    assert "left to PyKEEN" not in explained(model, capsys)
    expected = scores(plain)
    alone = kk.pykeen.accelerate(make(name, inverse))
    owner = next(cls for cls in type(model.interaction).__mro__ if "forward" in vars(cls))
    with forbidden(owner, "forward"):
        assert_close([scores(model), scores(alone)], [expected] * 2, **close)
    expected, metrics = steps(plain), evaluate(plain)
    assert_close((steps(alone), evaluate(alone)), (expected, metrics), **close)
    with kk.pykeen.patch():
        assert_close(steps(model), expected, **close)
        with (
            forbidden(evaluation.Evaluator, "_evaluate_on_device")
            if name != "sigmoid"
            else contextlib.nullcontext()
        ):
            assert_close(evaluate(model), metrics, **close)
    assert_close(model.state_dict(), plain.state_dict(), **close)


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
        ("crossentropy", "mean", 0.0, "relation"),
    ],
)
def test_lcwa_losses(name, loss, reduction, smoothing, target):
    model = make(name, loss=loss, loss_kwargs={"reduction": reduction}).double()
    other = copy.deepcopy(model)
    expected = step(model, training.LCWATrainingLoop, smoothing, target=target)
    fused = target != "relation" and (loss, smoothing) != ("softplus", 0.1)
    guard = (
        forbidden(training.LCWATrainingLoop, "_process_batch_static") if fused else contextlib.nullcontext()
    )
    with kk.pykeen.patch(), guard:
        # PyKEEN's labels are float32.
        actual = step(other, training.LCWATrainingLoop, smoothing, target=target)
    assert_close(actual, expected, rtol=1e-5, atol=1e-6, check_dtype=False)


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


@pytest.mark.parametrize("name", ["ComplEx", "RESCAL"])
@pytest.mark.parametrize("triples", [1, 40])
def test_regularizers_on_few_and_on_many_rows(name, triples):
    def term(model):
        model.train().score_hrt(nations().training.mapped_triples[::31][:triples])
        value = model.collect_regularization_term()
        return value, torch.autograd.grad(value, list(model.parameters()))

    assert_patch_keeps(make(name), term)


def test_a_normalizer_that_depends_on_the_batch_s_shape_is_explained(capsys):
    assert "depend on the batch's shape" in explained(custom(normalizer="normalize"), capsys)
    assert "fused filtered rank" in explained(make("PairRE"), capsys)


def test_explaining_leaves_an_encoder_s_cache_empty(capsys):
    model = make("RGCN")
    explained(model, capsys)
    assert model.entity_representations[0].enriched_embeddings is None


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


@pytest.mark.parametrize("loss", ["marginranking", "nssa", "crossentropy", "bcewithlogits"])
@pytest.mark.parametrize("filtered", [False, True])
def test_slcwa_scores_a_batch_in_one_call(loss, filtered):
    sampler = {"num_negs_per_pos": 5, "filtered": filtered, "filterer": "python-set" if filtered else None}
    model = make("ComplEx", loss=loss)
    expected = step(model, training.SLCWATrainingLoop, negative_sampler_kwargs=sampler)
    with kk.pykeen.patch(), forbidden(models.ERModel, "score_hrt"):
        assert_close(
            step(model, training.SLCWATrainingLoop, negative_sampler_kwargs=sampler), expected, **CLOSE
        )


@pytest.mark.parametrize(
    ("optimizer", "settings", "fused"),
    [
        ("adam", {}, True),
        ("adam", {"decoupled_weight_decay": True, "weight_decay": 0.1, "amsgrad": True}, True),
        ("adam", {"foreach": False}, False),
        ("adagrad", {}, False),
    ],
)
def test_the_optimizer_keeps_its_state_and_settings(optimizer, settings, fused, monkeypatch):
    name = "_fused_adamw_" if "decoupled_weight_decay" in settings else "_fused_adam_"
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


def test_what_overrides_the_formula_is_left_alone(capsys):
    class Doubled(modules.DistMultInteraction):
        def forward(self, h, r, t):
            return 2 * super().forward(h, r, t)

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


def test_sparse_batches_give_pykeen_s_labels_after_pickling():
    def batch(model):
        torch.manual_seed(0)
        factory = nations().training
        loop = training.LCWATrainingLoop(model=model, triples_factory=factory)
        loader = loop._create_training_data_loader(factory, sampler=None, batch_size=9, shuffle=True)
        first = copy.copy(pickle.loads(pickle.dumps(next(iter(loader)))))
        return "target" in first, first.get("target"), first.get("weights"), first["pairs"], first["target"]

    assert_patch_keeps(make("DistMult"), batch)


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
    ):
        with pytest.raises(RuntimeError, match=r"2\.0\.0 is installed"):
            call()


def run_pipeline(epochs=2, train=None, **arguments):
    arguments = (
        arguments
        if "interaction" in arguments
        else {"model": "ComplEx", "model_kwargs": {"embedding_dim": DIM}} | arguments
    )
    return pipeline(
        dataset=nations(),
        epochs=epochs,
        random_seed=0,
        device="cpu",
        use_tqdm=False,
        training_kwargs=train,
        **arguments,
    )


def assert_same_result(actual, expected):
    assert_close(actual.losses, expected.losses, rtol=1e-4, atol=0)
    assert actual.get_metric("mrr") == pytest.approx(expected.get_metric("mrr"), abs=2e-3)


@pytest.mark.parametrize("loop", ["slcwa", "lcwa"])
def test_pipeline_with_early_stopping_and_predictions(loop, tmp_path):
    def run():
        stopper = {
            "frequency": 1,
            "patience": 1,
            "relative_delta": 0.5,
            "best_model_path": tmp_path / "best.pt",
        }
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
