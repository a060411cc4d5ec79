"""On the stub driver: replayed launches equal ordinary ones, and calls keep to their budgets."""

import contextlib
from unittest import mock

import pytest
import torch

import kge_kernels as kk
from kge_kernels.definitions import recording
from tests.support.op_cases import OP_NAMES, arguments
from tests.support.op_oracle import outcome

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the stub cannot stand in for a real driver"
)

from tests.support import gpu_budgets, stub_driver  # noqa: E402


class Recorder:
    """Each storage is a slot, and has a twin for the replay."""

    def __init__(self):
        self.storages, self.twins, self.moves, self.replays, self.refused = [], [], {}, [], False
        self.add = self.replays.append

    def locate(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self.storages:
            self.storages.append(storage)
            self.twins.append(storage.clone())
        slot, offset = self.storages.index(storage), tensor.data_ptr() - storage.data_ptr()
        self.moves[tensor.data_ptr()] = self.twins[slot].data_ptr() + offset
        return slot, offset

    def refuse(self):
        self.refused = True


def record(name):
    args, recorder = arguments(name, "cpu"), Recorder()
    with stub_driver.logging() as launches, mock.patch.object(recording, "current", lambda: recorder):
        outcome(name, args)
    return launches, recorder


def replay_elsewhere(name, stream):
    """The ordinary launches, moved to the twins and to another stream; and what the replays launch."""
    ordinary, recorder = record(name)

    def move(x):
        return recorder.moves[x] if isinstance(x, stub_driver.Pointer) else x

    moved = [each._replace(stream=stream, arguments=tuple(map(move, each.arguments))) for each in ordinary]
    triton.runtime.driver.active.streams[0] = stream
    with stub_driver.logging() as replayed:
        for replay in recorder.replays:
            replay([twin.data_ptr() for twin in recorder.twins])
    triton.runtime.driver.active.streams[0] = 0
    return moved, replayed


@pytest.mark.parametrize("name", OP_NAMES)
def test_a_replay_launches_the_same_at_new_addresses_on_the_current_stream(worker, name):
    moved, replayed = worker.submit(replay_elsewhere, name, 7).result()
    assert moved
    assert replayed == moved


def log_of(call, inputs):
    """The launches, and whether any went through Triton's binder.

    A pointer stays as it is if it points into an input. Of the others, the place in a cache line remains.
    """

    def stable(x):
        known = any(t.data_ptr() <= x < t.data_ptr() + t.nbytes for t in inputs)
        return ("temporary", x % 64) if isinstance(x, stub_driver.Pointer) and not known else x

    run = triton.JITFunction.run
    with (
        stub_driver.logging() as launches,
        mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run) as binder,
    ):
        call()
    return [each._replace(arguments=tuple(map(stable, each.arguments))) for each in launches], binder.called


def first_and_later(name):
    """For each job: the launches of its first call and of its twelfth, and whether that was replayed."""
    stub_driver.install()
    model, logs = gpu_budgets.make_model(name, gpu_budgets.TIMED), {}
    for job in gpu_budgets.BATCHES.keys() - {"evaluate"}:
        with gpu_budgets.grad_mode(job):
            call, inputs = gpu_budgets.make_call(model, job, gpu_budgets.TIMED), list(model.parameters())
            (first, _), *_, (later, bound) = [log_of(call, inputs) for _ in range(12)]
        logs[job] = first, later, not bound
    return logs


@pytest.mark.parametrize("name", kk.models.MODELS)
def test_a_plan_launches_what_the_ordinary_path_does(worker, name):
    for job, (first, later, replayed) in worker.submit(first_and_later, name).result().items():
        assert replayed, job
        assert later == first != [], job


def refuses(cause):
    stub_driver.install()
    with contextlib.ExitStack() as stack:
        if cause == "version":
            stack.enter_context(mock.patch("kge_kernels.gpu.internals._KNOWN", False))
        elif cause is not None:
            getattr(triton.knobs.runtime, cause).add(id)
            stack.callback(getattr(triton.knobs.runtime, cause).remove, id)
        launches, recorder = record("fold")
    return recorder.refused, len(launches) - len(recorder.replays)


@pytest.mark.parametrize("cause", ["version", "launch_enter_hook", "launch_exit_hook"])
def test_what_cannot_be_replayed_is_refused(worker, cause):
    assert worker.submit(refuses, None).result() == (False, 0)
    assert worker.submit(refuses, cause).result() == (True, 3)


@pytest.mark.parametrize("call", gpu_budgets.BUDGETS, ids="-".join)
def test_launches_and_syncs_do_not_grow(worker, call):
    # These two are over their budgets. They wait for the ids' check, and then for their results.
    over = {
        ("DistMult", "topk"): gpu_budgets.Budget(6, 2),
        ("DistMult", "evaluate"): gpu_budgets.Budget(64, 5),
    }
    counts, most = worker.submit(gpu_budgets.count_job, *call).result(), (gpu_budgets.BUDGETS | over)[call]
    assert 0 < counts.launches <= most.launches, counts
    assert len(counts.syncs) <= most.syncs, counts


def syncs_of_quate():
    """In a first and a second call, and after a change of its multiplication table."""
    from tests.support.pykeen_cases import make

    stub_driver.install()
    model, triples = kk.pykeen.accelerate(make("QuatE")), torch.zeros(3, 3, dtype=torch.int64)
    counts = [gpu_budgets.count(lambda: model.score_hrt(triples)) for _ in range(2)]
    model.interaction.table.neg_()
    counts.append(gpu_budgets.count(lambda: model.score_hrt(triples)))
    return [(bool(each.syncs), bool(each.kernels)) for each in counts]


def test_an_accelerated_quate_reads_its_table_only_when_that_is_new(worker):
    assert worker.submit(syncs_of_quate).result() == [(True, True), (False, True), (True, False)]
