"""``rank`` and ``evaluate`` against brute force and against PyKEEN's evaluator."""

import pytest
import torch
from pykeen.datasets import Nations
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import model_resolver
from pykeen.training import SLCWATrainingLoop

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


def brute_force(model, triples, target, known=None, candidates=None):
    pairs, answers = layout(target).split(triples.long())
    scores, competes = scores_and_competitors(model, target, pairs, known, candidates)
    competes.scatter_(1, answers.unsqueeze(1), False)
    true = scores.gather(1, answers.unsqueeze(1))
    return kk.Ranks(1 + (competes & (scores > true)).sum(1), 1 + (competes & (scores >= true)).sum(1))


def assert_ranks(model, triples, target, known=None, candidates=None):
    actual = kk.rank(model, triples, target, known, candidates=candidates)
    torch.testing.assert_close(actual, brute_force(model, triples, target, known, candidates))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("target", TARGETS)
def test_every_model(setting, target, fast_device, monkeypatch):
    small_chunks(monkeypatch)
    model, triples = make_model(setting).to(fast_device), random_triples(45).to(fast_device)
    known, subset = random_triples(600), torch.randint(RELATIONS if target == "relation" else ENTITIES, (9,))
    assert_ranks(model, triples, target)
    assert_ranks(model, triples, target, known)
    assert_ranks(model, triples, target, known, subset)


