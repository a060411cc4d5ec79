"""Reductions of queries, which ranks and losses are made of."""

import math
import pickle

import pytest
import torch

import kge_kernels as kk
from kge_kernels import ops
from kge_kernels.nn import Mapped, Rows
from kge_kernels.ops import chunks
from kge_kernels.ops.projections import Projected
from kge_kernels.query.distinct import distinct
from tests.support import model_cases
from tests.support.graphs import random_triples
from tests.support.interaction_cases import CASES, MAIN, SIZES, each, flat, representations


def query_and_candidates(interaction, sides, heads, entity_ids, relation_ids):
    h, r, t = [list(map(flat, side)) for side in sides]
    known, candidates = (t, h) if heads else (h, t)
    query = interaction.query(heads, [Rows(x, entity_ids) for x in known], [Rows(x, relation_ids) for x in r])
    return query, interaction.shared_candidates(heads, [Rows(x) for x in candidates])


@each(CASES)
@pytest.mark.parametrize("heads", [True, False], ids=["heads", "tails"])
def test_a_reduction_sees_each_query_s_own_scores(case, heads, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    interaction, size = case.make(), 50
    sides = case.draw(interaction, [(11,), (3,), (11,)])
    leaves = [x for side in sides for x in side] + list(interaction.parameters())
    ids, factors = (torch.randint(11, (size,)), torch.randint(3, (size,))), torch.randn(size, 11).double()

    query, candidates = query_and_candidates(interaction, sides, heads, *ids)
    expected = (query.sweep(candidates) * factors).sum(1)
    query, candidates = query_and_candidates(interaction, sides, heads, *ids)
    actual, numbers = query.reduce(
        candidates,
        lambda arguments, at: ((ops.sweep(*arguments.flat()) * factors[at]).sum(1), torch.arange(size)[at]),
    )
    assert numbers.tolist() == list(range(size))
    torch.testing.assert_close(*[(x, torch.autograd.grad(x.sin().sum(), leaves)) for x in (actual, expected)])


@each(CASES)
def test_no_queries(case):
    interaction, none = case.make(), torch.zeros(0, dtype=torch.int64)
    for heads in (True, False):
        query, candidates = query_and_candidates(
            interaction, case.draw(interaction, [(4,)] * 3), heads, none, none
        )
        assert query.sweep(candidates).shape == (0, 4)
        assert query.reduce(candidates, lambda arguments, _: (ops.sweep(*arguments.flat()),))[0].shape == (
            0,
            4,
        )


@each(MAIN)
def test_equal_candidates_tie(case, fast_device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    interaction = case.make(torch.float32, fast_device)
    h, r, t = case.draw(interaction, [(1,), (2,), (1,)], torch.float32, fast_device)
    h, t = [[torch.cat([x] * 77) for x in side] for side in (h, t)]
    ids = torch.arange(5, device=fast_device) % 2
    for heads in (True, False):
        query, candidates = query_and_candidates(interaction, [h, r, t], heads, ids, ids)
        scores = query.sweep(candidates)
        if case.name in ("conve", "transformer") and scores.is_cuda:
            # Its layers are torch's there, and their products round by the size of the batch.
            torch.testing.assert_close(scores, scores[:, :1].expand_as(scores))
        else:
            assert torch.equal(scores, scores[:, :1].expand_as(scores))


@each(["transr", "se", "ermlpe", "conve"])
def test_the_table_is_projected_once_for_each_distinct_relation(case, monkeypatch, as_on_a_gpu):
    as_on_a_gpu(synchronous=True)
    calls, project = [], Projected.table
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(Projected, "table", lambda *args: calls.append(1) or project(*args))
    interaction, ids = case.make(), torch.tensor([4, 1, 4, 4, 1, 0, 4])
    sides = case.draw(interaction, [(7,), (6,), (7,)])
    query, candidates = query_and_candidates(interaction, sides, True, None, ids)
    expected = query.sweep(candidates)
    assert len(calls) == 3

    gathered = representations(interaction, [sides[0], [x[ids] for x in sides[1]], sides[2]])
    torch.testing.assert_close(interaction.score_h(*gathered), expected)
    assert len(calls) == 6


@pytest.mark.parametrize(
    ("queries", "elements"),
    [(7, 2**22), (7, 2**10), (7, 20), (300, 2**10)],
    ids=["small", "few", "each", "padded"],
)
@pytest.mark.parametrize("name", ["SE", "TransR", "ERMLPE", "ConvE"])
def test_groups_found_without_waiting_score_alike(monkeypatch, as_on_a_gpu, name, queries, elements):
    """How a GPU groups queries by relation."""
    model, hrt = model_cases.make(name), model_cases.triples(queries)
    hrt[: queries // 2, 1] = 1

    def outcome():
        outputs = [model.score_h(hrt[:, 1:]), model.score_h(hrt[:, 1:], hrt[:, :1] // torch.arange(1, 9))]
        outputs += [kk.losses.cross_entropy(model, hrt, "head", reduction=x) for x in ("mean", "none")]
        return outputs, model_cases.gradients(outputs, model.parameters())

    expected = outcome()
    as_on_a_gpu()
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", elements)
    for name in ("tolist", "unique", "unique_consecutive", "nonzero"):
        monkeypatch.setattr(torch.Tensor, name, None)
    actual = outcome()
    monkeypatch.undo()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["ConvE", "HolE", "TuckER", "ERMLPE", "ProjE", "RGCN"])
def test_the_routes_of_a_gpu_score_alike(as_on_a_gpu, name):
    model, hrt, known = model_cases.make(name), model_cases.triples(20), model_cases.triples(90)

    def outcome():
        outputs = model_cases.scores_and_losses(model, hrt, kk.KnownTriples(known))
        return outputs, model_cases.gradients(outputs, model.parameters())

    expected = outcome()
    as_on_a_gpu(rows_to_rearrange=1)
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.parametrize("name", ["TransR", "ConvE"])
def test_groups_projected_together_score_alike(monkeypatch, as_on_a_gpu, name):
    """How the drivers group queries on a GPU."""
    model, hrt = model_cases.make(name), model_cases.triples(60)

    def outcome():
        return kk.topk(model, hrt[:, 1:], 5, "head", known=hrt), kk.rank(model, hrt, "head", known=hrt)

    expected = outcome()
    as_on_a_gpu()
    for room in (2**7, 2**9, 2**11, 2**22):
        monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", room)
        torch.testing.assert_close(outcome(), expected)


@each(["autosf", "boxe", "cp", "crosse", "mure-affine", "quate", "transformer", "transe-average"])
@pytest.mark.parametrize("target", ["head", "tail"])
def test_in_a_model_of_one_s_own(case, target, fast_device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 40)
    interaction = case.make()
    sizes = SIZES | dict(interaction.fixed_sizes)
    entities, relations = [
        {
            f"{kind}_{i or 'embeddings'}": kk.models.Table(math.prod(sizes[c] for c in letters))
            for i, letters in enumerate(shapes)
        }
        for kind, shapes in (("entity", interaction.entity_shape), ("relation", interaction.relation_shape))
    ]
    model = kk.models.EntityRelationEmbeddingModel(11, 3, interaction, entities, relations)
    model = model.to(fast_device, torch.float64).eval()
    hrt = random_triples(9, 11, 3).to(fast_device)
    pairs, true = (hrt[:, 1:], hrt[:, 0]) if target == "head" else (hrt[:, :2], hrt[:, 2])
    scores = model.score_h(pairs) if target == "head" else model.score_t(pairs)
    torch.testing.assert_close(scores.gather(1, true[:, None]), model.score_hrt(hrt))
    above = (scores > scores.gather(1, true[:, None])).sum(1)
    assert torch.equal(kk.rank(model, hrt, target).optimistic, above + 1)
    assert torch.equal(kk.topk(model, pairs, 3, target)[1], scores.topk(3).indices)
    losses = kk.losses.cross_entropy(model, hrt, target), torch.nn.functional.cross_entropy(scores, true)
    leaves = list(model.parameters())
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, leaves, materialize_grads=True)) for x in losses])


