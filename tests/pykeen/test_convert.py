"""``kk.pykeen.convert``, which also makes PyKEEN an outside oracle for every model."""

import math
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from pykeen import models
from pykeen.triples import CoreTriplesFactory
from torch import nn
from torch.testing import assert_close

import kge_kernels as kk
from tests.support.model_cases import (
    DIM,
    ENTITIES,
    NAMES,
    RELATIONS,
    all_scores,
    arguments_of,
    gradients,
    perturb,
    triples,
)
from tests.support.pykeen_cases import Doubled


def factory(inverse=False):
    return CoreTriplesFactory(triples(), ENTITIES, RELATIONS, create_inverse_triples=inverse)


def pykeen_model(name, inverse=False, cls=None, **arguments):
    cls = cls or getattr(models, name)
    model = cls(triples_factory=factory(inverse), random_seed=0, **arguments_of(name) | arguments)
    return perturb(model.double()).eval()


def custom_model(interaction="distmult", entities=None, relations=None, **arguments):
    return models.ERModel(
        triples_factory=factory(),
        interaction=interaction,
        entity_representations_kwargs={"shape": DIM, **(entities or {})},
        relation_representations_kwargs={"shape": DIM, **(relations or {})},
        random_seed=0,
        **arguments,
    )


def convert(source):
    """Of PyKEEN's defaults, only TransH's training differs from ours."""
    if isinstance(source, models.TransH):
        with pytest.warns(UserWarning, match="OrthogonalityRegularizer.*constrains relation_normals"):
            return kk.pykeen.convert(source)
    with warnings.catch_warnings(action="error"):
        return kk.pykeen.convert(source)


class Scores:
    """PyKEEN's scoring methods under our signatures."""

    def __init__(self, model, verb):
        self.score_hrt = getattr(model, f"{verb}_hrt")
        self.score_t = lambda hr, ids: getattr(model, f"{verb}_t")(hr, tails=ids)
        self.score_h = lambda rt, ids: getattr(model, f"{verb}_h")(rt, heads=ids)
        self.score_r = lambda ht, ids: model.score_r(
            ht, relations=(1 + model.use_inverse_triples) * (torch.arange(RELATIONS) if ids is None else ids)
        )


def assert_same_scores_and_gradients(source, model, verb="predict"):
    hrt = triples()
    actual, expected = all_scores(model, hrt), all_scores(Scores(source, verb), hrt)
    assert_close(actual, expected)
    representations = [*source.entity_representations, *source.relation_representations]
    parameters = [*source.interaction.parameters(), *(r._embeddings.weight for r in representations)]
    expected = gradients(expected, parameters)
    if isinstance(model, kk.models.RotatE):
        r, grad = (x.detach().view(-1, 2) for x in (parameters[-1], expected[-1]))
        expected[-1] = (grad - r * (grad * r).sum(1, keepdim=True)).view_as(expected[-1])
    assert_close(gradients(actual, model.parameters()), expected)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_scores_and_gradients_equal_pykeens(name, inverse):
    source = pykeen_model(name, inverse)
    model = convert(source)
    assert type(model) is kk.models.get_model_cls(name)
    assert (model.num_entities, model.num_relations) == (ENTITIES, RELATIONS)
    assert model.inverse_relations == inverse
    assert_same_scores_and_gradients(source, model)
    type(model)(**model.config).load_state_dict(model.state_dict())


FORMULAS = [
    ("TransE", {"scoring_fct_norm": 3, "power_norm": True}),
    ("UM", {"scoring_fct_norm": 2, "power_norm": True}),
    ("SE", {"scoring_fct_norm": 2}),
    ("TransH", {"scoring_fct_norm": 1}),
    ("TransR", {"scoring_fct_norm": 2, "power_norm": True}),
    ("TransD", {"relation_dim": 17, "interaction_kwargs": {"p": 1, "power_norm": False}}),
    ("PairRE", {"p": 2}),
    ("KG2E", {"dist_similarity_kwargs": {"exact": False}, "c_min": 0.3, "c_max": 0.9}),
    ("SimplE", {"clamp_score": 1.5}),
    ("NTN", {"non_linearity": nn.PReLU, "non_linearity_kwargs": {"init": 0.1}}),
    ("ProjE", {"inner_non_linearity": "gelu"}),
    ("ERMLP", {"activation": "tanh"}),
    ("ConvE", {"input_channels": 2, "embedding_height": 2, "apply_batch_normalization": False}),
    ("TuckER", {"apply_batch_normalization": False}),
]


@pytest.mark.parametrize(("name", "arguments"), FORMULAS)
def test_formula_arguments_mean_the_same(name, arguments):
    source = pykeen_model(name, **arguments)
    converted = convert(source)
    assert_same_scores_and_gradients(source, converted)
    built = type(converted)(ENTITIES, RELATIONS, **arguments_of(name) | arguments).double().eval()
    built.load_state_dict(converted.state_dict())
    assert_same_scores_and_gradients(source, built)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ConvE", {"input_dropout": 0.0, "output_dropout": 0.0, "feature_map_dropout": 0.0}),
        ("ERMLPE", {"input_dropout": 0.0}),
        ("TuckER", {"dropout_0": 0.0, "dropout_1": 0.0, "dropout_2": 0.0}),
    ],
)
def test_batch_norm_trains_as_in_pykeen(name, arguments):
    source = pykeen_model(name, **arguments).train()
    model = convert(source)
    assert_same_scores_and_gradients(source, model, "score")
    assert_close(model.interaction.state_dict(), source.interaction.state_dict())


