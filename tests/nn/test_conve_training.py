"""ConvE's merged training layers, against calling them."""

import copy
import io

import pytest
import torch
from torch import nn

import kge_kernels as kk
from kge_kernels.nn import conve


def make(channels=1, dtype=torch.float64):
    interaction = kk.nn.ConvEInteraction(channels, 16, 4, 6, 3, 2, embedding_dim=24 * channels)
    for parameter in interaction.parameters():
        nn.init.normal_(parameter, std=0.5)
    return interaction.to(dtype).train()


def two_steps(interaction, inputs):
    """Scores, gradients and statistics."""
    h, r, t, bias = leaves = [x.to(interaction.hr1d[0].bias.dtype).requires_grad_() for x in inputs]
    torch.manual_seed(1)
    scores = torch.cat([interaction(h * step, r, (t, bias)) for step in (1, 2)])
    weights = torch.linspace(-1, 1, len(scores), dtype=scores.dtype)
    gradients = torch.autograd.grad(scores, [*leaves, *interaction.parameters()], weights)
    return [x.double() for x in (scores, *gradients, *interaction.buffers())]


def draw(width, count=40):
    return [*torch.randn(3, count, width), torch.randn(count)]


@pytest.fixture
def merged(monkeypatch):
    """The calls that were merged."""
    calls, original = [], conve.training_features
    monkeypatch.setattr(conve, "training_features", lambda *args: calls.append(1) or original(*args))
    return calls


def called(interaction, inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conve, "merges_training", lambda *_: False)
        return two_steps(copy.deepcopy(interaction), inputs)


@pytest.mark.parametrize("channels", [1, 2])
def test_same_masks_gradients_and_statistics(channels, merged):
    interaction, inputs = make(channels), draw(24 * channels)
    expected = called(interaction, inputs)
    torch.testing.assert_close(two_steps(interaction, inputs), expected)
    assert len(merged) == 2


@pytest.mark.parametrize("offset", [0, 100])
def test_float32_is_as_accurate_as_the_layers(offset, merged):
    interaction, inputs = make(dtype=torch.float32), draw(24, 500)
    interaction.hr2d[0].bias.data += offset
    for layer in (interaction.hr2d[1], interaction.hr2d[5], interaction.hr1d[1]):
        layer.p = 0
    exact, theirs = called(copy.deepcopy(interaction).double(), inputs), called(interaction, inputs)
    for ours, plain, truth in zip(two_steps(interaction, inputs), theirs, exact, strict=True):
        assert (ours - truth).norm() <= 4 * (plain - truth).norm() + 1e-6 * truth.norm()
    assert merged


CHANGES = {
    "hook": lambda layers: layers[3].register_forward_hook(lambda _, __, x: x + 1),
    "backward hook": lambda layers: layers[4].register_full_backward_hook(lambda *_: None),
    "cumulative": lambda layers: setattr(layers[3], "momentum", None),
    "untracked": lambda layers: setattr(layers[3], "track_running_stats", False),
    "frozen": lambda layers: layers[3].eval(),
    "not affine": lambda layers: setattr(layers, "3", nn.BatchNorm2d(16, affine=False).double()),
    "activation": lambda layers: setattr(layers, "4", nn.Tanh()),
    "dropout": lambda layers: setattr(layers, "5", nn.Dropout(0.2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layers_are_called(change, merged):
    interaction = make()
    CHANGES[change](interaction.hr2d)
    two_steps(interaction, draw(24))
    assert not merged


def test_it_compiles_whole():
    interaction, inputs = make(), draw(24)
    expected = called(interaction, inputs)
    interaction.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(two_steps(interaction, inputs), expected)


def test_an_exported_training_model_is_saved_and_loaded(merged):
    model, hrt, file = kk.models.ConvE(30, 5, 16), torch.randint(5, (40, 3)), io.BytesIO()
    torch.export.save(torch.export.export(copy.deepcopy(model), (hrt,)), file)
    file.seek(0)
    scores = []
    for each in (torch.export.load(file).module(), model):
        torch.manual_seed(0)
        scores.append(each(hrt))
    torch.testing.assert_close(*scores)
    assert merged


def test_a_training_call_leaves_an_earlier_call_s_gradient():
    interaction, (h, r, t, bias) = make(), [x.double() for x in draw(24)]
    scores, scale = interaction.eval()(h, r, (t, bias)).sum(), interaction.hr2d[3].weight
    expected = torch.autograd.grad(scores, scale, retain_graph=True)
    interaction.train()(h, r, (t, bias))
    torch.testing.assert_close(torch.autograd.grad(scores, scale), expected)