@each(["hole", "se", "simple", "transh", "transr"])
def test_a_subclass_s_tail_query_scores_its_triples_too(case):
    class Doubled(case.cls):
        def tail_query(self, h, r):
            return Mapped(super().tail_query(h, r), lambda scores: 2 * scores)

    parent = case.make()
    triples = representations(parent, case.draw(parent, [(5,)] * 3))
    torch.testing.assert_close(Doubled(**case.arguments)(*triples), 2 * parent(*triples))


@each(["distmult", "complex", "hole", "simple", "transe"])
def test_relations_are_swept_where_they_commute_with_heads(case, monkeypatch):
    class Subclass(case.cls):
        pass

    interaction, sweep, swept = case.make(), ops.sweep, []
    sides = representations(interaction, case.draw(interaction, [(5, 1), (1, 7), (5, 1)]))
    monkeypatch.setattr(ops, "sweep", lambda *arguments: swept.append(1) or sweep(*arguments))
    torch.testing.assert_close(interaction(*sides), Subclass(**case.arguments)(*sides))
    assert len(swept) == 1, "a subclass may have another formula"


@pytest.mark.parametrize("other", [2, torch.ones(3, 4)], ids=["number", "tensor"])
def test_rows_combine_with_rows_only(other):
    with pytest.raises(TypeError, match="wrap a tensor in Rows"):
        Rows(torch.ones(3, 4)) * other


