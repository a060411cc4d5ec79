"""What only a GPU shows: its assertions, that nothing waits for it, graph replay and repeatable sums."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.op_cases import (
    BAD_VALUES,
    DOT,
    FILTERS,
    L1,
    L2,
    OP_NAMES,
    SLICES,
    Size,
    arguments,
    label,
    scored,
)
from tests.support.op_oracle import OPS, check, first, outcome, tables, trainable

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

#: Enough programs to race, on few enough rows that they meet.
SIZE = Size(700, 301, 40)
CASES = [(name, L2) for name in OP_NAMES] + [("sweep", FILTERS), ("sweep_loss", SLICES), ("sweep_loss", L1)]
every_case = pytest.mark.parametrize(("name", "form"), CASES, ids=label)


def forward_and_backward(name, args):
    """Unlike ``outcome``, this copies nothing from the host."""
    op = getattr(OPS, name)
    if name in ("sweep_rank", "sweep_topk", "relation_outer"):
        return [first(op(*args))]
    args, leaves = trainable(args)
    result = first(op(*args))
    return [result.detach(), *torch.autograd.grad(result, leaves, torch.ones_like(result))]


@pytest.mark.parametrize(("name", "argument"), BAD_VALUES)
def test_a_bad_id_fails_an_assertion(name, argument):
    code = (
        "import torch; from tests.support.op_cases import with_bad_value; "
        "from tests.support.op_oracle import outcome; "
        f"outcome({name!r}, with_bad_value({name!r}, {argument!r}, 2**40, 'cuda')); torch.cuda.synchronize()"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
    assert "kge_kernels: " in result.stdout + result.stderr


@every_case
def test_many_programs_agree_with_the_reference(name, form):
    check(name, arguments(name, "cuda", form, SIZE))


@every_case
@pytest.mark.parametrize("ordered", [False, True])
def test_no_host_sync(use_deterministic, name, form, ordered):
    args = arguments(name, "cuda", form, SIZE)
    use_deterministic(ordered)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = forward_and_backward(name, args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not any(result.isnan().any() for result in results)


@every_case
def test_a_graph_replays_on_new_values(name, form):
    args, stream, graph = arguments(name, "cuda", form, SIZE), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward_and_backward(name, args)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        replayed = forward_and_backward(name, args)
    for _ in range(2):
        for table in tables(args):
            table.copy_(table.roll(1, 0))
        graph.replay()
        for ours, eager in zip(replayed, forward_and_backward(name, args), strict=True):
            # Atomic adds land in any order.
            torch.testing.assert_close(ours, eager, rtol=0, atol=1e-5 * eager.abs().max().item())


@every_case
def test_deterministic_mode_repeats_every_bit(use_deterministic, name, form):
    use_deterministic(True)
    args = arguments(name, "cuda", form, SIZE)
    expected = outcome(name, args)
    for _ in range(5):
        assert all(map(torch.equal, outcome(name, args), expected))


def test_tf32_only_where_it_is_allowed():
    args = scored(DOT, "cuda", SIZE)
    (accurate,) = check("sweep", args, gradients=False)
    torch.set_float32_matmul_precision("high")
    try:
        error = (OPS.sweep(*args) - accurate).abs().max() / accurate.abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < error < 1e-2


@pytest.mark.parametrize("name", ["sweep_rank", "sweep_topk", "sweep_loss"])
def test_reductions_hold_no_array_of_all_scores(name):
    queries, candidates = 2048, 200_000
    common = scored(L2, "cuda", Size(queries, candidates, 16))
    ids = torch.arange(queries, device="cuda")
    sets = [torch.stack([ids, ids + 1], 1), ids]
    rest = {
        "sweep_rank": [ids, *sets, candidates],
        "sweep_topk": [*sets, None, 100],
        "sweep_loss": [*sets, "softmax", 1.0, 0.0],
    }
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    forward_and_backward(name, common + rest[name])
    assert torch.cuda.max_memory_allocated() - before < 256 * 2**20
