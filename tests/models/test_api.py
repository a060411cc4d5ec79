"""Building, naming, saving and extending models."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.models import Table, regularizers
from tests.support.model_cases import DIM, ENTITIES, NAMES, RELATIONS, all_scores, make, reload, triples

D, SQUARE = DIM, DIM * DIM
PLAIN = {"entity_embeddings": D, "relation_embeddings": D}
COMPLEX = {"entity_embeddings": 2 * D, "relation_embeddings": 2 * D}
#: Users' checkpoints hold these names and widths.
STORED_TABLES = {
    **dict.fromkeys(["ConvKB", "DistMult", "ERMLP", "ERMLPE", "HolE", "ProjE", "TransE"], PLAIN),
    "ComplEx": COMPLEX,
    "ConvE": PLAIN | {"entity_biases": 1},
    "KG2E": PLAIN | {"entity_variances": D, "relation_variances": D},
    "NTN": {
        "entity_embeddings": D,
        "relation_tensors": 3 * SQUARE,
        "relation_head_weights": 3 * D,
        "relation_tail_weights": 3 * D,
        "relation_biases": 3,
        "relation_output_weights": 3,
    },
    "PairRE": {"entity_embeddings": D, "relation_head_scales": D, "relation_tail_scales": D},
    "RESCAL": PLAIN | {"relation_embeddings": SQUARE},
    "RotatE": COMPLEX,
    "SE": {"entity_embeddings": D, "relation_head_projections": SQUARE, "relation_tail_projections": SQUARE},
    "SimplE": PLAIN | {"entity_tail_embeddings": D, "relation_backward_embeddings": D},
    "TransD": PLAIN | {"entity_projections": D, "relation_embeddings": 5, "relation_projections": 5},
    "TransH": PLAIN | {"relation_normals": D},
    "TransR": PLAIN | {"relation_embeddings": 5, "relation_projections": 5 * D},
    "TuckER": PLAIN | {"relation_embeddings": 5},
    "UM": {"entity_embeddings": D},
}


@pytest.mark.parametrize("name", NAMES)
def test_state_dict_keys_are_stable(name):
    model = make(name, inverse_relations=True)
    shapes = {key: x.shape for key, x in model.state_dict().items() if not key.startswith("interaction.")}
    assert shapes == {
        f"{table}.weight": (ENTITIES if table.startswith("entity") else 2 * RELATIONS, width)
        for table, width in STORED_TABLES[name].items()
    }
    assert all(type(getattr(model, table)) is nn.Embedding for table in STORED_TABLES[name])


def assert_same_model(actual, expected):
    hrt = triples()
    assert actual.config == expected.config
    assert_close(
        *[[*all_scores(model, hrt), model.penalty(hrt)] for model in (actual, expected)], rtol=0, atol=0
    )


@pytest.mark.parametrize("name", NAMES)
def test_models_reload_pickle_and_copy(name):
    model = make(name, inverse_relations=True, entity_dropout=0.25, regularizer="n3", regularizer_weight=0.2)
    for other in (reload(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_model(other, model)
        assert other.entity_dropout == 0.25
        assert other.entity_embeddings.weight.data_ptr() != model.entity_embeddings.weight.data_ptr()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NTN", {"non_linearity": nn.LeakyReLU, "non_linearity_kwargs": {"negative_slope": 0.3}}),
        ("NTN", {"non_linearity": nn.LeakyReLU(0.3)}),
        ("NTN", {"non_linearity": nn.PReLU(3)}),
        ("NTN", {"non_linearity": nn.Identity()}),
        (
            "NTN",
            {"num_slices": np.int64(2), "regularizer": regularizers.LpRegularizer(1, on=["relation_biases"])},
        ),
        ("ERMLP", {"activation": nn.GELU("tanh"), "regularizer": regularizers.N3Regularizer()}),
        ("ProjE", {"inner_non_linearity": nn.Hardtanh(-0.1, 0.2), "outer_non_linearity": "sigmoid"}),
        ("KG2E", {"dist_similarity": "el", "dist_similarity_kwargs": {"exact": False}}),
        ("SimplE", {"clamp_score": (-0.01, None)}),
        ("TransD", {"interaction_kwargs": {"p": 1, "power_norm": False}}),
    ],
)
def test_classes_and_instances_become_plain_values(name, options):
    model = make(name, **options)
    assert_same_model(reload(model), model)


def test_config_outlives_changes_to_the_callers_dict():
    kwargs = {"negative_slope": 0.3}
    model = make("NTN", non_linearity="leakyrelu", non_linearity_kwargs=kwargs)
    kwargs["negative_slope"] = 0.9
    assert_same_model(reload(model), model)


def test_config_names_an_argument_that_it_cannot_hold():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x + 1)

    model = make("NTN", non_linearity=Shifted())
    with pytest.raises(TypeError, match=r"non_linearity=Shifted\(\) has no name"):
        reload(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_entity_vectors_are_a_copy_without_dropout(dtype):
    for name in ("TransE", "ComplEx"):
        model = make(name, entity_dropout=0.5).to(dtype).train()
        model.interaction.eval()
        weight = model.entity_embeddings.weight.detach().clone()
        vectors = model.entity_vectors()
        assert_close(vectors, weight if name == "TransE" else weight.float().view(torch.complex64))
        vectors.zero_()
        assert torch.equal(model.entity_embeddings.weight, weight)
        assert model.training
        assert not model.interaction.training


def test_entity_vectors_are_those_that_score():
    simple, pairre = make("SimplE"), make("PairRE")
    assert torch.equal(simple.entity_vectors(1), simple.entity_tail_embeddings.weight)
    assert_close(pairre.entity_vectors(), nn.functional.normalize(pairre.entity_embeddings.weight))
    with pytest.raises(IndexError, match="part must be 0 to 1 for SimplE, got 2"):
        simple.entity_vectors(2)


def test_models_are_found_by_name():
    names = {"trans-e": "TransE", "ER_MLP E": "ERMLPE", "kg2e": "KG2E"}
    for name, expected in (names | {"StructuredEmbedding": "SE", "unstructured model": "UM"}).items():
        assert kk.models.get_model_cls(name) is getattr(kk.models, expected)
    with pytest.raises(ValueError, match=r"one of ComplEx, .*UM, got 'transz'"):
        kk.models.get_model_cls("transz")
    with pytest.raises(TypeError, match="name must be a string, got None"):
        kk.models.get_model_cls(None)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("TransE", {"num_entities": 0}, ValueError, "num_entities must be positive, got 0"),
        ("TransE", {"num_relations": 2.0}, TypeError, "num_relations must be an integer, got 2.0"),
        ("TransE", {"scoring_fct_norm": 0}, ValueError, "must be positive, got 0"),
        ("TransE", {"entity_dropout": 1.0}, ValueError, "entity_dropout must be .* got 1.0"),
        ("TransE", {"relation_dropout": float("nan")}, ValueError, "relation_dropout must be .* got nan"),
        ("TransE", {"regularizer": "l9"}, ValueError, "one of lp, n3, .* got 'l9'"),
        ("TransE", {"regularizer": "orthogonality"}, ValueError, "relation_normals, got TransE"),
        ("TransE", {"regularizer": nn.Identity()}, TypeError, "kk.models.Regularizer, got Identity"),
        ("TransE", {"regularizer_weight": 0.1}, ValueError, "no regularizer, but got regularizer_weight=0.1"),
        ("TransE", {"inverse": True}, TypeError, "unexpected keyword argument 'inverse'"),
        ("ComplEx", {"regularizer_weight": -1}, ValueError, "regularizer_weight must be .* got -1"),
        ("ComplEx", {"regularizer_kwargs": {"p": 0.5}}, ValueError, "at least 1, got 0.5"),
        (
            "ComplEx",
            {"regularizer_kwargs": {"on": ["tails"]}},
            ValueError,
            "entity_embeddings, .* got 'tails'",
        ),
        ("NTN", {"num_slices": 0}, ValueError, "num_slices must be positive, got 0"),
        ("TuckER", {"relation_dim": 0}, ValueError, "relation_dim must be positive, got 0"),
        ("ERMLP", {"hidden_dim": -1}, ValueError, "hidden_dim must be positive, got -1"),
        ("TransR", {"max_projection_norm": 0}, ValueError, "max_projection_norm must be .* got 0"),
        ("KG2E", {"c_min": 2, "c_max": 1}, ValueError, "c_min=2 and c_max=1"),
        *(
            (name, {"embedding_dim": 0}, ValueError, "embedding_dim must be positive, got 0")
            for name in NAMES
        ),
    ],
)
def test_bad_arguments_are_named(name, options, error, message):
    with pytest.raises(error, match=message):
        kk.models.get_model_cls(name)(**{"num_entities": 3, "num_relations": 2} | options)


class UsersModel(kk.models.EntityRelationEmbeddingModel):
    def __init__(self, entities, relations, dim=6, **options):
        positive = Table(dim, kk.init.embedding_xavier_normal_, torch.Tensor.abs_)
        super().__init__(entities, relations, kk.nn.DistMultInteraction(), positive, dim, **options)


def test_a_subclass_gets_config_and_constraints():
    model = UsersModel(ENTITIES, RELATIONS, inverse_relations=True).double()
    assert model.config == {"entities": ENTITIES, "relations": RELATIONS, "dim": 6, "inverse_relations": True}
    assert (model.entity_vectors() >= 0).all()
    assert_same_model(reload(model), model)


def test_tables_must_fit_the_interaction():
    with pytest.raises(
        ValueError, match=r"relations must be 5 tables for NTNInteraction, got \['relation_emb"
    ):
        kk.models.EntityRelationEmbeddingModel(3, 2, kk.nn.NTNInteraction(), 4, 4)
    with pytest.raises(ValueError, match=r"one table must be named entity_embeddings, got \['nodes'\]"):
        kk.models.EntityEmbeddingModel(3, 2, kk.nn.UMInteraction(1), {"nodes": Table(4)})


@pytest.mark.parametrize("interaction", [kk.nn.DistMultInteraction, nn.Bilinear(4, 4, 1)])
def test_a_model_needs_one_of_our_interactions(interaction):
    with pytest.raises(TypeError, match="interaction must be an interaction of kge_kernels"):
        kk.models.EntityRelationEmbeddingModel(3, 2, interaction, 4, 4)


def test_a_named_table_may_be_just_its_size():
    model = kk.models.EntityEmbeddingModel(3, 2, kk.nn.UMInteraction(1), {"entity_embeddings": 4})
    assert model.entity_embeddings.weight.shape == (3, 4)
