"""Interactions under ``torch.compile(fullgraph=True)``."""

import copy

import pytest
import torch

from kge_kernels import ops
from kge_kernels.nn import Rows
from kge_kernels.ops import chunks
from tests.support.interaction_cases import (
    BY_NAME,
    CASES,
    HEADS,
    LAYOUTS,
    MAIN,
    TRIPLES,
    each,
    flat,
    representations,
    tables,
    without_dropout,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def scores(module, inputs):
    return torch.cat([module(*x).flatten() for x in inputs])


def assert_compiles(case, interaction, layouts, backend="aot_eager", dynamic=None):
    """All layouts go into one graph, since each graph has a fixed cost."""
    assert_like_eager(
        torch.compile(scores, fullgraph=True, backend=backend, dynamic=dynamic), case, interaction, layouts
    )


def assert_like_eager(compiled, case, interaction, layouts):
    sides = [case.draw(interaction, shapes) for shapes in layouts]
    inputs, results = [representations(interaction, each_sides) for each_sides in sides], []
    for function in (scores, compiled):
        module = copy.deepcopy(interaction)
        leaves = [x for each_sides in sides for side in each_sides for x in side] + list(module.parameters())
        values = function(module, inputs)
        results.append((values, torch.autograd.grad(values.sin().sum(), leaves), module.state_dict()))
    torch.testing.assert_close(*results)


@each(
    [*MAIN, "simple-clamped", "pairre-unit", "proje-sigmoid", "ntn-unfused", "mure-affine", "transe-average"]
)
def test_equal_to_eager(case):
    assert_compiles(case, case.make(), [TRIPLES, HEADS])


@pytest.mark.exhaustive
@each(MAIN)
def test_every_layout_through_inductor(case):
    assert_compiles(case, case.make(), LAYOUTS.values(), "inductor")


@pytest.mark.exhaustive
@each(CASES)
@pytest.mark.parametrize("chunked", [False, True])
def test_one_graph_serves_all_batch_sizes(case, chunked, request):
    if chunked:
        request.getfixturevalue("three_pieces")
    interaction = case.make()
    compiled = torch.compile(scores, fullgraph=True, backend="aot_eager", dynamic=True)
    # The first size equals no other, or the compiler would take them for one.
    for i, size in enumerate([17, 2, 45]):
        shared = [(size, 1), (1, 6), (size, 6)] if chunked else [(1, 19), (size, 1), (size, 1)]
        layouts = [[(size,)] * 3, shared, [(size, 1), (size, 1), (size, 6)]]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_like_eager(compiled, case, interaction, layouts)


@each(["conve", "tucker"])
def test_training_mode(case):
    assert_compiles(case, without_dropout(case.make()), [HEADS])


@each(["transr", "tucker"])
def test_chunks(case, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1200 if case.name == "tucker" else 250)
    assert_compiles(case, case.make(), [LAYOUTS["own tails"]])


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in ("transr", "ermlpe"))) for x in BY_NAME],
)
@pytest.mark.usefixtures("three_pieces")
def test_other_batches_and_relations_do_not_recompile(name):
    case = BY_NAME[name]
    interaction = case.make()
    h, r, t = case.draw(interaction, [(30,), (17,), (30,)])
    h, r, t = [[flat(x.detach()).requires_grad_() for x in side] for side in (h, r, t)]

    def scores_and_losses(entities, relations):
        query = interaction.query(True, [Rows(x, entities) for x in t], [Rows(x, relations) for x in r])
        candidates = interaction.shared_candidates(True, [Rows(x) for x in h])
        spans = torch.arange(entities.shape[0]).unsqueeze(1) + torch.arange(2)
        (losses,) = query.reduce(
            candidates,
            lambda given, at: ops.sweep_loss(*given.flat(spans[at], entities, "softmax", 1.0, 0.0))[:1],
        )
        return query.sweep(candidates).sum(1) + losses

    compiled = torch.compile(scores_and_losses, fullgraph=True, backend="aot_eager", dynamic=True)
    for i, (size, relations) in enumerate([(6, 17), (2, 1), (41, 3)]):
        ids = torch.randint(30, (size,)), torch.randint(relations, (size,))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = compiled(*ids), scores_and_losses(*ids)
        torch.testing.assert_close(*[(x, torch.autograd.grad(x.sum(), h + r + t)) for x in results])


def test_a_named_op_with_weights():
    case = BY_NAME["ermlp"]
    interaction = case.make()
    arguments = tables(interaction, [[x.detach() for x in side] for side in case.draw(interaction, TRIPLES)])
    compiled = torch.compile(lambda *args: case.op(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), case.op(*arguments))
