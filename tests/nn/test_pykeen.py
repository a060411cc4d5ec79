"""The interactions as drop-ins for PyKEEN's."""

import copy
import inspect
import math

import pytest
import torch
from pykeen.models import ERModel
from pykeen.nn import modules
from pykeen.triples import KGInfo

from kge_kernels import nn as kk_nn
from tests.support.graphs import random_triples
from tests.support.interaction_cases import (
    BY_NAME,
    CASES,
    LAYOUTS,
    MAIN,
    NORMALIZING,
    SIZES,
    TAILS,
    each,
    representations,
    without_dropout,
)


def assert_same(ours, theirs, sides):
    """Scores, gradients, and the state that scoring leaves."""
    results, inputs = [], representations(ours, sides)
    for interaction in (ours, theirs):
        scores = interaction(*inputs)
        leaves = [x for side in sides for x in side] + list(interaction.parameters())
        results.append((scores, torch.autograd.grad(scores.sin().sum(), leaves), interaction.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11)


@each([case for case in CASES if case.in_pykeen])
def test_scores_and_gradients(case):
    ours = case.make()
    theirs = case.make_pykeen(ours)
    for shapes in LAYOUTS.values():
        assert_same(ours, theirs, case.draw(ours, shapes))


@each(NORMALIZING)
def test_training_batch_norm(case):
    ours = without_dropout(case.make())
    theirs = without_dropout(case.make_pykeen(ours))
    for shapes in LAYOUTS.values():
        assert_same(ours, theirs, case.draw(ours, shapes))


def test_rotate_agrees_on_rotations():
    case = BY_NAME["rotate"]
    ours, theirs = case.make(), modules.RotatEInteraction()
    for shapes in LAYOUTS.values():
        (h,), (r,), (t,) = case.draw(ours, shapes)
        results = []
        for interaction in (ours, theirs):
            scores = interaction(*representations(ours, [[h], [r / r.norm(dim=-1, keepdim=True)], [t]]))
            results.append((scores, torch.autograd.grad(scores.sum(), (h, r, t))))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("exact", [True, False])
def test_reversed_likelihood_lacks_only_the_batch_size_term(exact):
    theirs = modules.KG2EInteraction("el", {"exact": exact})
    ours = kk_nn.KG2EInteraction(theirs.similarity, {"reverse": True})
    inputs = representations(ours, BY_NAME["kg2e"].draw(ours, TAILS))
    scores = ours(*inputs)
    torch.testing.assert_close(scores + exact * scores.shape[-1] * math.log(2 * math.pi), theirs(*inputs))


@pytest.mark.parametrize("name", ["KL", "el", "ExpectedLikelihood", "negative_kullback_leibler_divergence"])
def test_kg2e_takes_pykeen_s_similarities(name):
    theirs = modules.KG2EInteraction(name, {"exact": False}).similarity
    for hint, kwargs in ((name, {"exact": False}), (type(theirs), {"exact": False}), (theirs, None)):
        ours = kk_nn.KG2EInteraction(hint, kwargs).similarity
        assert (type(ours).__name__, ours.exact) == (type(theirs).__name__, False)


@each([*MAIN, "simple-clamped", "mure-affine", "conve-channels", "conve-plain"])
def test_arguments_attributes_and_state_dict(case):
    ours = case.make()
    theirs = case.make_pykeen(ours)

    def arguments(cls):
        given = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return [(x.name, getattr(x.default, "__name__", x.default)) for x in given]

    assert arguments(type(ours)) == arguments(type(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    shapes = [f"{part}_shape" for part in ("entity", "relation", "head", "tail")]
    for name in [*shapes, "head_indices", "tail_indices"]:
        assert tuple(getattr(ours, name)) == tuple(getattr(theirs, name)), name
    assert (ours.is_complex, ours.dimensions) == (theirs.is_complex, theirs.dimensions)
    for name, value in (vars(theirs) | theirs._modules).items():
        if not name.startswith("_"):
            own = getattr(ours, name)
            assert (
                own == value
                if isinstance(value, int | float | tuple | dict)
                else own is not None or value is None
            ), name
    if hasattr(ours, "shape_info"):
        assert vars(ours.shape_info) == vars(theirs.shape_info)

    fresh = case.make()
    fresh.load_state_dict(theirs.state_dict())
    inputs = representations(ours, case.draw(ours, TAILS))
    assert torch.equal(fresh(*inputs), ours(*inputs))


def test_every_interaction_has_a_drop_in():
    theirs = {cls.__name__ for cls in modules.interaction_resolver}
    assert len(theirs) >= 34 and theirs <= set(kk_nn.__all__)


def test_autosf_s_other_constructors():
    searched = [3, 1, 0, 2, 1, 0, 2, -1, 2, 3, 1, 1]
    ours, theirs = [
        x.AutoSFInteraction.from_searched_sf(searched).extend((4, 0, 0, -1)) for x in (kk_nn, modules)
    ]
    assert (ours.coefficients, ours.entity_shape) == (theirs.coefficients, theirs.entity_shape)


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_toruse_halfway_around(p, device):
    h, r, t = (
        torch.arange(-9, 9, device=device).view(3, 2, 3) * torch.tensor([0.5, 0.25, 0.125], device=device)
    ).unbind()
    ours, theirs = kk_nn.TorusEInteraction(p), modules.TorusEInteraction(p)
    assert_same(ours, theirs, [[x.double().requires_grad_()] for x in (h, r, t)])


@each(["crosse", "transformer"])
def test_dropout_draws_pykeen_s_masks(case):
    ours = case.make().train()
    theirs = case.make_pykeen(ours)
    for interaction in (ours, theirs):
        interaction.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None)
    for shapes in LAYOUTS.values():
        assert_same(ours, theirs, case.draw(ours, shapes))


@each(["proje", "ermlp", "ermlpe", "convkb", "conve", "tucker"])
def test_reset_parameters_draws_what_pykeen_does(case):
    ours, theirs = case.cls(**case.arguments), getattr(modules, case.cls.__name__)(**case.arguments)
    for interaction in (ours, theirs):
        torch.manual_seed(1)
        interaction.reset_parameters()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@each(MAIN)
def test_inside_an_ermodel(case):
    ours = case.make()
    dtype, sizes = torch.cfloat if ours.is_complex else torch.float, SIZES | dict(ours.fixed_sizes)

    def embeddings(shapes):
        positive = {"initializer": torch.nn.init.uniform_} if case.name == "kg2e" else {}
        return [{"shape": tuple(sizes[c] for c in letters), "dtype": dtype} | positive for letters in shapes]

    model = ERModel(
        triples_factory=KGInfo(num_entities=9, num_relations=4, create_inverse_triples=False),
        interaction=ours.float(),
        entity_representations_kwargs=embeddings(ours.entity_shape),
        relation_representations=[None] * len(ours.relation_shape),
        relation_representations_kwargs=embeddings(ours.relation_shape),
        random_seed=0,
    )
    model = model.double().eval()
    assert model.interaction is ours
    plain = copy.deepcopy(model)
    plain.interaction = case.make_pykeen(ours)
    if case.name == "rotate":
        plain.interaction.forward = case.reference
    hrt = random_triples(6, 9, 4)
    for method, columns in {"hrt": [0, 1, 2], "t": [0, 1], "h": [1, 2], "r": [0, 2]}.items():
        results = []
        for each_model in (model, plain):
            scores = getattr(each_model, f"score_{method}")(hrt[:, columns])
            results.append((scores, torch.autograd.grad(scores.sum(), list(each_model.parameters()))))
        torch.testing.assert_close(*results)
