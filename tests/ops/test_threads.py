"""The C++ kernels on many threads: their results, their memory, their errors, and Ctrl-C."""

import json
import os
import subprocess
import sys

import pytest
import torch

from kge_kernels.ops import Form
from tests.support.op_cases import DOT, GIVEN, L2, SLICES, Size, arguments, label, replace
from tests.support.op_oracle import OPS, differentiate, loss_sum

MATRIX, LAYER = Form("matrix_distance", "norm", 2.0), Form("layer_hidden", "tanh")


def alone_and_together(threads, function):
    before = torch.get_num_threads()
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            yield function()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [3, 13])
@pytest.mark.parametrize("form", [L2, GIVEN, MATRIX], ids=label)
@pytest.mark.parametrize("name", ["sweep_topk", "sweep_rank"])
def test_threads_that_split_the_queries_too_give_the_same(name, form, threads):
    if name == "sweep_topk":
        args = replace(name, arguments(name, "cpu", form, Size(403, 1100, 17)), k=700)
    else:
        args = arguments(name, "cpu", form, Size(8001, 900, 17))
    alone, together = alone_and_together(threads, lambda: getattr(OPS, name)(*args))
    assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize(
    "name, form, size",
    [
        ("sweep", DOT, Size(301, 2048, 1000)),
        ("sweep_loss", L2, Size(301, 2048, 1000)),
        ("sweep_loss", SLICES, Size(301, 2048, 330)),
        ("sweep_loss", MATRIX, Size(11, 2048, 300)),
        ("sweep_loss", LAYER, Size(41, 2048, 30)),
        ("sweep_loss", DOT, Size(90_001, 70, 2)),
        ("paired", DOT, Size(601, 300, 1000)),
        ("paired", SLICES, Size(601, 300, 330)),
    ],
    ids=label,
)
def test_gradients_of_some_queries_at_a_time(name, form, size):
    args = arguments(name, "cpu", form, size)
    if form == SLICES and name == "paired":
        args = replace(name, args, candidate_ids=torch.randint(size.candidates, (size.queries, 1024)))
    for function in [getattr(OPS, name), *[loss_sum] * (name == "sweep_loss")]:
        runs = alone_and_together(32, lambda function=function: differentiate(function, args))
        for alone, together in zip(*runs, strict=True):
            assert (alone - together).abs().max() <= 1e-5 * alone.abs().max()


def run(code):
    """What a program prints, in a process of its own that has our imports."""
    prelude = "import json, torch\nfrom tests.ops.test_threads import *\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_WAIT_POLICY": "PASSIVE"}
    process = subprocess.run(
        [sys.executable, "-P", "-c", prelude + code],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def no_sets(queries):
    return torch.zeros(queries, 2, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)


def reductions(queries, table, form=DOT, weights=None, k=10):
    common, sets = [queries, [table], weights, *form], no_sets(len(queries))
    labels, ones = [*sets, "softmax", 1.0, 0.0], torch.ones(len(queries), 2)
    relations = torch.arange(len(queries)) % len(weights) if form == MATRIX else None
    slots = [0, -1, *[1] * (weights is not None)]
    return {
        "rank": lambda: OPS.sweep_rank(*common, sets[0][:, 0], *sets, len(table), relations),
        "topk": lambda: OPS.sweep_topk(*common, *sets, None, k, relations),
        "loss": lambda: OPS.sweep_loss(*common, *labels, relations),
        "backward": lambda: OPS.sweep_loss_backward(ones[:, 0], ones, *common, *labels, slots, relations),
        "both": lambda: OPS.sweep_loss_gradients(*common, *labels, slots, 1, relations),
    }


MEMORY = """
from bench.measure import PeakMemory
wide, ids = torch.randn(2048, 1000), torch.randint(512, (2048, 16))
trained = wide.clone().requires_grad_()
jobs = {
    "topk": reductions(torch.randn(512, 4), torch.randn(32768, 4), k=1000)["topk"],
    "rank": reductions(torch.randn(150_000, 1), torch.randn(2048, 1))["rank"],
    "loss": reductions(torch.randn(150_000, 1), torch.randn(2048, 1))["loss"],
    "gradients": reductions(wide, wide)["both"],
    "matrices": reductions(wide[:256, :64], wide[:, :64], MATRIX, torch.randn(256, 64 * 64))["both"],
    "sampled": lambda: OPS.paired([trained], [wide[:512]], None, [None], ids, "row", *DOT).sum().backward(),
}

def peak(job):
    with PeakMemory(torch.device("cpu")) as memory:
        job()
    return memory.bytes / 2**20

print(json.dumps({name: list(alone_and_together(32, lambda: peak(job))) for name, job in jobs.items()}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_threads():
    """All threads share 32 MB for their queries, and each has a block of candidates and a tile."""
    peaks = run(MEMORY)
    assert {name: peak for name, peak in peaks.items() if peak[1] - peak[0] > 32 + 32 * 1.5} == {}


OUT_OF_MEMORY = """
import resource
torch.set_num_threads(2)
jobs = reductions(torch.randn(8192, 1), torch.randn(4096, 1), k=4096)
jobs["rank"]()
# The results take 384 MB, and the threads' selections 640 MB more.
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (500 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    jobs["topk"]()
except Exception as error:
    print(json.dumps(type(error).__name__))
jobs["rank"]()
"""


@pytest.mark.skipif(sys.platform != "linux" or "asan" in os.getenv("LD_PRELOAD", ""), reason="limits memory")
def test_a_thread_that_runs_out_of_memory_raises_memory_error():
    assert run(OUT_OF_MEMORY) == "MemoryError"


INTERRUPTS = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
# None would end within the time limit. Equal rows are as crowded as can be.
queries, table, weights = torch.randn(512, 64), torch.randn(1, 64).expand(2**30, 64), torch.randn(3, 64 * 64)
jobs = [*reductions(queries, table, L2).values(), *reductions(queries, table, MATRIX, weights).values()]
filters, matrix = torch.randn(1, 36).expand(2**14, 36), torch.randn(1, 2**22)
jobs += [
    lambda: OPS.sweep(queries, [table[: 2**19, :32]], filters, *Form("filters")),
    lambda: OPS.paired([queries], [table[: 2**28, :32]], filters, [None], None, "row", *Form("filters")),
    lambda: OPS.paired(
        [matrix[:, :2048]], [matrix[:, :2048].expand(2**26, -1)], matrix, [None], None, "row", *MATRIX,
        torch.zeros(1, dtype=torch.int64),
    ),
]

def is_interrupted(job):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        job()
    except KeyboardInterrupt:
        return True

small = reductions(queries, torch.randn(300, 64), L2)["topk"]
before = small()
stopped = [list(alone_and_together(3, lambda: is_interrupted(job))) for job in jobs]
print(json.dumps([stopped, all(map(torch.equal, small(), before))]))
"""


def test_ctrl_c_stops_a_kernel():
    assert run(INTERRUPTS) == [[[True, True]] * 13, True]
