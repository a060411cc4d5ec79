"""Layers that a user has replaced, hooked or pruned act in every score."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import kge_kernels as kk
from tests.support.model_cases import ENTITIES, RELATIONS, all_scores, gradients, make, triples


def replace(model, kind, new):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, kind):
            model.set_submodule(name, new)


def with_weights(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def hook(model):
    for layer in with_weights(model):
        layer.register_forward_hook(lambda _, __, output: 2 * output)


def prune_and_update(model):
    for layer in with_weights(model):
        prune.l1_unstructured(layer, "weight", 0.5)
        layer.weight_orig.detach().mul_(2)


def parametrize_weights(model):
    for layer in with_weights(model):
        parametrize.register_parametrization(layer, "weight", nn.Tanh())


def drop_biases(model):
    for layer in with_weights(model):
        layer.bias = None


def pad_and_dilate(model):
    for layer in with_weights(model):
        if isinstance(layer, nn.Conv2d):
            layer.padding, layer.dilation = (1, 0), (3, 1)


#: With whether the layers are still folded.
CHANGES = {
    "gelu": (lambda model: replace(model, nn.ReLU, nn.GELU()), False),
    "no-relu": (lambda model: replace(model, nn.ReLU, nn.Identity()), False),
    "hook": (hook, False),
    "prune": (prune_and_update, False),
    "no-bias": (drop_biases, False),
    "dilation": (pad_and_dilate, False),
    "no-dropout": (lambda model: replace(model, nn.Dropout, nn.Identity()), True),
    "parametrize": (parametrize_weights, True),
    "sync-norm": (nn.SyncBatchNorm.convert_sync_batchnorm, True),
}


def called_scores(model, hrt):
    """From calls of the layers themselves."""
    layers, tail = model.interaction, model.entity_embeddings(hrt[:, 2])
    pair = [model.entity_embeddings(hrt[:, 0]), model.relation_embeddings(hrt[:, 1])]
    if hasattr(layers, "mlp"):
        return (layers.mlp(torch.cat(pair, 1)) * tail).sum(1)
    features = layers.hr2d(torch.cat([x.view(-1, 1, 3, 4) for x in pair], 2))
    return (layers.hr1d(features.flatten(1)) * tail).sum(1) + model.entity_biases(hrt[:, 2])[:, 0]


@pytest.mark.parametrize(
    ("name", "change"), [("ConvE", x) for x in CHANGES] + [("ERMLPE", x) for x in CHANGES if x != "dilation"]
)
def test_changed_layers_act_in_eval_mode(name, change):
    model, hrt, (apply, folded) = make(name), triples(), CHANGES[change]
    apply(model)
    assert model.eval().interaction.has_dynamic_layers is not folded
    every_head = hrt.repeat_interleave(ENTITIES, 0)
    every_head[:, 0] = torch.arange(ENTITIES).repeat(len(hrt))
    actual = [model(hrt).flatten(), model.score_h(hrt[:, 1:]).flatten()]
    expected = [called_scores(model, hrt), called_scores(model, every_head)]
    assert_close(actual, expected)
    assert_close(kk.topk(model, hrt[:, 1:], 3, "head").values, expected[1].view(-1, ENTITIES).topk(3).values)
    assert_close(gradients(actual, model.parameters()), gradients(expected, model.parameters()))


def test_a_hook_acts_on_the_self_loop():
    model = make("RGCN")
    doubled = type(model)(**model.config).double().eval()
    doubled.load_state_dict(
        {key: 2 * x if "self_loop" in key else x for key, x in model.state_dict().items()}
    )
    hook(model)
    assert_close(model.entity_vectors(), doubled.entity_vectors())


def hook_everything(interaction):
    for layer in interaction.children():
        layer.register_forward_hook(lambda _, __, output: 2 * output)


def called_tucker(layers, h, r):
    matrices = layers.relation_dropout(torch.einsum("ijk,bj->bik", layers.core_tensor, r))
    x = torch.einsum("bi,bik->bk", layers.head_dropout(layers.head_batch_norm(h)), matrices)
    return layers.head_relation_dropout(layers.head_relation_batch_norm(x))


def called_transformer(layers, h, r):
    return layers.final(layers.transformer(torch.stack([h, r]) + layers.position_embeddings[:, None]).sum(0))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("TuckER", hook_everything),
        ("TuckER", lambda x: replace(x, nn.BatchNorm1d, nn.Tanh())),
        ("TuckER", lambda x: replace(x, nn.Dropout, nn.Tanh())),
        ("Transformer", hook_everything),
        ("Transformer", lambda x: replace(x, nn.LayerNorm, nn.Identity())),
        ("Transformer", lambda x: setattr(x.transformer.layers[1], "activation", nn.GELU())),
        ("Transformer", lambda x: setattr(x.transformer.layers[0], "norm_first", True)),
    ],
)
def test_changed_layers_of_other_networks_act_in_eval_mode(name, change):
    layers = getattr(kk.nn, f"{name}Interaction")(8).eval()
    assert not layers.has_dynamic_layers
    change(layers)
    called = called_tucker if name == "TuckER" else called_transformer
    h, r, t = torch.randn(3, 5, 8, dtype=torch.float64)
    assert_close(layers.double()(h, r, t), (called(layers, h, r) * t).sum(1))
    every_head = called(layers, h.repeat(5, 1), r.repeat_interleave(5, 0)).view(5, 5, 8)
    assert_close(layers.score_h(h, r, t), (every_head * t[:, None]).sum(2))


class Adapted(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).tanh()


def prune_table(table):
    prune.l1_unstructured(table, "weight", 0.5)
    table.weight_orig.detach().mul_(2)


TABLE_CHANGES = {
    "hook": lambda table: table.register_forward_hook(lambda _, __, output: 2 * output),
    "prune": prune_table,
    "parametrize": lambda table: parametrize.register_parametrization(table, "weight", nn.Tanh()),
    "max_norm": lambda table: setattr(table, "max_norm", 0.5),
    "padding_idx": lambda table: setattr(table, "padding_idx", 1),
    "subclass": lambda table: setattr(table, "__class__", Adapted),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("change", TABLE_CHANGES)
def test_changed_tables_act_as_when_called(change, sparse):
    model, hrt = make("DistMult", sparse=sparse), triples(40)
    entities, relations = model.entity_embeddings, model.relation_embeddings
    TABLE_CHANGES[change](entities)
    TABLE_CHANGES[change](relations)
    entities.sparse = relations.sparse = False
    actual = [model(hrt).flatten(), model.score_t(hrt[:, :2])]
    queries = entities(hrt[:, 0]) * relations(hrt[:, 1])
    expected = [(queries * entities(hrt[:, 2])).sum(1), queries @ entities(torch.arange(ENTITIES)).T]
    assert_close(actual, expected)
    assert_close(gradients(actual, model.parameters()), gradients(expected, model.parameters()))


@pytest.mark.parametrize("name", ["RGCN", "DistMultLiteral"])
def test_an_encoder_calls_a_hooked_table(name):
    model = make(name)
    doubled = copy.deepcopy(model)
    doubled.entity_embeddings.weight.detach().mul_(2)
    TABLE_CHANGES["hook"](model.entity_embeddings)
    assert_close(model.entity_vectors(), doubled.entity_vectors())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (nn.Embedding(ENTITIES + 1, 12), "entity_embeddings must have the model's 13 rows, got 14"),
        (Adapted(ENTITIES + 1, 12), "entity_embeddings must have the model's 13 rows, got 14"),
        (nn.Embedding(ENTITIES, 12, scale_grad_by_freq=True), "must not have scale_grad_by_freq"),
    ],
)
def test_a_table_that_does_not_fit_raises(table, message):
    model = make("DistMult").float()
    model.entity_embeddings = table
    with pytest.raises(ValueError, match=message):
        kk.losses.cross_entropy(model, triples())


@pytest.mark.parametrize("change", ["prune", "parametrize"])
@pytest.mark.parametrize("method", ["post_parameter_update", "reset_parameters"])
def test_writing_to_a_computed_table_raises(method, change):
    model = make("TransE")
    TABLE_CHANGES[change](model.entity_embeddings)
    with pytest.raises(ValueError, match="entity_embeddings computes its weight"):
        getattr(model, method)()


@pytest.mark.parametrize("change", [hook, prune_and_update])
@pytest.mark.parametrize("name", ["ERMLP", "ConvKB"])
def test_layers_that_are_never_called_refuse_hooks(name, change):
    model = make(name)
    change(model)
    with pytest.raises(ValueError, match=r"must be a plain nn\..* with a hook"):
        model(triples())


@pytest.mark.parametrize("name", ["NTN", "ProjE", "ERMLP", "ConvKB"])
def test_a_hook_acts_on_an_activation(name):
    hooked, hrt = make(name), triples()
    replaced = copy.deepcopy(hooked)
    for key, layer in hooked.interaction.named_children():
        if "activation" in key:
            layer.register_forward_hook(lambda _, inputs, __: inputs[0].sigmoid())
            replaced.interaction.add_module(key, nn.Sigmoid())
    assert_close(all_scores(hooked, hrt), all_scores(replaced, hrt))


def test_a_replaced_dropout_is_called():
    first, hrt = make("ConvKB"), triples()
    second = copy.deepcopy(first)
    first.interaction.hidden_dropout = nn.Tanh()
    second.interaction.activation = nn.Sequential(nn.ReLU(), nn.Tanh())
    assert_close(all_scores(first, hrt), all_scores(second, hrt))

    crosse, (h, r, c, t) = kk.nn.CrossEInteraction(8).eval(), torch.randn(4, 5, 8)
    crosse.dropout = nn.Sigmoid()
    assert_close(crosse(h, (r, c), t), ((c * h + c * h * r).tanh().sigmoid() * t).sum(1))


def test_overrides_that_would_be_ignored_raise():
    class Shifted(kk.nn.DistMultInteraction):
        def forward(self, h, r, t):
            return super().forward(h, r, t) + 1

    class Tempered(kk.models.DistMult):
        def score_t(self, hr, tails=None):
            return super().score_t(hr, tails) / 2

    with pytest.raises(TypeError, match="Shifted overrides forward"):
        kk.models.EntityRelationEmbeddingModel(5, 2, Shifted(), 4, 4)
    with pytest.raises(TypeError, match="Shifted overrides forward"):
        kk.nn.MonotonicAffineTransformationInteraction(Shifted())
    for call in (kk.losses.cross_entropy, kk.evaluate):
        with pytest.raises(TypeError, match="Tempered overrides score_t"):
            call(Tempered(ENTITIES, RELATIONS), triples())


def test_an_overridden_score_r_only_bars_ranking_relations():
    class Negated(kk.models.DistMult):
        def score_r(self, ht, relations=None):
            return -super().score_r(ht, relations)

    model = Negated(ENTITIES, RELATIONS)
    assert kk.evaluate(model, triples()).mrr > 0
    with pytest.raises(TypeError, match="Negated overrides score_r"):
        kk.rank(model, triples(), "relation")


@pytest.mark.parametrize("change", ["hook", "padding_idx", "max_norm"])
def test_a_called_table_is_asked_for_the_batch_s_rows_only(change):
    model, hrt = make("DistMult", sparse=True), torch.tensor([[2, 0, 5], [5, 1, 7]])
    table = model.entity_embeddings
    TABLE_CHANGES[change](table)
    others = table.weight[8:].clone()
    model(hrt).sum().backward()
    assert table.weight.grad.coalesce().indices().tolist() == [[2, 5, 7]]
    assert torch.equal(table.weight[8:], others)


def test_relations_can_be_added():
    model, relations = make("DistMult"), nn.Embedding(RELATIONS + 2, 12).double()
    model.relation_embeddings, model.num_relations = relations, RELATIONS + 2
    h, t = model.entity_embeddings.weight[:2]
    assert_close(model.score_r(torch.tensor([[0, 1]]))[0], relations.weight @ (h * t))


def test_a_dropout_rate_may_be_a_tensor():
    model, scores = make("ERMLPE").train(), []
    for rate in (0.25, torch.tensor(0.25)):
        model.interaction.mlp[0].p = rate
        torch.manual_seed(0)
        scores.append(model(triples()))
    assert_close(*scores)


def test_an_index_made_in_inference_mode_serves_training():
    model, hrt = make("DistMult"), triples()
    with torch.inference_mode():
        known = kk.KnownTriples(hrt)
    losses = [kk.losses.binary_cross_entropy(model, hrt[:, :2], index) for index in (known, hrt)]
    assert_close(*[gradients([loss], model.parameters()) for loss in losses])
