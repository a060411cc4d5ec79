"""Training mode: BatchNorm's statistics, dropout, and activations with weights."""

import copy

import pytest
import torch
from torch import nn

from kge_kernels import nn as kk_nn
from kge_kernels.nn import Rows
from kge_kernels.ops import chunks
from kge_kernels.reference import interactions as formulas
from tests.support.interaction_cases import (
    BY_NAME,
    HEADS,
    LAYOUTS,
    NORMALIZING,
    TAILS,
    Case,
    dropouts,
    each,
    flat,
    representations,
    without_dropout,
)


@each(NORMALIZING)
def test_batch_norm_sees_the_reference_s_batch(case, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 250)
    interaction = without_dropout(case.make())
    for shapes in [*LAYOUTS.values(), ((6, 1), (1, 1), (1, 2)), ((2, 1, 1), (1, 3, 1), (1, 1, 4))]:
        sides, before = case.draw(interaction, shapes), copy.deepcopy(interaction)
        scores = interaction(*representations(interaction, sides))
        case.check(before, sides, scores, after=interaction, training=True)


@each(NORMALIZING)
@pytest.mark.parametrize("layout", ["heads", "tails", "own heads", "own tails"])
def test_queries_train_as_the_module_does(case, layout):
    """Models and losses fold queries, and do not call the module."""
    interaction = without_dropout(case.make())
    sides, module = case.draw(interaction, LAYOUTS[layout]), copy.deepcopy(interaction)
    heads = "heads" in layout
    h, r, t = [[Rows(flat(x.flatten(0, 1))) for x in side] for side in sides]
    known, candidates = (t, h) if heads else (h, t)
    query = interaction.query(heads, known, r)
    if "own" in layout:
        scores = query.paired(interaction.own_candidates(heads, candidates))
    else:
        scores = kk_nn.Query.sweep(query, interaction.shared_candidates(heads, candidates))
    torch.testing.assert_close(scores, module(*representations(interaction, sides)))
    torch.testing.assert_close(interaction.state_dict(), module.state_dict())


@each(["crosse", "transformer", "ermlpe-average"])
@pytest.mark.parametrize("heads", [True, False], ids=["heads", "tails"])
def test_a_reduction_draws_the_module_s_dropout(case, heads, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 40)
    interaction = case.make().train()
    sides = case.draw(interaction, HEADS if heads else TAILS)
    h, r, t = [[Rows(x.flatten(0, 1)) for x in side] for side in sides]
    torch.manual_seed(1)
    query = interaction.query(heads, t if heads else h, r)
    scores = kk_nn.Query.sweep(query, interaction.shared_candidates(heads, h if heads else t))
    torch.manual_seed(1)
    torch.testing.assert_close(scores, interaction(*representations(interaction, sides)))


@each(NORMALIZING)
def test_frozen_batch_norm_in_a_training_module(case):
    interaction = without_dropout(case.make())
    for layer in interaction.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()
    sides, before = case.draw(interaction, HEADS), copy.deepcopy(interaction)
    case.check(before, sides, interaction(*representations(interaction, sides)), after=interaction)


@each(NORMALIZING)
def test_bad_shapes_leave_the_statistics(case):
    interaction = case.make().train()
    before = copy.deepcopy(interaction.state_dict())
    with pytest.raises(ValueError, match="must broadcast"):
        interaction(*representations(interaction, case.draw(interaction, [(4,), (4,), (3,)])))
    torch.testing.assert_close(interaction.state_dict(), before, rtol=0, atol=0)


@each(["ermlpe", "conve", "tucker", "convkb"])
@pytest.mark.parametrize("candidates", [0, 2], ids=["heads", "tails"])
def test_each_dropout_has_pykeen_s_distribution(case, candidates):
    """Each of many equal queries scores two equal candidates: the covariance shows which masks they share."""
    ours, draws = case.make(), 1500
    theirs = case.make_pykeen(ours)
    sides = case.draw(ours, [(1, 1)] * 3)
    sides = [
        [x.detach().expand(draws, 2 if i == candidates else 1, *x.shape[2:]).contiguous() for x in side]
        for i, side in enumerate(sides)
    ]
    for layers in zip(dropouts(ours), dropouts(theirs), strict=True):
        moments = []
        for interaction, layer in zip((ours, theirs), layers, strict=True):
            interaction.eval()
            layer.train().p = 0.4
            with torch.no_grad():
                a, b = interaction(*representations(ours, sides)).unbind(1)
            assert a.std() > 0
            moments.append(torch.stack([a, (a - a.mean()) ** 2, (a - a.mean()) * (b - b.mean())]))
        error = ((moments[0].var(1) + moments[1].var(1)) / draws).sqrt()
        assert ((moments[0].mean(1) - moments[1].mean(1)).abs() < 4.5 * error).all()


def test_convkb_recomputes_chunks_with_the_same_dropout(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 600)
    case = BY_NAME["convkb"]
    interaction = case.make().train()
    interaction.hidden_dropout.p = 0.5

    def scores(*inputs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return interaction(*inputs[:3])

    inputs = representations(interaction, case.draw(interaction, TAILS))
    assert torch.autograd.gradcheck(scores, (*inputs, *interaction.parameters()), fast_mode=True)


@pytest.mark.parametrize(
    ("hint", "kwargs", "expected", "fused"),
    [
        (None, None, nn.Tanh(), True),
        ("relu", None, nn.ReLU(), True),
        ("Sigmoid", None, nn.Sigmoid(), True),
        ("identity", None, nn.Identity(), True),
        ("leaky_relu", {"negative_slope": 0.2}, nn.LeakyReLU(0.2), True),
        (nn.GELU, None, nn.GELU(), True),
        (nn.LeakyReLU(0.5), None, nn.LeakyReLU(0.5), True),
        (nn.GELU, {"approximate": "tanh"}, nn.GELU("tanh"), False),
        (nn.ELU(inplace=True), None, nn.ELU(), False),
        (nn.Softmax(-1), None, nn.Softmax(-1), False),
    ],
)
def test_ntn_activation_hints(hint, kwargs, expected, fused):
    interaction = kk_nn.NTNInteraction(hint, kwargs)
    assert type(interaction.activation) is type(expected)
    case = Case("ntn", None, lambda *inputs: formulas.ntn(*inputs, expected))
    for shapes in LAYOUTS.values():
        sides = case.draw(interaction, shapes)
        case.check(interaction, sides, interaction(*representations(interaction, sides)))
    h, r, _ = [[Rows(x.flatten(1)) for x in side] for side in case.draw(interaction, [(2,)] * 3)]
    assert isinstance(interaction.query(False, h, r), kk_nn.Fused) == fused


@pytest.mark.parametrize("channels", [1, 3])
def test_ntn_trains_prelu(channels, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    interaction = kk_nn.NTNInteraction("prelu", {"num_parameters": channels}).double()

    def reference(h, r, t, state):
        return formulas.ntn(h, r, t, lambda x: torch.where(x > 0, x, state["activation.weight"] * x))

    case, optimizer = Case("ntn", None, reference), torch.optim.SGD(interaction.parameters(), 0.1)
    for shapes in LAYOUTS.values():
        sides, before = case.draw(interaction, shapes), interaction.activation.weight.clone()
        case.check(interaction, sides, interaction(*representations(interaction, sides)))
        optimizer.zero_grad()
        interaction(*representations(interaction, sides)).square().mean().backward()
        optimizer.step()
        assert (interaction.activation.weight != before).all()
