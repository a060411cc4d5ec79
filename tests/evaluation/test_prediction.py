"""``topk`` and ``topk_triples`` against sorting all scores."""

import pytest
import torch
from torch.nn.functional import pad

import kge_kernels as kk
from kge_kernels.targets import layout
from tests.support.graphs import ENTITIES, RELATIONS, TARGETS, random_triples
from tests.support.ranking_cases import (
    SETTINGS,
    make_model,
    scores_and_competitors,
    small_chunks,
    tying_model,
)


def best(scores, competes, k):
    """The k best of one row, ties by lower id, padded."""
    (ids,) = competes.nonzero(as_tuple=True)
    ids = ids[scores[ids].argsort(descending=True, stable=True)[:k]]
    return pad(scores[ids], (0, k - len(ids)), value=-torch.inf), pad(ids, (0, k - len(ids)), value=-1)


def assert_topk(model, pairs, k, target, known=None, candidates=None):
    rows = zip(*scores_and_competitors(model, target, pairs, known, candidates), strict=True)
    values, indices = map(torch.stack, zip(*[best(*row, k) for row in rows], strict=True))
    actual = kk.topk(model, pairs, k, target, known, candidates=candidates)
    torch.testing.assert_close((actual.values, actual.indices), (values, indices))


def best_triples(model, k, known=None, relations=None):
    device, entities = next(model.parameters()).device, torch.arange(model.num_entities)
    triples = torch.cartesian_prod(entities, torch.arange(RELATIONS), entities).to(device)
    pairs = triples[:: model.num_entities, :2]
    scores, competes = scores_and_competitors(model, "tail", pairs, known)
    if relations is not None:
        competes &= torch.isin(pairs[:, 1:], relations.to(device))
    values, ids = best(scores.flatten(), competes.flatten(), k)
    return kk.TopTriples(values, pad(triples, (0, 0, 0, 1), value=-1)[ids])


def random_pairs(count, target):
    return layout(target).split(random_triples(count))[0]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("target", TARGETS)
def test_topk_of_every_model(setting, target, fast_device, monkeypatch):
    small_chunks(monkeypatch)
    model, pairs = make_model(setting).to(fast_device), random_pairs(45, target).to(fast_device)
    subset = torch.randint(RELATIONS if target == "relation" else ENTITIES, (9,))
    assert_topk(model, pairs, 3, target)
    assert_topk(model, pairs, 7, target, random_triples(600), subset)


@pytest.mark.parametrize("target", TARGETS)
def test_topk_ties_on_every_back_end(target, device):
    assert_topk(tying_model().to(device), random_pairs(21, target).to(device), 4, target, random_triples(600))


@pytest.mark.parametrize("k", [0, 1, ENTITIES, ENTITIES + 4])
@pytest.mark.parametrize("candidates", [None, [], [4, 2, 4, 0]])
def test_topk_for_any_k(k, candidates, fast_device):
    candidates = None if candidates is None else torch.tensor(candidates, dtype=torch.int32)
    model, known = tying_model().to(fast_device, torch.bfloat16), random_triples(600)
    for target in TARGETS:
        pairs = random_pairs(9, target).to(fast_device, torch.int32)
        assert_topk(model, pairs, k, target, known, candidates)
        values, indices = kk.topk(model, pairs[:0], k, target, known, candidates=candidates)
        assert values.shape == indices.shape == (0, k)


@pytest.mark.parametrize("setting", SETTINGS)
def test_topk_triples_of_every_model(setting, fast_device, monkeypatch):
    small_chunks(monkeypatch)
    model, known = make_model(setting, entities=13).to(fast_device), random_triples(300, entities=13)
    values, triples = kk.topk_triples(model, 20, known)
    # Symmetric scores tie only up to rounding, so either of two triples may come first.
    torch.testing.assert_close(values, best_triples(model, 20, known).values)
    torch.testing.assert_close(values, model.score_hrt(triples).detach().flatten())
    assert len(set(map(tuple, triples.tolist())) - set(map(tuple, known.tolist()))) == 20


@pytest.mark.parametrize("k", [0, 1, 10, 500, ENTITIES * RELATIONS * ENTITIES + 3])
@pytest.mark.parametrize("relations", [None, [], [3, 1, 3]])
def test_topk_triples_breaks_ties_by_lower_ids_for_any_k(k, relations, fast_device, monkeypatch):
    small_chunks(monkeypatch)
    relations = None if relations is None else torch.tensor(relations, dtype=torch.int64)
    model = tying_model().to(fast_device)
    for known in (None, random_triples(600)):
        actual = kk.topk_triples(model, k, known, relations=relations)
        torch.testing.assert_close(actual, best_triples(model, k, known, relations))


def test_topk_triples_on_every_back_end(device, monkeypatch):
    small_chunks(monkeypatch)
    model, known = tying_model(entities=9).to(device), random_triples(100, entities=9)
    torch.testing.assert_close(kk.topk_triples(model, 12, known), best_triples(model, 12, known))


def test_answers_that_score_minus_infinity_come_before_the_padding(fast_device):
    model = tying_model(entities=3).to(fast_device)
    model.entity_embeddings.weight.detach().fill_(1e30)
    model.relation_embeddings.weight.detach().fill_(-1)
    assert_topk(model, torch.tensor([[0, 1]], device=fast_device), 5, "tail")
    torch.testing.assert_close(kk.topk_triples(model, 50), best_triples(model, 50))
