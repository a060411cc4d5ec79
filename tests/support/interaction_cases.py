"""The table of interactions that drives their tests, and the inputs that go with each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from kge_kernels import nn as kk_nn
from kge_kernels.nn.pairre import NormalizedPairREInteraction
from kge_kernels.nn.rotate import UnitRotatEInteraction
from kge_kernels.reference import interactions as formulas
from kge_kernels.reference import networks
from tests.support.accuracy import assert_accurate

#: None is a multiple of a vector's lanes. ConvE makes a 4 x 5 image of d.
SIZES = {"d": 20, "e": 13, "f": 7, "k": 3, "s": 1}
D = SIZES["d"]


@dataclass(frozen=True)
class Case:
    #: The op's name, then a dash and what is special where the row is not the interaction's first.
    name: str
    cls: type
    #: Takes h, r, t, and the state_dict where the interaction has one.
    reference: Callable
    arguments: dict = field(default_factory=dict)
    #: The scalars of the named op, or None where no op gives this score.
    scalars: dict | None = field(default_factory=dict)
    #: Whether PyKEEN's class of the same name gives this score for these arguments.
    in_pykeen: bool = True

    @property
    def op(self):
        return getattr(torch.ops.kge_kernels, self.name.split("-")[0]).default

    def arguments_in(self, package):
        """The arguments, with a base that must be an instance made from this package's classes."""
        base = self.arguments.get("base")
        return self.arguments | ({"base": base(package)} if callable(base) else {})

    def make(self, dtype=torch.float64, device="cpu"):
        """The interaction in eval mode, with no weight or statistic left at a value that hides mistakes."""
        interaction = self.cls(**self.arguments_in(kk_nn))
        for key, x in weights_of(interaction).items():
            if key.endswith("running_var"):
                x.data.uniform_(0.5, 2)
            else:
                x.data.normal_(std=2 / math.sqrt(max(4, math.prod(x.shape[1:]))))
        return interaction.to(device, dtype).eval()

    def make_pykeen(self, ours):
        from pykeen.nn import modules

        theirs = getattr(modules, self.cls.__name__)(**self.arguments_in(modules)).double()
        theirs.load_state_dict(ours.state_dict())
        return theirs.train(ours.training)

    def draw(self, interaction, batch_shapes, dtype=torch.float64, device="cpu", sizes=SIZES):
        """Random h, r and t as lists of real leaves. Complex numbers are a last dimension of 2."""
        sides, sizes = [], SIZES | sizes | dict(interaction.fixed_sizes)
        shapes = (interaction.head_shape, interaction.relation_shape, interaction.tail_shape)
        for batch, parts in zip(batch_shapes, shapes, strict=True):
            side = []
            for letters in parts:
                shape = (*batch, *[sizes[c] for c in letters], *[2] * interaction.is_complex)
                # Rows differ in length, so that a limit on the norm cuts some and not others.
                x = torch.randn(shape) * (0.05 + 0.4 * torch.rand(batch + (1,) * (len(shape) - len(batch))))
                is_variance = self.cls is kk_nn.KG2EInteraction and len(side) == 1
                side.append((x.abs() + 0.1 if is_variance else x).to(device, dtype).requires_grad_())
            sides.append(side)
        return sides

    def formula(self, interaction, sides, dtype, **settings):
        """The reference's scores at ``dtype``, and its copies of the leaves and of the state_dict."""
        sides = [[x.detach().to("cpu", dtype).requires_grad_() for x in side] for side in sides]
        state = {
            key: x.detach().to("cpu", dtype, copy=True).requires_grad_(x.requires_grad)
            for key, x in weights_of(interaction).items()
        }
        scores = self.reference(*representations(interaction, sides), *[state] * bool(state), **settings)
        return scores, [x for side in sides for x in side], state

    def check(self, interaction, sides, scores, **settings):
        """Assert that the scores, all their gradients and the statistics are as accurate as plain PyTorch's.

        ``interaction`` holds the statistics from before the scores; ``after`` the module that made them.
        """
        after = settings.pop("after", interaction)
        leaves = [x for side in sides for x in side]
        # A lone number's error is luck, on plain PyTorch's side too, so its gradient is taken several times.
        lone = any(x.numel() == 1 for x in after.parameters())
        upstreams = torch.randn(8 if lone else 1, *scores.shape).to(leaves[0].dtype)

        def results(scores, leaves, state):
            inputs = dict(enumerate(leaves)) | {key: x for key, x in state.items() if x.requires_grad}
            draws = [
                torch.autograd.grad(scores, list(inputs.values()), upstream.to(scores), retain_graph=lone)
                for upstream in upstreams
            ]
            grads = [torch.stack(draws_of_one) for draws_of_one in zip(*draws, strict=True)]
            found = {f"gradient {key}": x for key, x in zip(inputs, grads, strict=True)}
            if settings.get("training"):
                # BatchNorm cancels the gradients of the weights before it, down to the others' rounding.
                found = {"gradients": torch.cat([x.flatten() for x in grads])}
            return {"scores": scores} | found | {key: x for key, x in state.items() if "running" in key}

        ours = results(scores, leaves, after.state_dict(keep_vars=True))
        exact = results(*self.formula(interaction, sides, torch.float64, **settings))
        plain = results(*self.formula(interaction, sides, leaves[0].dtype, **settings))
        for name, x in ours.items():
            assert_accurate(x, exact[name], plain[name], name)


