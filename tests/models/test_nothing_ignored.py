"""Each override, hook, argument and late change either acts or raises."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.models.regularizers import LpRegularizer
from tests.support.graphs import data_for
from tests.support.model_cases import (
    ALL_NAMES,
    ENTITIES,
    RELATIONS,
    all_scores,
    arguments_of,
    gradients,
    make,
    reload,
    scores_and_losses,
    triples,
)

USES = {
    "rank": kk.rank,
    "evaluate": kk.evaluate,
    "topk": lambda model, hrt: kk.topk(model, hrt[:, :2], 2),
    "topk_triples": lambda model, _: kk.topk_triples(model, 2),
    "cross_entropy": kk.losses.cross_entropy,
    "binary_cross_entropy": lambda model, hrt: kk.losses.binary_cross_entropy(model, hrt[:, :2], hrt),
}


def double(_, __, output):
    return 2 * output


@pytest.mark.parametrize("calls_before", [0, 5], ids=["first", "replayed"])
@pytest.mark.parametrize("name", ALL_NAMES)
def test_gradients_are_of_the_tables_that_forward_saw(name, calls_before, fast_device):
    model, hrt = make(name).to(fast_device), triples(device=fast_device)
    known, tables = kk.KnownTriples(hrt), [getattr(model, table).weight for table in model.tables]
    for _ in range(calls_before):
        scores_and_losses(model, hrt, known)
    expected = gradients(scores_and_losses(model, hrt, known), model.parameters())
    outputs = scores_and_losses(model, hrt, known)
    for table in tables:
        table.data = torch.rand_like(table)
    assert_close(gradients(outputs, model.parameters()), expected)


def test_a_table_that_is_replaced_before_backward_on_each_back_end(device):
    model = kk.models.DistMult(2, 1, 1).to(device)
    entities, relations = model.entity_embeddings.weight, model.relation_embeddings.weight
    entities.data, relations.data = entities.new_tensor([[2], [3]]), entities.new_tensor([[1]])
    score = model(torch.tensor([[0, 0, 1]], device=device))
    entities.data = torch.ones_like(entities)
    score.sum().backward(retain_graph=True)
    assert (relations.grad.tolist(), entities.grad.tolist()) == ([[6]], [[3], [2]])
    model.post_parameter_update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score.sum().backward()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("method", ["score_hrt", "score_t", "score_h"])
def test_an_overridden_score_raises(use, method):
    def halved(self, batch):
        return getattr(kk.models.DistMult, method)(self, batch) / 2

    assigned = make("DistMult")
    setattr(assigned, method, halved.__get__(assigned))
    for model in (assigned, type("Halved", (kk.models.DistMult,), {method: halved})(ENTITIES, RELATIONS)):
        with pytest.raises(TypeError, match=f"overrides {method}"):
            USES[use](model, triples())


@pytest.mark.parametrize("method", ["score_t", "entity_rows", "penalty"])
def test_an_encoding_refuses_what_it_would_not_call(method):
    model = make("RGCN")
    setattr(model, method, model.score_h)
    with pytest.raises(TypeError, match=f"overrides {method}"):
        model.encoded().penalty(triples())


def test_an_overridden_encode_acts_on_a_small_batch():
    model, hrt = make("DistMultLiteral"), triples(1)
    before, encode = model(hrt), model.encode
    model.encode = lambda: 2 * encode()
    assert_close(model(hrt), 4 * before)


@pytest.mark.parametrize("method", ["score", "score_hrt", "score_h", "score_r", "score_t"])
def test_an_interactions_overridden_score_is_refused(method):
    with pytest.raises(TypeError, match=f"Own overrides {method},"):
        interaction = type("Own", (kk.nn.DistMultInteraction,), {method: lambda *_: None})()
        kk.models.EntityRelationEmbeddingModel(ENTITIES, RELATIONS, interaction, 4, 4)


def test_quaternions_multiply_after_the_meta_device():
    with torch.device("meta"):
        interaction = kk.nn.ClampedInteraction("QuatE")
    interaction.to_empty(device="cpu").base.table.zero_()
    interaction.reset_parameters()
    assert torch.equal(interaction.base.table, kk.nn.QuatEInteraction().table)


@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "RESCAL"])
def test_an_overridden_measure_acts(name):
    class Squared(LpRegularizer):
        def measure(self, x):
            return super().measure(x) ** 2

    model, hrt = make(name, regularizer=Squared()), triples()
    actual = model.penalty(hrt)
    model.regularizer = kk.models.regularizers.PowerSumRegularizer(p=2)
    expected = model.penalty(hrt)
    assert_close(actual, expected)
    assert_close(*[gradients([x], model.parameters()) for x in (actual, expected)])
    model.regularizer.measure = lambda x: 2 * x.square().sum(-1)
    assert_close(model.penalty(hrt), 2 * expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make("RGCN", interaction=kk.nn.TransEInteraction(p=1), interaction_kwargs={"p": 2}),
        lambda: make("RGCN", activation=nn.LeakyReLU(), activation_kwargs={"negative_slope": 0.5}),
        lambda: make("RGCN", activation=None, activation_kwargs={"negative_slope": 0.5}),
        lambda: make("TransE", regularizer=LpRegularizer(), regularizer_kwargs={"p": 3}),
        lambda: make("NTN", non_linearity=nn.LeakyReLU(), non_linearity_kwargs={"negative_slope": 0.5}),
        lambda: make("ProjE", outer_non_linearity=nn.ELU(), outer_non_linearity_kwargs={"alpha": 2}),
        lambda: make("ERMLP", activation=torch.celu, activation_kwargs={"alpha": 2}),
        lambda: kk.nn.CrossEInteraction(4, nn.ELU(), {"alpha": 2}),
        lambda: kk.nn.ClampedInteraction(kk.nn.TransEInteraction(p=1), {"p": 2}),
        lambda: kk.nn.DirectionAverageInteraction(kk.nn.TransEInteraction(p=1), {"p": 2}),
    ],
)
def test_keyword_arguments_beside_an_instance_raise(build):
    with pytest.raises(ValueError, match=r"takes no (keyword arguments|activation_kwargs)"):
        build()


CHANGES = {
    "forward hook": lambda module: module.register_forward_hook(double),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda module: module.register_full_backward_hook(lambda *_: None),
    "forward": lambda module: setattr(module, "forward", lambda *_: None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("DistMult", {}, "interaction"),
        ("SimplE", {}, "interaction.base"),
        ("SimplE", {"clamp_score": 1}, "interaction.base"),
        ("KG2E", {}, "interaction.similarity"),
    ],
)
def test_a_module_that_is_never_called_refuses_changes(name, options, path, change):
    model, hrt = make(name, **options), triples()
    CHANGES[change](model.get_submodule(path))
    for use in (*USES.values(), type(model).score_hrt, lambda model, hrt: model.score_r(hrt[:, ::2])):
        with pytest.raises((RuntimeError, TypeError), match=r"never call"):
            use(model, hrt)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_on_all_modules_raises_in_a_model(kind):
    model = make("DistMult")
    with getattr(every_module, f"register_module_{kind}")(lambda *_: None):
        for use in (*USES.values(), type(model).score_hrt):
            with pytest.raises(RuntimeError, match="on all modules"):
                use(model, triples())


def test_a_hook_on_all_modules_acts_in_a_bare_interaction():
    interaction, (h, r, t) = kk.nn.ERMLPEInteraction(4).eval(), torch.randn(3, 5, 4)
    with every_module.register_module_forward_hook(
        lambda x, _, out: 2 * out if type(x) is nn.Linear else out
    ):
        assert_close(interaction(h, r, t), (interaction.mlp(torch.cat([h, r], 1)) * t).sum(1))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("ERMLPE", "interaction.mlp"),
        ("ConvE", "interaction.hr1d"),
        ("ConvE", "interaction.hr2d"),
        ("DistMultLiteral", "projection"),
    ],
)
def test_a_hook_on_a_container_acts(name, path):
    model, hrt = make(name), triples()
    expected = copy.deepcopy(model)
    model.get_submodule(path).register_forward_hook(double)
    expected.get_submodule(path)[-1].register_forward_hook(double)
    assert_close(all_scores(model, hrt), all_scores(expected, hrt))
    assert not torch.allclose(model(hrt), reload(model)(hrt))


def test_a_tables_own_forward_acts():
    model, hrt = make("DistMult"), triples()
    before, table = model(hrt), model.relation_embeddings
    table.forward = lambda ids: 2 * table.weight[ids]
    assert_close(model(hrt), 2 * before)


@pytest.mark.parametrize("way", ["to_empty", "assign", "moved", "reset", "each module"])
@pytest.mark.parametrize("name", ALL_NAMES)
def test_a_model_from_the_meta_device_scores_the_same(name, way):
    arguments = arguments_of(name) | data_for(name, ENTITIES, RELATIONS)
    source, hrt = kk.models.MODELS[name](ENTITIES, RELATIONS, **arguments).eval(), triples()
    with torch.device("cpu" if way == "moved" else "meta"):
        model = type(source)(ENTITIES, RELATIONS, **arguments).eval().to("meta")
    if way == "each module":
        for module in model.modules():
            module.to_empty(device="cpu", recurse=False)
    elif way != "assign":
        model.to_empty(device="cpu")
    if way == "reset":
        for each in (source, model):
            torch.manual_seed(1)
            each.reset_parameters()
    else:
        model.load_state_dict(source.state_dict(), assign=way == "assign")
    assert_close(model(hrt), source(hrt))


@pytest.mark.parametrize("name", ["RGCN", "DistMultLiteral"])
def test_data_on_the_meta_device_raises(name):
    with torch.device("meta"), pytest.raises(ValueError, match="must have values"):
        make(
            name,
            **{key: torch.empty(ENTITIES, 3).long() for key in ["triples" if name == "RGCN" else "literals"]},
        )


def grow(model, names, rows):
    for name in names:
        weight = getattr(model, name).weight.detach()
        setattr(model, name, nn.Embedding.from_pretrained(torch.cat([weight, weight[:rows]]), freeze=False))


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("name", ["TransD", "RGCN", "ComplExLiteral"])
def test_config_follows_tables_that_have_grown(name, counted):
    model, hrt = make(name, inverse_relations=True), triples()
    before = model(hrt)
    grow(model, model.entity_table_names, 3)
    if name != "RGCN":
        grow(model, model.relation_table_names, 2)
    if name == "ComplExLiteral":
        model.literals = torch.cat([model.literals, model.literals[:3]])
    if counted:
        model.num_entities += 3
    loaded = reload(model)
    assert (loaded.num_entities, loaded.num_relations) == (ENTITIES + 3, RELATIONS + (name != "RGCN"))
    assert_close(loaded(hrt), before)


def test_config_refuses_tables_that_it_cannot_describe():
    uneven, wider = make("TransD"), make("DistMult")
    grow(uneven, ["entity_embeddings"], 1)
    wider.entity_embeddings = nn.Embedding(ENTITIES, 20)
    for model, name in ((uneven, "entity_projections"), (wider, "entity_embeddings")):
        with pytest.raises(ValueError, match=f"config cannot describe {name}"):
            _ = model.config


@pytest.mark.parametrize("use", USES)
def test_an_interaction_in_place_of_a_model_is_named(use):
    with pytest.raises(TypeError, match="DistMultInteraction is an interaction and has no tables"):
        USES[use](kk.nn.DistMultInteraction(), triples())


def test_an_interaction_without_a_model_class_is_named():
    with pytest.raises(ValueError, match=r"kk\.nn\.QuatEInteraction, but no model class"):
        kk.models.get_model_cls("quat-e")


def test_two_terms_on_one_table_are_named():
    class Twice(kk.nn.DistMultInteraction):
        def tail_query(self, h, r):
            return kk.nn.Summed(lambda known: [kk.nn.Dot(rows) for rows in known], [h, r])

    model, hrt = kk.models.EntityRelationEmbeddingModel(ENTITIES, RELATIONS, Twice(), 4, 4), triples()
    for use in (kk.rank, type(model).score_hrt):
        with pytest.raises(ValueError, match="one term for each of a candidate's 1 tables, got more"):
            use(model, hrt)


def test_a_dual_level_raises_only_for_a_tangent():
    model, hrt, (h, r, t) = make("NTN"), triples(), torch.randn(3, 2, 4)
    expected = model(hrt)
    with forward_ad.dual_level():
        assert_close(model(hrt), expected)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            kk.nn.DistMultInteraction()(forward_ad.make_dual(h, r), r, t)


def test_a_device_without_kernels_is_named():
    assert kk.ops.library.why_unsupported(torch.device("cpu")) is None
    assert "none for mps" in kk.ops.library.why_unsupported(torch.device("mps"))
