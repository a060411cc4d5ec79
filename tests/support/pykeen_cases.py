"""Small PyKEEN models on Nations, and what the tests compare with and without the patch."""

import contextlib
import copy
import functools
import types

import pytest
import torch
from pykeen import datasets, evaluation, models, training
from pykeen.datasets.nations import NationsLiteral
from pykeen.nn import modules
from torch.testing import assert_close

import kge_kernels as kk
from tests.support.model_cases import DIM, arguments_of, perturb


class AveragedPairs(modules.DirectionAverageInteraction):
    """PyKEEN's own class declares one vector for an entity, and takes two."""

    entity_shape = relation_shape = ("d", "d")


class Doubled(modules.DistMultInteraction):
    def forward(self, h, r, t):
        return 2 * super().forward(h, r, t)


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
VARIANTS = {
    "likelihood": ("KG2E", {"dist_similarity": "el"}),
    "clamped": ("SimplE", {"clamp_score": 0.2}),
    "sigmoid": ("DistMult", {"predict_with_sigmoid": True}),
    "once": ("ComplEx", {"regularizer": "lp", "regularizer_kwargs": {"apply_only_once": True}}),
    "cubes": ("ComplEx", {"regularizer": "powersum", "regularizer_kwargs": {"p": 3, "normalize": True}}),
    "plain-boxe": ("BoxE", {"tanh_map": False, "p": 1}),
    "plain-tucker": ("TuckER", {"dropout_1": 0.0}),
}
#: PyKEEN cannot train these in float64.
SINGLE = ["CompGCN", "ConvE", "RGCN", "ERMLPE", "TuckER", "plain-tucker"]
#: PyKEEN keeps regularisation terms and labels in float32.
CLOSE = {"rtol": 1e-6, "atol": 1e-8, "check_dtype": False}


@functools.cache
def nations(inverse=False, literal=False):
    data = (NationsLiteral if literal else datasets.Nations)(create_inverse_triples=inverse)
    if literal:
        # Areas and populations would saturate every tanh.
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


def step(model, cls, smoothing=0.0, **arguments):
    """The loss and the gradients of part of a batch, and the random numbers that follow."""
    torch.manual_seed(0)
    factory = nations(model.use_inverse_triples).training
    loop = cls(model=model.train(), triples_factory=factory, **arguments)
    loader = loop._create_training_data_loader(
        factory, sampler=None, batch_size=9, drop_last=False, shuffle=True
    )
    loss = loop._process_batch(next(iter(loader)), 1, 8, smoothing)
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
def forbidden(cls, name, when=True):
    """Fail if PyKEEN's own method runs."""

    def fail(*args, **kwargs):
        raise AssertionError(f"PyKEEN's {cls.__name__}.{name} ran")

    # It must pass for PyKEEN's own, or it would be called for that reason.
    fail = types.FunctionType(fail.__code__, {"__name__": "pykeen.forbidden"}, closure=fail.__closure__)
    with pytest.MonkeyPatch.context() as patcher:
        if when:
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


def fused(model, capsys):
    """The jobs that ``explain`` calls fused."""
    return explained(model, capsys).rpartition("  fused: ")[2].strip().split(", ")