@pytest.mark.parametrize("target", TARGETS)
def test_ties_on_every_back_end(target, device):
    model, triples, known = tying_model().to(device), random_triples(21).to(device), random_triples(600)
    assert_ranks(model, triples, target, torch.cat([known, triples.cpu()]))
    assert_ranks(model, triples, target, known, torch.tensor([4, 0, 4, 2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tables_int32_ids_and_strides(dtype, fast_device):
    model = tying_model().to(fast_device, dtype)
    triples = random_triples(40).to(fast_device, torch.int32).T.contiguous().T[::2]
    for target in TARGETS:
        assert_ranks(model, triples, target, random_triples(600).int(), torch.arange(5).int()[::2])


@pytest.mark.parametrize(
    "setting", ["DistMult", "TransE", "RotatE", "NTN", "TransR", "TransD", "ERMLP", "KG2E"]
)
@pytest.mark.parametrize("target", ["head", "tail"])
def test_equal_entities_get_the_middle_rank(setting, target, fast_device):
    model, triples = make_model(setting, entities=301).to(fast_device, torch.float32), random_triples(70, 301)
    for name in model.entity_table_names:
        table = getattr(model, name).weight.detach()
        table[1:] = table[0]
    ranks = kk.rank(model, triples, target)
    assert set(ranks.optimistic.tolist()) == {1} and set(ranks.pessimistic.tolist()) == {301}
    assert set(ranks.realistic.tolist()) == {151}
    # A true answer outside the subset is one more candidate, and ties as exactly.
    inside = layout(target).split(triples)[1] < 100
    ranks = kk.rank(model, triples, target, candidates=torch.arange(100))
    assert torch.equal(ranks.realistic.cpu(), torch.where(inside, 50.5, 51.0).double())


def test_realistic_ranks_stay_exact_past_float32():
    assert kk.Ranks(torch.tensor([2**25]), torch.tensor([2**25 + 1])).realistic.item() == 2**25 + 0.5


@pytest.mark.parametrize("candidates", [None, torch.tensor([3, 30, 7, 7, 11, 0, 21, 22, 23])])
@pytest.mark.parametrize("known_count", [None, 0, 300])
def test_evaluate_pools_both_sides_and_filters_its_own_triples(candidates, known_count, fast_device):
    model, triples = tying_model().to(fast_device), random_triples(200).to(fast_device)
    known = (
        None if known_count is None else torch.cat([random_triples(300), triples[:50].cpu()])[:known_count]
    )
    everything = None if known is None else torch.cat([known, triples.cpu()])
    heads, tails = (
        brute_force(model, triples, side, everything, candidates).realistic.cpu() for side in ("head", "tail")
    )
    result = kk.evaluate(model, triples, known, candidates=candidates)
    for metrics, ranks in ((result, torch.cat([heads, tails])), (result.head, heads), (result.tail, tails)):
        assert torch.equal(metrics.ranks, ranks)
        ranks = ranks.tolist()
        assert metrics.mrr == pytest.approx(sum(1 / rank for rank in ranks) / len(ranks))
        assert metrics.mean_rank == pytest.approx(sum(ranks) / len(ranks))
        assert metrics.hits_at(3) == pytest.approx(sum(rank <= 3 for rank in ranks) / len(ranks))
    assert f"mrr={result.mrr:.4f}" in repr(result)
    with pytest.raises(ValueError, match=r"k must.*0"):
        result.hits_at(0)


def test_repeats_change_no_rank_and_evaluate_changes_no_index():
    model, triples, known = tying_model(), random_triples(200), random_triples(300)
    subset, index = torch.arange(0, ENTITIES, 2), kk.KnownTriples(known.repeat(3, 1))
    once = kk.evaluate(model, triples, known, candidates=subset)
    repeated = kk.evaluate(model, triples.repeat(2, 1), index, candidates=subset.flip(0).repeat(2))
    assert torch.equal(repeated.head.ranks, once.head.ranks.repeat(2))
    assert torch.equal(repeated.tail.ranks, once.tail.ranks.repeat(2))
    torch.testing.assert_close(
        kk.rank(model, triples, known=index), brute_force(model, triples, "tail", known)
    )


@pytest.mark.parametrize("setting", ["DistMult", "TransR", "ConvE", "NTN-unfused"])
def test_empty_inputs(setting):
    model, triples, nothing = make_model(setting), random_triples(4), torch.zeros(0, dtype=torch.int64)
    for target in TARGETS:
        for candidates in (None, nothing):
            assert kk.rank(model, triples[:0], target, triples, candidates=candidates).realistic.shape == (0,)
        assert kk.rank(model, triples, target, triples, candidates=nothing).realistic.tolist() == [1] * 4
    with pytest.raises(ValueError, match=r"triples must.*\(0, 3\)"):
        kk.evaluate(model, triples[:0], triples)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", ["TransE", "RotatE", "NTN"])
def test_ranks_equal_pykeens_on_a_trained_model(name, inverse, quick_epochs):
    data = Nations(create_inverse_triples=inverse)
    theirs = model_resolver.make(name, triples_factory=data.training, embedding_dim=8, random_seed=0)
    SLCWATrainingLoop(model=theirs, triples_factory=data.training).train(
        data.training, num_epochs=2, batch_size=512, use_tqdm=False, pin_memory=False
    )
    # In float64 no near-tie is within rounding.
    theirs.double()
    test, others = data.testing.mapped_triples, [data.training.mapped_triples, data.validation.mapped_triples]
    evaluator = RankBasedEvaluator(clear_on_finalize=False)
    expected = evaluator.evaluate(
        theirs, test, batch_size=len(test), additional_filter_triples=others, use_tqdm=False
    )

    ours, known = kk.pykeen.convert(theirs), kk.KnownTriples(torch.cat([*others, test]))
    for side in ("head", "tail"):
        ranks = kk.rank(ours, test, side, known)
        for kind in ("optimistic", "pessimistic", "realistic"):
            assert getattr(ranks, kind).tolist() == evaluator.ranks[side, kind][0].tolist()
    result = kk.evaluate(ours, test, torch.cat(others))
    for side, metrics in (("both", result), ("head", result.head), ("tail", result.tail)):
        for metric, value in (
            ("mrr", metrics.mrr),
            ("mr", metrics.mean_rank),
            ("hits@3", metrics.hits_at(3)),
        ):
            assert value == pytest.approx(expected.get_metric(f"{side}.realistic.{metric}"))