def weights_of(interaction):
    """The state_dict, without counters and QuatE's constant."""
    state = interaction.state_dict(keep_vars=True)
    return {key: x for key, x in state.items() if x.is_floating_point() and not key.endswith("table")}


def representations(interaction, sides):
    """h, r and t as an interaction takes them."""
    if interaction.is_complex:
        # There is no complex bfloat16, and few operations on complex float16.
        wide = [[x.to(torch.promote_types(x.dtype, torch.float32)) for x in side] for side in sides]
        sides = [[torch.view_as_complex(x) for x in side] for side in wide]
    return [side[0] if len(side) == 1 else tuple(side) for side in sides]


def flat(x):
    """One row for each position of the first dimension."""
    return x.unsqueeze(-1).flatten(1)


def tables(interaction, sides):
    """Leaves with one batch dimension as the flat tables of the named op, and then its weights."""
    weights = kk_nn.op_weights(interaction) if weights_of(interaction) else []
    return [flat(x) for side in sides for x in side] + [weights] * bool(weights)


def norm(name, cls, reference, in_pykeen=True, op=True, **arguments):
    """A row whose arguments are also the reference's and the op's."""
    return Case(name, cls, partial(reference, **arguments), arguments, arguments if op else None, in_pykeen)


def kg2e(name, reference, similarity, exact=True):
    arguments = {"similarity": similarity, "similarity_kwargs": {"exact": exact}}
    scalars = {"similarity": similarity, "exact": exact}
    return Case(
        name, kk_nn.KG2EInteraction, partial(reference, exact=exact), arguments, scalars, similarity == "kl"
    )


def conve(name, image, in_pykeen=True, **arguments):
    arguments = {"embedding_dim": D, "output_channels": 3} | arguments
    scalars = {"embedding_height": arguments.get("embedding_height")}
    return Case(
        name, kk_nn.ConvEInteraction, partial(networks.conve, image=image), arguments, scalars, in_pykeen
    )


def unit_rotate(h, r, t):
    return formulas.rotate(h, r / r.abs(), t)


def autosf(name, coefficients, op=True):
    scalars = {"coefficients": [x for block in coefficients for x in block]} if op else None
    reference = partial(formulas.autosf, coefficients=coefficients)
    return Case(name, kk_nn.AutoSFInteraction, reference, {"coefficients": coefficients}, scalars)


def affine(name, base, reference):
    arguments = {"base": base, "initial_bias": 0.5, "initial_scale": 2.0}
    reference = partial(networks.monotonic_affine, base=reference)
    return Case(name, kk_nn.MonotonicAffineTransformationInteraction, reference, arguments, None)


def average(name, base, reference, **arguments):
    def around(h, r, t, *state):
        state = [{key.removeprefix("base."): x for key, x in weights.items()} for weights in state]
        return formulas.direction_average(h, r, t, *state, base=reference)

    return Case(
        name, kk_nn.DirectionAverageInteraction, around, {"base": base, "base_kwargs": arguments}, None
    )


