"""Layers that a user has replaced, hooked or pruned act in every score."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import kge_kernels as kk
from tests.model_cases import ENTITIES, gradients, make, triples


def replace(model, kind, new):
    for name, layer in list(model.named_modules()):
        if type(layer) is kind:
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


#: With whether the layers are still folded.
CHANGES = {
    "gelu": (lambda model: replace(model, nn.ReLU, nn.GELU()), False),
    "no-relu": (lambda model: replace(model, nn.ReLU, nn.Identity()), False),
    "hook": (hook, False),
    "prune": (prune_and_update, False),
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


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["ConvE", "ERMLPE"])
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