CHUNKED = {
    "unfused": ("NTN", {"non_linearity": torch.nn.PReLU}, lambda model, hrt: model.score_t(hrt[:, :2])),
    "mapped": ("SimplE", {"clamp_score": 9.0}, kk.losses.cross_entropy),
    "relations": ("TransR", {}, lambda model, hrt: model.score_r(hrt[:, ::2])),
    "summed": ("BoxE", {}, kk.losses.cross_entropy),
}


@pytest.mark.parametrize("way", CHUNKED)
def test_chunks_are_recomputed_from_the_values_that_forward_read(way, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 40)
    (name, options, score), hrt = CHUNKED[way], model_cases.triples(9)
    if name == "BoxE":
        sizes = [
            {f"{kind}_{i or 'embeddings'}": 4 for i in range(n)}
            for kind, n in (("entity", 2), ("relation", 6))
        ]
        model = kk.models.EntityRelationEmbeddingModel(13, 4, kk.nn.BoxEInteraction(), *sizes)
    else:
        model = model_cases.make(name, **options)
    parameters = list(model.parameters())
    expected = model_cases.gradients([score(model, hrt)], parameters)
    scores = score(model, hrt)
    for x in parameters:
        x.data = x.data + 1
    torch.testing.assert_close(model_cases.gradients([scores], parameters), expected, rtol=0, atol=0)

    scores = score(model, hrt)
    model.entity_embeddings.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()


@pytest.mark.parametrize(
    ("path", "cls"), [("ops.forms\nForm", ops.Form), ("nn.projections\nProjection", kk.nn.Projection)]
)
def test_what_a_pickled_interaction_may_hold_keeps_its_module(path, cls):
    assert pickle.loads(f"ckge_kernels.{path}\n.".encode()) is cls


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("step", [1, 1000], ids=["counted", "sorted"])
def test_a_large_batch_s_repeats_are_found(dtype, step):
    table, ids = (
        torch.zeros(1).expand(100 * step, 1),
        (torch.randint(70, (90, 4), dtype=dtype) * step)[:, ::2],
    )
    (used, places), expected = distinct(Rows(table, ids)), ids.unique(return_inverse=True)
    torch.testing.assert_close((used.ids, places), expected, check_dtype=False)
    for bad in (-1, len(table)):
        ids[5, 1] = bad
        with pytest.raises(IndexError, match=f"holds {bad},"):
            distinct(Rows(table, ids))[0].gather()
