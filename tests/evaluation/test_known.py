"""The index of known triples, against Python's sets."""

import copy
import pickle

import pytest
import torch

import kge_kernels as kk
from kge_kernels.known import filter_sets
from kge_kernels.targets import layout
from tests.support.graphs import TARGETS, random_triples


def as_lists(sets):
    return [sets.members[start:stop].tolist() for start, stop in sets.spans.tolist()]


def true_answers(triples, target, pairs):
    given, answers = (part.tolist() for part in layout(target).split(triples))
    return [sorted({a for g, a in zip(given, answers, strict=True) if g == pair}) for pair in pairs.tolist()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("count", [0, 1, 150])
def test_answers_are_sorted_and_distinct(target, dtype, count):
    triples = random_triples(count, 7, 3).to(dtype)
    # Ids past the graph's largest have no answers, and must not pass for other pairs.
    pairs = torch.cartesian_prod(torch.arange(16), torch.arange(16)).to(dtype)
    known = kk.KnownTriples(triples)
    assert as_lists(known.answers(target, pairs)) == true_answers(triples, target, pairs)
    assert len(known) == len(set(map(tuple, triples.tolist())))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_ids_whose_triple_overflows_one_integer(target, dtype):
    triples = (2**31 - 1 - random_triples(150, 7, 3) * 2**28).to(dtype)
    pairs = layout(target).split(triples)[0]
    expected = true_answers(triples, target, pairs)
    assert as_lists(kk.KnownTriples(triples).answers(target, pairs)) == expected
    merged = filter_sets(
        kk.KnownTriples(triples[::2]).index(target),
        pairs.long(),
        None,
        layout(target).split(triples)[1].long(),
    )
    assert as_lists(merged) == expected


def test_ids_whose_pair_overflows_raise():
    with pytest.raises(ValueError, match="too large"):
        kk.KnownTriples(torch.tensor([[2**40, 2**40, 0]]))


def test_keeps_no_reference_to_its_input_and_can_be_copied():
    triples = random_triples(50, 7, 3)
    original, known = triples.clone(), kk.KnownTriples(triples)
    assert torch.equal(triples, original)
    triples.zero_()
    for index in (known, copy.deepcopy(known), pickle.loads(pickle.dumps(known)), known.to("cpu:0")):
        for target in TARGETS:
            pairs = layout(target).split(original)[0]
            assert as_lists(index.answers(target, pairs)) == true_answers(original, target, pairs)


@pytest.mark.parametrize(
    ("triples", "error", "message"),
    [
        ([[0, 0, 0]], TypeError, "triples must be a tensor"),
        (torch.zeros(2, 3), TypeError, "triples.*float32"),
        (torch.zeros(3, 2, dtype=torch.int64), ValueError, r"triples.*\(3, 2\)"),
        (torch.tensor([[0, -4, 0]]), IndexError, "-4"),
    ],
)
def test_bad_triples(triples, error, message):
    with pytest.raises(error, match=message):
        kk.KnownTriples(triples)


def test_surely_holds_only_known_triples():
    triples = torch.tensor([[0, 0, 1], [1, 0, 0], [1, 1, 2]])
    known = kk.KnownTriples(triples)
    assert known.surely_holds(triples) and known.surely_holds(triples[1:])
    # The last two would have the keys of known triples.
    for unknown in ([0, 1, 1], [0, 2, 0], [0, 1, 3]):
        assert not known.surely_holds(torch.cat([triples, torch.tensor([unknown])]))
    assert not kk.KnownTriples(triples[:0]).surely_holds(triples)