@pytest.mark.parametrize("exact", [False, True])
def test_expected_likelihood_keeps_its_sign_without_the_batch_term(exact):
    source = pykeen_model("KG2E", dist_similarity="el", dist_similarity_kwargs={"exact": exact})
    hrt = triples()
    expected = source.score_hrt(hrt) - exact * len(hrt) * math.log(2 * math.pi)
    assert_close(convert(source)(hrt), expected)


def test_formula_quirks_are_kept():
    rotate = pykeen_model("RotatE")
    rotate.interaction.p = 1
    assert_same_scores_and_gradients(rotate, convert(rotate))
    transr = pykeen_model("TransR", max_projection_norm=3.0)
    with pytest.warns(UserWarning, match="what constrains entity_embeddings and relation_embeddings"):
        assert_same_scores_and_gradients(transr, kk.pykeen.convert(transr))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("ComplEx", "ConvKB", "DistMult", "RESCAL", "SimplE")),
        ("TransE", {"regularizer": "lp", "regularizer_kwargs": {"p": 1, "weight": 0.5, "normalize": True}}),
        ("RotatE", {"regularizer": "powersum", "regularizer_kwargs": {"p": 3}}),
    ],
)
def test_penalties_equal_pykeens(name, arguments):
    source, hrt = pykeen_model(name, **arguments).train(), triples()
    source.score_hrt(hrt)
    expected = torch.as_tensor(source.collect_regularization_term(), dtype=torch.float64).sum()
    assert_close(convert(source).penalty(hrt), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_device_dtype_mode_and_frozen_tables_are_kept(dtype, fast_device):
    source = pykeen_model("ERMLPE").to(fast_device, dtype).train()
    source.interaction.mlp[3].eval()
    source.relation_representations.requires_grad_(False)
    state = torch.get_rng_state()
    model = convert(source)
    assert torch.equal(torch.get_rng_state(), state)
    assert {(p.device, p.dtype) for p in model.parameters()} == {(fast_device, dtype)}
    assert [name for name, module in model.named_modules() if not module.training] == ["interaction.mlp.3"]
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == [
        "relation_embeddings.weight"
    ]
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in source.parameters()}
    assert not convert(source.eval()).training


def test_a_converted_model_needs_no_pykeen(tmp_path):
    sources, hrt = [pykeen_model(name) for name in NAMES], triples()
    path = tmp_path / "models.pickle"
    path.write_bytes(pickle.dumps([(convert(s), hrt, s.score_hrt(hrt).detach()) for s in sources]))
    script = f"""
import pickle, sys, torch
import kge_kernels as kk
for model, hrt, scores in pickle.load(open({str(path)!r}, "rb")):
    assert torch.allclose(model(hrt), scores)
assert callable(kk.pykeen.convert) and "pykeen" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_models_made_from_an_interaction_convert():
    source = custom_model("hole", {"dropout": 0.2, "constrainer": "normalize"}, predict_with_sigmoid=True)
    with pytest.warns(UserWarning, match="predict_with_sigmoid.*what constrains entity_embeddings"):
        model = kk.pykeen.convert(source.double().eval())
    assert (type(model), model.entity_dropout, model.relation_dropout) == (kk.models.HolE, 0.2, 0)
    assert_same_scores_and_gradients(source, model, "score")


def test_a_subclass_that_keeps_the_formula_converts():
    source = pykeen_model("TransE", cls=type("Renamed", (models.TransE,), {}))
    assert_same_scores_and_gradients(source, convert(source))


class Shifted(models.TransE):
    def score_t(self, *args, **kwargs):
        return super().score_t(*args, **kwargs) + 1


def changed(name, change):
    model = pykeen_model(name)
    change(model)
    return model


def normalize_along_dimension_1(model):
    model.entity_representations[0].normalizer = nn.functional.normalize


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pykeen_model("MuRE"), "no model has the interaction MuREInteraction"),
        (lambda: changed("PairRE", normalize_along_dimension_1), "depend on the batch's shape"),
        (lambda: models.FixedModel(triples_factory=factory()), "the model is a FixedModel"),
        (lambda: custom_model(Doubled()), r"the interaction \(Doubled\) overrides forward"),
        (lambda: pykeen_model("TransE", cls=Shifted), r"the model \(Shifted\) overrides score_t"),
        (lambda: custom_model(entity_representations="lowrank"), "entity representation 0 is a LowRank"),
        (
            lambda: custom_model(relations={"normalizer": "normalize"}),
            "relation representation 0 has the normalizer",
        ),
        (lambda: custom_model("complex"), "entity representation 0 is real"),
        (lambda: custom_model(entities={"dtype": torch.float64}), "tables differ in dtype or device"),
        (lambda: custom_model(relations={"shape": 1}, skip_checks=True), r"has shape \(1,\), not \(12,\)"),
        (lambda: pykeen_model("PairRE", entity_normalizer_kwargs={"p": 1}), "needs the L2 normalizer"),
        (lambda: pykeen_model("RotatE", relation_constrainer=None), "relations are not rotations"),
        (
            lambda: changed("TransE", lambda m: m.interaction.register_forward_hook(print)),
            "has a forward hook",
        ),
        (
            lambda: changed("ConvKB", lambda m: setattr(m.interaction, "activation", nn.Tanh())),
            r"activation is Tanh\(\)",
        ),
        (
            lambda: changed("ERMLPE", lambda m: setattr(m.interaction.mlp[3], "eps", 0.1)),
            r"mlp\.3 is .*eps=0\.1",
        ),
    ],
)
def test_what_would_change_the_scores_is_named(build, message):
    source = build()
    with pytest.raises(ValueError, match=f"cannot convert this {type(source).__name__}: .*{message}"):
        kk.pykeen.convert(source)


def test_only_pykeen_models_convert():
    with pytest.raises(TypeError, match="model must be a PyKEEN model, got TransE"):
        kk.pykeen.convert(kk.models.TransE(3, 2))
