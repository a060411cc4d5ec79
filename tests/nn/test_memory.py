"""No interaction holds a vector for each pair of query and candidate, or a matrix for each triple."""

import itertools

import pytest
import torch

from kge_kernels import ops
from kge_kernels.nn import Rows
from kge_kernels.ops import chunks
from kge_kernels.query.broadcast import Batch
from tests.support.interaction_cases import CASES, MAIN, D, each, flat, representations


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1 << 16)


def peak_floats(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 4


def id_batches(case, interaction, counts, ids):
    sides = case.draw(interaction, [(count,) for count in counts], torch.float32)
    return [
        [Batch(Rows(flat(x), each_ids), tuple(each_ids.shape)) for x in side]
        for side, each_ids in zip(sides, ids, strict=True)
    ]


@each(CASES)
@pytest.mark.parametrize("own", [False, True], ids=["shared", "own"])
def test_no_vector_for_each_pair(case, own):
    interaction, queries, count = case.make(torch.float32), 256, 400
    candidates = torch.randint(count, (queries, count)) if own else torch.arange(count).unsqueeze(0)
    known = torch.randint(4, (queries, 1))
    batches = id_batches(case, interaction, (count, 4, count), (candidates, known, known))
    peak = peak_floats(lambda: interaction.broadcast_scores(*batches).sum().backward())
    assert queries * count <= peak < queries * count * D / 2


@each(["transr", "se", "ermlpe", "conve"])
def test_no_table_for_each_relation(case):
    """The caller has gathered the relations, so each query is a group."""
    interaction, queries, count = case.make(torch.float32), 48, 1000
    sides = case.draw(interaction, [(1, count), (queries, 1), (queries, 1)], torch.float32)
    peak = peak_floats(lambda: interaction(*representations(interaction, sides)).sum().backward())
    assert peak < queries * count * D * 0.75


@each(["ntn", "rescal", "se", "transr", "tucker"])
def test_no_matrix_for_each_triple(case):
    interaction, ids = case.make(torch.float32), torch.randint(5, (4000,))
    batches = id_batches(case, interaction, (5, 5, 5), (ids, ids, ids))
    assert peak_floats(lambda: interaction.broadcast_scores(*batches).sum().backward()) < 4000 * D * D / 2


@each(["tucker"])
def test_no_matrix_for_each_gathered_relation(case):
    interaction = case.make(torch.float32)
    inputs = representations(interaction, case.draw(interaction, [(4000,)] * 3, torch.float32))
    assert peak_floats(lambda: interaction(*inputs).sum().backward()) < 4000 * D * D / 2


@each([*MAIN, "simple-clamped", "proje-sigmoid", "ntn-unfused"])
def test_reductions_keep_no_scores(case):
    interaction, queries, count = case.make(torch.float32), 1500, 1500
    ids = torch.randint(4, (queries,))
    h, r, t = id_batches(case, interaction, (count, 4, count), (torch.arange(count), ids, ids))
    spans = torch.arange(queries).unsqueeze(1) + torch.arange(2)

    def loss(arguments, positions):
        return ops.sweep_loss(*arguments.flat(spans[positions], ids, "softmax", 1.0, 0.0))[:1]

    def train():
        query = interaction.query(True, [x.rows for x in t], [x.rows for x in r])
        query.reduce(interaction.shared_candidates(True, [x.rows for x in h]), loss)[0].sum().backward()

    assert peak_floats(train) < queries * count / 2