#: One row for each interaction.
MAIN = [
    Case("ntn", kk_nn.NTNInteraction, formulas.ntn),
    # PyKEEN's RotatE has this formula only for rotations.
    norm("rotate", kk_nn.RotatEInteraction, formulas.rotate, in_pykeen=False),
    Case("complex", kk_nn.ComplExInteraction, formulas.complex_),
    Case("distmult", kk_nn.DistMultInteraction, formulas.distmult),
    norm("transe", kk_nn.TransEInteraction, formulas.transe, p=1),
    Case("rescal", kk_nn.RESCALInteraction, formulas.rescal),
    norm("se", kk_nn.SEInteraction, formulas.se, p=1),
    norm("transr", kk_nn.TransRInteraction, formulas.transr, p=1),
    norm("transh", kk_nn.TransHInteraction, formulas.transh, p=2),
    norm("transd", kk_nn.TransDInteraction, formulas.transd),
    norm("um", kk_nn.UMInteraction, formulas.um, p=1),
    Case("hole", kk_nn.HolEInteraction, formulas.hole),
    Case("simple", kk_nn.SimplEInteraction, formulas.simple),
    kg2e("kg2e", formulas.kg2e_kl, "kl"),
    norm("pairre", kk_nn.PairREInteraction, formulas.pairre, p=1),
    Case("proje", kk_nn.ProjEInteraction, networks.proje, {"embedding_dim": D}),
    Case("ermlp", kk_nn.ERMLPInteraction, networks.ermlp, {"embedding_dim": D, "hidden_dim": 11}),
    Case("ermlpe", kk_nn.ERMLPEInteraction, networks.ermlpe, {"embedding_dim": D, "hidden_dim": 11}),
    Case("convkb", kk_nn.ConvKBInteraction, networks.convkb, {"embedding_dim": D, "num_filters": 5}),
    conve("conve", (1, 4, 5)),
    Case("tucker", kk_nn.TuckERInteraction, networks.tucker, {"embedding_dim": D}),
    autosf("autosf", ((0, 0, 0, 1), (1, 1, 1, -1), (2, 2, 2, 1), (3, 3, 3, 1), (0, 2, 3, -1), (2, 1, 0, 1))),
    norm("boxe", kk_nn.BoxEInteraction, formulas.boxe),
    Case("cp", kk_nn.CPInteraction, formulas.cp),
    Case("crosse", kk_nn.CrossEInteraction, networks.crosse, {"embedding_dim": D}),
    Case("distma", kk_nn.DistMAInteraction, formulas.distma),
    norm("lineare", kk_nn.LineaREInteraction, formulas.lineare, p=1),
    Case(
        "multilinear_tucker",
        kk_nn.MultiLinearTuckerInteraction,
        networks.multilinear_tucker,
        {"head_dim": D, "relation_dim": SIZES["e"], "tail_dim": SIZES["f"]},
    ),
    norm("mure", kk_nn.MuREInteraction, formulas.mure, p=2, power_norm=True),
    Case("quate", kk_nn.QuatEInteraction, formulas.quate),
    norm("toruse", kk_nn.TorusEInteraction, formulas.toruse),
    Case("transf", kk_nn.TransFInteraction, formulas.transf),
    Case(
        "transformer",
        kk_nn.TransformerInteraction,
        partial(networks.transformer, num_heads=4),
        {"input_dim": D, "num_layers": 1, "num_heads": 4, "dim_feedforward": 11},
        {"num_heads": 4},
    ),
    norm("triplere", kk_nn.TripleREInteraction, formulas.triplere, u=0.5),
]

