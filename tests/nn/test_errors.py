"""Bad arguments and inputs of the interactions."""

import math

import pytest
import torch
from torch import nn

from kge_kernels import nn as kk_nn
from tests.support.interaction_cases import LAYOUTS, MAIN, TRIPLES, each, representations


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("TransE", {"p": 0}, "p must be positive, got 0"),
        ("UM", {"p": math.inf}, "power_norm needs a finite p"),
        ("TransR", {"p": 1, "max_projection_norm": 0}, "max_projection_norm must be .* positive, got 0"),
        ("TransR", {"p": 1, "max_projection_norm": math.inf}, "max_projection_norm must be finite.* got inf"),
        ("KG2E", {"similarity": "cosine"}, "similarity must be one of .* got 'cosine'"),
        ("KG2E", {"similarity": nn.CosineSimilarity()}, "got 'CosineSimilarity'"),
        ("Clamped", {"base": "DistMult", "clamp_score": (1, -1)}, r"clamp_score .* got \(1, -1\)"),
        ("Clamped", {"base": "DistMult", "clamp_score": -1}, "clamp_score .* got -1"),
        ("ProjE", {"bias_initializer": "sixes"}, "bias_initializer .* got 'sixes'"),
        ("ERMLP", {"embedding_dim": 0}, "embedding_dim must be positive, got 0"),
        ("ERMLPE", {"hidden_dim": -1}, "hidden_dim must be positive, got -1"),
        ("ConvKB", {"num_filters": 0}, "num_filters must be positive, got 0"),
        ("TuckER", {"relation_dim": -2}, "relation_dim must be positive, got -2"),
        ("AutoSF", {"coefficients": []}, "coefficients must be .* tuples"),
        ("AutoSF", {"coefficients": [(0, 0, 0, 2)]}, r"1 or -1.* got \(\(0, 0, 0, 2"),
        ("AutoSF", {"coefficients": [(0, 0, 0, 1), (0, 0, 0, -1)]}, "must not repeat"),
        ("AutoSF", {"coefficients": [(0, 2, 1, 1)], "num_blocks": 2}, "pick from 2 entity and 2 relation"),
        ("MultiLinearTucker", {"tail_dim": -1}, "tail_dim must be positive, got -1"),
        ("Transformer", {"input_dim": 10}, "num_heads must divide input_dim=10, got 8"),
        ("DirectionAverage", {"base": "NTN"}, "base must take one tensor"),
        ("MonotonicAffineTransformation", {"base": "DistMult", "initial_scale": 0}, "initial_scale .* got 0"),
        ("ConvE", {"embedding_height": 7}, "embedding_height=7 .* embedding_dim=200"),
        ("ConvE", {"embedding_dim": None}, "without embedding_dim"),
        ("ConvE", {"embedding_dim": 7}, "kernel of 3 x 3 does not fit .* 2 x 7"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(kk_nn, f"{name}Interaction")(**arguments)


def test_unknown_names():
    with pytest.raises(KeyError, match="wobble"):
        kk_nn.NTNInteraction("wobble")
    with pytest.raises(KeyError, match="wobble"):
        kk_nn.ClampedInteraction("wobble")
    with pytest.raises(TypeError, match=r"base must be an interaction .*ReLU"):
        kk_nn.ClampedInteraction(nn.ReLU())


def test_a_function_as_the_activation():
    h, t = torch.randn(2, 5, 3)
    r = [torch.randn(5, *shape) for shape in ((2, 3, 3), (2, 3), (2, 3), (2,), (2,))]
    torch.testing.assert_close(kk_nn.NTNInteraction(torch.tanh)(h, r, t), kk_nn.NTNInteraction()(h, r, t))


def test_arguments_on_which_pykeen_fails():
    assert kk_nn.ClampedInteraction(kk_nn.SimplEInteraction, clamp_score=2).clamp_score == (-2, 2)
    for activation in (nn.GELU, nn.LeakyReLU):
        interaction = kk_nn.ERMLPInteraction(8, activation=activation)
        interaction.reset_parameters()
        assert interaction.hidden_to_score.weight.std() > 0


@each(MAIN)
def test_bad_representations(case):
    interaction = case.make()

    def inputs(shapes=TRIPLES, **options):
        return representations(interaction, case.draw(interaction, shapes, **options))

    h, r, t = inputs()
    with pytest.raises(ValueError, match=r"must broadcast, got .*\(9,\).*\(4,\)"):
        interaction(h, r, inputs([(4,)] * 3)[2])
    with pytest.raises(ValueError, match=r"t must have shape \(\.\.\., .*d.*\) .* got \(9, .*7|width 8"):
        interaction(h, r, inputs(sizes={"d": 7, "f": 8})[2])
    with pytest.raises(ValueError, match=r"r must be \d tensors .* got 7"):
        interaction(h, [torch.zeros(9, 3)] * 7, t)
    with pytest.raises(TypeError, match="float32"):
        interaction(h, r, inputs(dtype=torch.float32)[2])
    with pytest.raises(TypeError, match=r"t must be a tensor .* got NoneType"):
        interaction(h, r, None)


@each(
    ["proje", "ermlp", "ermlpe", "convkb", "conve", "tucker", "crosse", "transformer", "multilinear_tucker"]
)
@pytest.mark.parametrize("d", [10, 40])
def test_vectors_that_do_not_fit_the_weights(case, d):
    for training in (False, True):
        interaction = case.make().train(training)
        for shapes in LAYOUTS.values():
            with pytest.raises(ValueError, match=str(d)):
                interaction(*representations(interaction, case.draw(interaction, shapes, sizes={"d": d})))


def test_quate_takes_only_quaternions():
    interaction = kk_nn.QuatEInteraction()
    with pytest.raises(ValueError, match=r"h must have shape .*'k': 4.* got \(5, 4, 3\)"):
        interaction(*torch.randn(3, 5, 4, 3))
    with pytest.raises(ValueError, match="table must be the quaternions' multiplication table"):
        interaction.load_state_dict({"table": -interaction.table})


def test_numbers_of_the_wrong_kind():
    real = torch.randn(3, 2, 4)
    with pytest.raises(TypeError, match=r"h must be complex for ComplExInteraction, got torch.float32"):
        kk_nn.ComplExInteraction()(*real)
    with pytest.raises(TypeError, match=r"h must be real .* got torch.complex64"):
        kk_nn.DistMultInteraction()(*real.cfloat())
    with pytest.raises(TypeError, match=r"h must be real .* got torch.int64"):
        kk_nn.HolEInteraction()(*real.long())
