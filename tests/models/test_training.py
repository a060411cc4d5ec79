"""Initialisers, constraints, penalties and dropout."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.nn.dropout import Dropout
from tests.support.model_cases import DIM, ENTITIES, NAMES, RELATIONS, all_scores, gradients, make, triples


@pytest.mark.parametrize("gain", [1.0, 2.5])
def test_xavier_scales_by_the_width_alone(gain):
    embedding, std = nn.Embedding(2000, 50), gain * math.sqrt(2 / 50)
    weight = embedding.weight.detach()
    assert kk.init.embedding_xavier_normal_(embedding, gain) is embedding
    assert float(weight.std()) == pytest.approx(std, rel=0.02)
    assert float((weight.abs() > 2 * std).float().mean()) == pytest.approx(0.0455, abs=0.005)
    assert kk.init.embedding_xavier_uniform_(embedding, gain=gain) is embedding
    bound = gain * math.sqrt(6 / 50)
    assert [float(x) for x in weight.aminmax()] == pytest.approx([-bound, bound], rel=1e-3)
    assert float(weight.std()) == pytest.approx(std, rel=0.02)


def test_phases_cover_the_unit_circle():
    z = torch.view_as_complex(kk.init.embedding_phases_(nn.Embedding(500, 40)).weight.detach().view(-1, 2))
    assert_close(z.abs(), torch.ones(len(z)))
    assert z.mean().abs() < 0.03
    with pytest.raises(ValueError, match="even width, got 3"):
        kk.init.embedding_phases_(nn.Embedding(2, 3))


@pytest.mark.parametrize("name", NAMES)
def test_reset_parameters_forgets_all_training(name):
    models = [make(name), make(name)]
    for model in models:
        torch.manual_seed(1)
        model.reset_parameters()
    assert_close(*[model.state_dict() for model in models], rtol=0, atol=0)


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def ball(p=2, limit=1):
    return lambda x: x * (limit / x.norm(p, dim=1, keepdim=True)).clamp(max=1)


def variance(x):
    return x.clamp(0.05, 5)


CONSTRAINTS = {
    "DistMult": {"entity_embeddings": unit},
    "HolE": {"entity_embeddings": ball()},
    "KG2E": {
        "entity_embeddings": ball(),
        "relation_embeddings": ball(),
        "entity_variances": variance,
        "relation_variances": variance,
    },
    "RotatE": {"relation_embeddings": lambda x: unit(x.unflatten(1, (-1, 2))).flatten(1)},
    "SE": {"entity_embeddings": unit},
    "TransD": {"entity_embeddings": ball(), "relation_embeddings": ball()},
    "TransE": {"entity_embeddings": unit},
    "TransH": {"relation_normals": unit},
    "TransR": {"entity_embeddings": ball(1, 2), "relation_embeddings": ball(1, 2)},
}


@pytest.mark.parametrize("name", NAMES)
def test_constraints_act_in_place(name, fast_device):
    model = make(name, **({"max_projection_norm": 2.0} if name == "TransR" else {})).to(fast_device)
    state = model.state_dict()
    for table in model.tables:
        weight = state[f"{table}.weight"]
        weight.copy_(torch.randn(weight.shape) * torch.logspace(-2, 1, len(weight)).unsqueeze(1))
    expected = copy.deepcopy(state)
    for table, constraint in CONSTRAINTS.get(name, {}).items():
        expected[f"{table}.weight"] = constraint(expected[f"{table}.weight"])
    model.post_parameter_update()
    assert_close(state, expected)


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_new_models_and_zero_rows_meet_their_constraints(name, dtype):
    model = kk.models.get_model_cls(name)(ENTITIES, RELATIONS).to(dtype)
    before = copy.deepcopy(model.state_dict())
    model.post_parameter_update()
    assert_close(model.state_dict(), before)
    for weight in model.state_dict().values():
        weight.zero_()
    model.post_parameter_update()
    assert all(p.isfinite().all() for p in model.parameters())


def test_frozen_tables_are_left_alone():
    model = make("TransE")
    weight = model.entity_embeddings.weight.requires_grad_(False).fill_(3)
    model.post_parameter_update()
    assert (weight == 3).all()
    model(triples()).sum().backward()
    assert weight.grad is None
    assert model.relation_embeddings.weight.grad.any()


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "RESCAL"])
@pytest.mark.parametrize(
    ("regularizer", "kwargs", "measure"),
    [
        ("lp", None, lambda x: x.square().sum(-1).sqrt()),
        ("Lp", {"p": 1}, lambda x: x.sum(-1)),
        ("lp", {"normalize": True}, lambda x: x.square().mean(-1).sqrt()),
        ("powersum", {"normalize": True}, lambda x: x.square().mean(-1)),
        ("N3", None, lambda x: x.pow(3).sum(-1)),
    ],
)
def test_penalties_follow_their_formulas(name, inverse, regularizer, kwargs, measure, fast_device):
    options = {"regularizer": regularizer, "regularizer_kwargs": kwargs, "regularizer_weight": 0.3}
    model = make(name, inverse_relations=inverse, entity_dropout=0.5, **options).to(fast_device).train()
    hrt = triples(device=fast_device)
    h, r, t = hrt.T
    r = torch.cat([2 * r, 2 * r + 1]) if inverse else r
    rows = [model.entity_embeddings(h), model.relation_embeddings(r), model.entity_embeddings(t)]
    if name == "ComplEx":
        rows = [torch.view_as_complex(x.view(-1, DIM, 2)) for x in rows]
    actual, expected = model.penalty(hrt), 0.3 * sum(measure(x.abs().view(-1, DIM)).mean() for x in rows)
    assert_close(actual, expected)
    assert_close(gradients([actual], model.parameters()), gradients([expected], model.parameters()))


@pytest.mark.parametrize("regularizer", ["lp", "n3", "powersum"])
@pytest.mark.parametrize("name", ["ComplEx", "NTN"])
def test_penalties_have_zero_gradient_at_zero(name, regularizer):
    model = make(name, regularizer=regularizer)
    for weight in model.state_dict().values():
        weight.zero_()
    assert not any(grad.any() for grad in gradients([model.penalty(triples())], model.parameters()))


@pytest.mark.parametrize("name", ["DistMult", "ComplEx"])
def test_a_high_norm_of_small_weights_does_not_underflow(name):
    exact, hrt, results = make(name, regularizer="lp", regularizer_kwargs={"p": 10}), triples(), []
    for table in exact.parameters():
        table.detach().mul_(1e-5)[0] = 0
    for model in (exact, copy.deepcopy(exact).float()):
        penalty = model.penalty(hrt)
        results.append([x.double() for x in (penalty * 1e5, *gradients([penalty], model.parameters()))])
    assert_close(*results, rtol=1e-4, atol=1e-7)
    x = exact.entity_vectors()[hrt[:, ::2]]
    on_entities = make(
        name,
        regularizer="lp",
        regularizer_kwargs={"p": 10, "on": ["entity_embeddings"]},
        regularizer_weight=1,
    )
    on_entities.load_state_dict(exact.state_dict())
    assert_close(on_entities.penalty(hrt), 2 * x.abs().norm(10, dim=2).mean(), rtol=1e-9, atol=0)


def test_transh_penalises_its_soft_constraints():
    model, hrt = make("TransH"), triples()
    h, r, t = hrt.T
    w, d = model.relation_normals(r), model.relation_embeddings(r)
    outside = [(model.entity_embeddings(e).square().sum(1) - 1).relu() for e in (h, t)]
    expected = 0.05 * (((w * d).sum(1).square() / d.square().sum(1) - 1e-5).relu() + sum(outside)).mean()
    assert expected > 0
    assert_close(model.penalty(hrt), expected)


def test_default_penalty_can_be_reweighted_or_removed():
    hrt, penalties = triples(), []
    for options in ({}, {"regularizer_weight": 0.5}, {"regularizer": None}):
        torch.manual_seed(0)
        penalties.append(kk.models.DistMult(ENTITIES, RELATIONS, **options).penalty(hrt))
    weight = kk.models.DistMult.default_penalty.weight
    assert penalties[0] > 0
    assert_close(penalties[1:], [penalties[0] * 0.5 / weight, torch.tensor(0.0)])


@pytest.mark.parametrize("option", ["entity_dropout", "relation_dropout"])
def test_dropout_has_its_distribution(option, fast_device):
    """With one dimension of ones, a score is zero unless each of the dropped factors is kept."""
    model = kk.models.DistMult(60, 60, 1, **{option: 0.25}).to(fast_device)
    for weight in model.state_dict().values():
        weight.fill_(1)
    kept = 0.75 ** (2 if option == "entity_dropout" else 1)
    hrt = torch.randint(60, (60, 3), device=fast_device)
    for draws in zip(*[all_scores(model, hrt) for _ in range(20)], strict=True):
        scores = torch.stack(draws).detach().cpu()
        assert_close(scores.unique(), torch.tensor([0, 1 / kept]))
        assert float((scores > 0).float().mean()) == pytest.approx(kept, abs=0.15)
    assert float((model(hrt.repeat(300, 1)) > 0).float().mean()) == pytest.approx(kept, abs=0.015)
    assert all((scores == 1).all() for scores in all_scores(model.eval(), hrt))


@pytest.mark.parametrize("name", NAMES)
def test_gathering_for_dropout_keeps_the_formula(name):
    model, hrt = make(name, entity_dropout=1e-15, relation_dropout=1e-15), triples()
    expected = all_scores(model, hrt)
    model.train().interaction.eval()
    actual = all_scores(model, hrt)
    assert_close(actual, expected)
    assert_close(gradients(actual, model.parameters()), gradients(expected, model.parameters()))


@pytest.mark.parametrize("heads", [False, True], ids=["tails", "heads"])
@pytest.mark.parametrize("name", ["ConvE", "ConvKB", "ERMLPE", "TuckER"])
def test_fused_dropout_layers_have_torch_s_distribution(name, heads):
    """Each of many equal queries scores two candidates: the covariance shows which masks they share."""
    ours, draws = make(name), 3000
    pairs, candidates = torch.tensor([[1, 2]]).expand(draws, 2), torch.tensor([3, 5]).expand(draws, 2)
    layers = [key for key, layer in ours.named_modules() if isinstance(layer, Dropout)]
    assert layers
    for key in layers:
        theirs, moments = copy.deepcopy(ours), []
        theirs.set_submodule(key, nn.Dropout())
        for model in (ours, theirs):
            model.eval().get_submodule(key).train().p = 0.4
            with torch.no_grad():
                a, b = (model.score_h if heads else model.score_t)(pairs, candidates).T
            moments.append(torch.stack([a, (a - a.mean()) ** 2, (a - a.mean()) * (b - b.mean())]))
        assert moments[0][1].mean() > 0
        error = ((moments[0].var(1) + moments[1].var(1)) / draws).sqrt()
        assert ((moments[0].mean(1) - moments[1].mean(1)).abs() < 4.5 * error).all()


@pytest.mark.parametrize("name", ["TuckER", "ERMLPE", "DistMult"])
def test_backward_uses_the_masks_of_forward(name):
    model, hrt = make(name, entity_dropout=0.3, relation_dropout=0.3).train(), triples()

    def scores(*_):
        torch.manual_seed(1)
        return model(hrt), kk.losses.cross_entropy(model, hrt)

    assert torch.autograd.gradcheck(scores, list(model.parameters()), fast_mode=True)


def test_dropout_spares_variances():
    model = make("KG2E", entity_dropout=0.5).train()
    means, variances = model.entity_rows(torch.arange(ENTITIES))[0]
    assert (means.gather() == 0).any()
    assert torch.equal(variances.gather(), model.entity_variances.weight)