#: Other arguments, and the variants that models use.
VARIANTS = [
    Case(
        "ntn-leaky",
        kk_nn.NTNInteraction,
        partial(formulas.ntn, activation=nn.LeakyReLU(0.3)),
        {"activation": nn.LeakyReLU, "activation_kwargs": {"negative_slope": 0.3}},
        {"activation": "leaky_relu", "slope": 0.3},
    ),
    Case(
        "ntn-unfused",
        kk_nn.NTNInteraction,
        partial(formulas.ntn, activation=functional.elu),
        {"activation": "elu"},
        None,
    ),
    norm("rotate-l1", kk_nn.RotatEInteraction, formulas.rotate, in_pykeen=False, p=1),
    Case("rotate-unit", UnitRotatEInteraction, unit_rotate, scalars=None, in_pykeen=False),
    norm("transe-squared", kk_nn.TransEInteraction, formulas.transe, p=2, power_norm=True),
    norm("transe-max", kk_nn.TransEInteraction, formulas.transe, p=math.inf),
    norm("se-l3", kk_nn.SEInteraction, formulas.se, p=3),
    norm(
        "transr-l2", kk_nn.TransRInteraction, formulas.transr, p=2, power_norm=False, max_projection_norm=0.7
    ),
    norm("transh-l1", kk_nn.TransHInteraction, formulas.transh, p=1),
    norm("transd-l1", kk_nn.TransDInteraction, formulas.transd, p=1, power_norm=False),
    norm("pairre-unit", NormalizedPairREInteraction, formulas.normalized_pairre, False, op=False, p=2),
    Case(
        "simple-clamped",
        kk_nn.ClampedInteraction,
        lambda h, r, t: formulas.simple(h, r, t).clamp(-0.03125, 0.03125),
        {"base": "SimplE", "clamp_score": 0.03125},
        None,
    ),
    Case(
        "se-clamped",
        kk_nn.ClampedInteraction,
        lambda h, r, t: formulas.se(h, r, t, p=2).clamp(min=-2.0),
        {"base": "SE", "base_kwargs": {"p": 2}, "clamp_score": (-2.0, None)},
        None,
    ),
    kg2e("kg2e-inexact", formulas.kg2e_kl, "kl", exact=False),
    kg2e("kg2e-likelihood", formulas.kg2e_likelihood, "el"),
    kg2e("kg2e-inexact-likelihood", formulas.kg2e_likelihood, "el", exact=False),
    Case(
        "proje-sigmoid",
        kk_nn.ProjEInteraction,
        partial(networks.proje, inner=functional.gelu, outer=torch.sigmoid),
        {"embedding_dim": D, "inner_activation": "gelu", "outer_activation": nn.Sigmoid},
        {"inner_activation": "gelu", "outer_activation": "sigmoid"},
    ),
    Case(
        "proje-unfused",
        kk_nn.ProjEInteraction,
        partial(networks.proje, inner=functional.silu, outer=torch.tanh),
        {"embedding_dim": D, "inner_activation": nn.SiLU, "outer_activation": "tanh"},
        None,
    ),
    Case(
        "ermlp-unfused",
        kk_nn.ERMLPInteraction,
        partial(networks.ermlp, activation=functional.softplus),
        {"embedding_dim": D, "activation": "softplus"},
        None,
    ),
    conve("conve-channels", (2, 2, 5), input_channels=2, embedding_height=2, kernel_width=2, kernel_height=4),
    conve("conve-plain", (1, 5, 4), embedding_height=5, kernel_height=1, apply_batch_normalization=False),
    Case(
        "tucker-plain",
        kk_nn.TuckERInteraction,
        networks.tucker,
        {"embedding_dim": D, "relation_dim": SIZES["e"], "apply_batch_normalization": False},
    ),
    autosf("autosf-two", ((0, 0, 1, -1), (1, 1, 0, 1), (0, 2, 0, 1)), op=False),
    norm("boxe-plain", kk_nn.BoxEInteraction, formulas.boxe, tanh_map=False, p=1),
    Case(
        "crosse-unfused",
        kk_nn.CrossEInteraction,
        partial(networks.crosse, activation=functional.elu),
        {"embedding_dim": D, "combination_activation": "elu"},
        None,
    ),
    affine("mure-affine", lambda package: package.MuREInteraction(p=1), partial(formulas.mure, p=1)),
    average("transe-average", "TransE", partial(formulas.transe, p=2), p=2),
    average("ermlpe-average", "ERMLPE", networks.ermlpe, embedding_dim=D, hidden_dim=11),
]

CASES = MAIN + VARIANTS
BY_NAME = {case.name: case for case in CASES}


def each(cases):
    """Run a test for each of these cases, or of these names."""
    cases = [BY_NAME[case] if isinstance(case, str) else case for case in cases]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


#: Batch shapes of h, r and t for each way of scoring.
TRIPLES = ((9,), (9,), (9,))
TAILS = ((5, 1), (5, 1), (1, 19))
HEADS = ((1, 19), (5, 1), (5, 1))
RELATIONS = ((5, 1), (1, 4), (5, 1))
OWN_TAILS = ((5, 1), (5, 1), (5, 6))
OWN_HEADS = ((5, 6), (5, 1), (5, 1))
LAYOUTS = {
    "triples": TRIPLES,
    "tails": TAILS,
    "heads": HEADS,
    "relations": RELATIONS,
    "own tails": OWN_TAILS,
    "own heads": OWN_HEADS,
}


#: The rows with BatchNorm.
NORMALIZING = ["ermlpe", "conve", "conve-channels", "tucker"]


def dropouts(interaction):
    return [layer for layer in interaction.modules() if isinstance(layer, nn.Dropout | nn.Dropout2d)]


def without_dropout(interaction):
    for layer in dropouts(interaction):
        layer.p = 0.0
    return interaction.train()
