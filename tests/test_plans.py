"""Calls that repeat are replayed from plans, which change no result and are never stale."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kge_kernels as kk
from kge_kernels.plans import cache, plan
from tests.support.interaction_cases import MAIN, each, representations
from tests.support.model_cases import (
    ALL_NAMES,
    ENTITIES,
    RELATIONS,
    gradients,
    make,
    scores_and_losses,
    triples,
)

#: Calls after which a module has its plan.
WARM_UP = 2 + cache.SIGHTINGS


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], plan.Plan.replay
    monkeypatch.setattr(plan.Plan, "replay", lambda *args: calls.append(args[0]) or replay(*args))
    return calls


def warm(call):
    for _ in range(WARM_UP):
        call()


def everything(model, hrt, known):
    """Results, gradients, and the state that they leave."""
    torch.manual_seed(1)
    results = [*scores_and_losses(model, hrt, known), *kk.topk(model, hrt[:, :2], 3, known=known)]
    trained = [x for x in results if x.requires_grad]
    return results, gradients(trained, model.parameters()) if trained else [], model.state_dict()


def assert_as_new(model, call, tolerance=0.0):
    """A copy has no plans."""
    expected = call(copy.deepcopy(model))
    assert_close(call(model), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("name", ALL_NAMES)
def test_a_replay_on_other_ids_and_weights_equals_the_ordinary_path(name, training, replays, fast_device):
    options = {"inverse_relations": True, "entity_dropout": 0.2} if training else {}
    model, known = (
        make(name, **options).to(fast_device).train(training),
        kk.KnownTriples(triples(40, fast_device)),
    )
    with torch.set_grad_enabled(training):
        for _ in range(cache.SIGHTINGS + 1):
            everything(model, triples(device=fast_device), known)
        for parameter in model.parameters():
            parameter.data = parameter.data + 0.05 * torch.rand_like(parameter)
        # A slice, so that the ids start elsewhere in their storage.
        hrt = triples(9, fast_device)[2:]
        replays.clear()
        assert_as_new(
            model, lambda x: everything(x, hrt, known), tolerance=0 if fast_device.type == "cpu" else 1e-12
        )
    assert len(replays) >= 14


@pytest.mark.parametrize("name", ["DistMult", "NTN"])
def test_a_replay_on_each_back_end(name, device, replays):
    model, hrt = make(name).float().to(device), triples(3, device)
    warm(lambda: model(hrt))

    def call(x):
        return (scores := x(hrt.flip(0))), gradients([scores], x.parameters())

    assert_as_new(model, call, tolerance=1e-6)
    assert len(replays) == 1


@each(MAIN)
def test_a_bare_interaction_replays(case, replays):
    interaction, seeds = case.make(), iter([0] * WARM_UP + [1, 1])

    def call(module):
        torch.manual_seed(next(seeds))
        sides = case.draw(module, [(3, 1), (3, 1), (1, 4)])
        scores = module(*representations(module, sides))
        return scores, gradients([scores], [x for side in sides for x in side])

    warm(lambda: call(interaction))
    assert_as_new(interaction, call)
    assert len(replays) == 1


def set_attribute(path, value):
    def change(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = getattr(model, owner)
        setattr(model, name, value() if callable(value) else value)

    return change


def transposed_table(model):
    weight = model.entity_embeddings.weight
    weight.data = weight.data.T.contiguous().T


def hook_after_clearing(model):
    model.entity_embeddings._forward_hooks = type(model.entity_embeddings._forward_hooks)()
    model(triples())
    model.entity_embeddings.register_forward_hook(lambda _, __, output: 2 * output)


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


CHANGES = {
    "norm": set_attribute("interaction.p", 3),
    "power": set_attribute("interaction.power_norm", True),
    "dropout": set_attribute("entity_dropout", 0.5),
    "penalty's weight": set_attribute("regularizer_weight", 3.0),
    "penalty's p": set_attribute("regularizer.p", 3),
    "penalty's tables": lambda model: model.regularizer.on.append("relation_embeddings"),
    "interaction": set_attribute("interaction", kk.nn.DistMultInteraction),
    "table": set_attribute("entity_embeddings", lambda: nn.Embedding(ENTITIES, 12).double()),
    "weight": set_attribute(
        "entity_embeddings.weight", lambda: nn.Parameter(torch.randn(ENTITIES, 12).double())
    ),
    "table's option": set_attribute("entity_embeddings.padding_idx", 1),
    "table's class": lambda model: setattr(model.entity_embeddings, "__class__", Doubled),
    "tied tables": lambda model: setattr(
        model.relation_embeddings, "weight", nn.Parameter(model.entity_embeddings.weight.data[:RELATIONS])
    ),
    "hook": lambda model: model.entity_embeddings.register_forward_hook(lambda _, __, output: 2 * output),
    "hook after clearing": hook_after_clearing,
    "gradient's hook": lambda model: model.entity_embeddings.weight.register_hook(torch.clone),
    "parametrization": lambda model: parametrize.register_parametrization(
        model.entity_embeddings, "weight", nn.Tanh()
    ),
    "frozen": lambda model: model.relation_embeddings.requires_grad_(False),
    "float32": nn.Module.float,
    "bfloat16": nn.Module.bfloat16,
    "stride": transposed_table,
    "mode": nn.Module.eval,
    "sparse": set_attribute("sparse", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_acts_on_the_next_call_and_on_later_ones(change, replays):
    options = {
        "regularizer": "lp",
        "regularizer_kwargs": {"on": ["entity_embeddings"]},
        "entity_dropout": 0.1,
    }
    model, hrt = make("TransE", **options).train(), triples()

    def call(x):
        torch.manual_seed(1)
        results = [x(hrt), x.score_t(hrt[:, :2]), x.penalty(hrt), kk.losses.cross_entropy(x, hrt)]
        trained = [weight for weight in x.parameters() if weight.requires_grad]
        return results, [gradients([result], trained) for result in results], kk.topk(x, hrt[:, :2], 2)

    warm(lambda: call(model))
    replays.clear()
    call(model)
    assert len(replays) == 5
    CHANGES[change](model)
    for _ in range(WARM_UP + 1):
        assert_as_new(model, call)


def test_a_changed_class_acts(monkeypatch):
    model, hrt = make("DistMult"), triples()
    warm(lambda: model(hrt))
    monkeypatch.setattr(kk.nn.DistMultInteraction, "tail_query", lambda _, h, r: kk.nn.Dot(h + r))
    assert_as_new(model, lambda x: x(hrt))


def test_a_users_code_runs_on_every_call():
    scale = [1.0]

    class Scaled(kk.nn.DistMultInteraction):
        def tail_query(self, h, r):
            return kk.nn.Mapped(super().tail_query(h, r), lambda scores: scale[0] * scores)

    hrt, custom = triples(), kk.models.EntityRelationEmbeddingModel(ENTITIES, RELATIONS, Scaled(), 4, 4)
    disguised = functools.wraps(nn.functional.silu)(lambda x: scale[0] * x)
    for model in (
        custom,
        make("NTN", non_linearity=disguised),
        make("NTN", non_linearity=functools.partial(disguised)),
    ):
        warm(lambda model=model: model(hrt))
        before = model(hrt)
        scale[0] *= 2
        assert_close(model(hrt), 2 * before)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].compile(backend="eager"),
        lambda model: setattr(model, "labels", dict.fromkeys(range(1000))),
        lambda model: setattr(model, "clamp", functools.partial(torch.Tensor.clamp, min=0)),
    ],
    ids=["compiled layer", "vocabulary", "method"],
)
def test_modules_that_get_no_plan(change, replays, fresh_compiler):
    model, hrt = make("RGCN"), triples()
    change(model)
    warm(lambda: [model(hrt) for _ in range(2)])
    assert not replays


def test_what_would_be_ignored_raises_after_a_plan_too():
    model, hrt = make("DistMult"), triples()
    warm(lambda: kk.losses.cross_entropy(model, hrt))
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(RuntimeError, match="hook"),
    ):
        kk.losses.cross_entropy(model, hrt)
    model.score_t = model.score_h
    with pytest.raises(TypeError, match="overrides score_t"):
        kk.losses.cross_entropy(model, hrt)


@pytest.mark.parametrize("name", ["DistMult", "UM"])
@pytest.mark.parametrize("column", range(3))
def test_a_replay_checks_its_ids(name, column):
    model, hrt = make(name), triples()
    calls = [model, model.penalty, lambda x: kk.losses.cross_entropy(model, x)]
    for call in calls:
        warm(lambda call=call: call(hrt))
    hrt[3, column] = 99
    for call in calls:
        with pytest.raises(IndexError, match=f"{'relation' if column == 1 else 'entity'} id 99"):
            call(hrt)


def test_a_replay_refuses_nan():
    model, hr = make("DistMult"), triples()[:, :2]
    warm(lambda: kk.topk(model, hr, 2))
    model.entity_embeddings.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        kk.topk(model, hr, 2)


@pytest.mark.parametrize(
    "call", [lambda m, x: m(x), kk.losses.cross_entropy, lambda m, x: m.score_r(x[:, ::2])]
)
def test_a_replay_is_an_ordinary_node_of_autograd(call, replays):
    model, hrt, seen = make("DistMult"), triples(), []
    weights = list(model.parameters())
    warm(lambda: call(model, hrt))
    assert all(weight.grad is None for weight in weights)
    expected = torch.autograd.grad(checkpoint(call, model, hrt, use_reentrant=False).sum(), weights)
    weights[0].register_hook(seen.append)
    result = call(model, hrt).mul_(2)
    assert len(replays) == 1 and not seen
    for _ in range(2):
        result.sum().backward(retain_graph=True)
    assert_close([weight.grad / 4 for weight in weights], list(expected))
    assert len(seen) == 2
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(result.sum(), weights, create_graph=True)[0].sum().backward()
    model.post_parameter_update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_recording_calls_no_hook_and_leaves_the_callers_graph_alone():
    interaction, seen = kk.nn.DistMultInteraction(), []
    for _ in range(WARM_UP + 1):
        leaf = torch.ones(2, 3, requires_grad=True)
        h = 2 * leaf
        h.register_hook(seen.append)
        interaction(h, torch.ones(2, 3), 3 * h).sum().backward()
        assert_close(leaf.grad, torch.full_like(leaf, 24))
    assert len(seen) == WARM_UP + 1


def test_inputs_that_share_memory_only_at_first():
    interaction, rows = kk.nn.DistMultInteraction(), torch.randn(3, 5, 4)
    warm(lambda: interaction(*rows))
    h, r, t = torch.randn(5, 4), torch.randn(5, 4), torch.randn(5, 4)
    assert_close(interaction(h, r, t), (h * r * t).sum(1))


def test_threads_share_a_models_plans(replays):
    model, batches = make("NTN"), [triples(2 + i % 3) for i in range(200)]

    def call(x, hrt):
        return (scores := x(hrt)), gradients([scores], x.parameters()), kk.topk(x, hrt[:, :2], 2)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda hrt: call(model, hrt), batches))
    assert len(replays) > 300
    for hrt, result in list(zip(batches, results, strict=True))[::10]:
        assert_close(result, call(copy.deepcopy(model), hrt), rtol=0, atol=0)


@torch.no_grad()
def test_changing_shapes_keep_the_plans_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 5)
    model = make("DistMult")
    for size in range(1, 100):
        for _ in range(WARM_UP if size > 60 else 1):
            model(triples(size))
    (plans,) = cache._CACHES[model].modes.values()
    assert plans.count == len(plans.plans) == 5 and len(plans.sightings) <= 20


@pytest.mark.parametrize("refers_to_itself", ["never", "first", "later"])
def test_plans_keep_no_model_or_batch_alive(refers_to_itself):
    model, hrt = make("DistMult"), triples()
    model.owners = [model] * (refers_to_itself == "first")
    warm(lambda: model(hrt).sum().backward())  # noqa: F821
    model.owners = [model] * (refers_to_itself != "never")
    references = [weakref.ref(x) for x in (model, model.entity_embeddings.weight, hrt)]
    del model, hrt
    gc.collect()
    assert not any(reference() is not None for reference in references)
