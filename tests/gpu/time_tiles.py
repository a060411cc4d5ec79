"""Times other tiles beside those of the launch table, for ``make gpu-check``. ``make test`` leaves it out.

Each tile must first agree with the table's. A line for each goes to the file ``$KGE_KERNELS_TILE_TIMES``.
"""

import json
import os
import timeit

import pytest
import torch

from kge_kernels.gpu import launch
from kge_kernels.gpu.launch import Tile
from kge_kernels.ops import Form
from tests.gpu.test_device import forward_and_backward
from tests.support.op_cases import DOT, HIDDEN, KL, L1, Size, label, random_ids, scored

TRANSR, TRANSD = Form("clamped_distance:1.0", "power", 1.0), Form("dynamic_distance", "power", 2.0)
#: For each row of the table: an op, its form, queries and width, and the tiles to try for its first fields.
TRIALS = {
    "projecting": (
        "sweep_rank",
        TRANSR,
        2048,
        128,
        [(128, 32, 32, 4, 2), (128, 128, 16, 8, 2), (128, 64, 16, 4, 3)],
    ),
    "projecting gradient": ("sweep_loss", TRANSR, 512, 128, [(128, 16, 32, 2, 2), (128, 64, 32, 8, 2)]),
    "contraction product": (
        "sweep_loss",
        DOT,
        512,
        200,
        [(64, 32, 64, 4, 3), (64, 32, 128, 8, 3), (128, 32, 64, 8, 2)],
    ),
    "sweep crowded halves": ("sweep_loss", TRANSD, 512, 200, [(64, 16, 32, 4, 2), (64, 32, 32, 8, 2)]),
    "sweep halves rank": (
        "sweep_rank",
        DOT,
        8192,
        200,
        [(128, 64, 32, 8, 3), (128, 64, 64, 4, 2), (64, 64, 32, 4, 3)],
    ),
    "sweep light rank": ("sweep_rank", L1, 8192, 200, [(256, 16, 4), (512, 8, 4), (256, 32, 4)]),
    "sweep medium": ("sweep_rank", HIDDEN, 8192, 200, [(256, 8, 4), (128, 32, 4)]),
    "sweep heavy": ("sweep_rank", KL, 2048, 200, [(128, 16, 4), (256, 8, 4)]),
}
pytestmark = pytest.mark.parametrize(
    "device", ["cuda" if torch.cuda.is_available() else "triton"], indirect=True
)


def seconds(run, device):
    """On a GPU, of the best replay of a graph, which leaves the host out."""
    if device.type != "cuda":
        return timeit.timeit(run, number=1)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return min(timeit.repeat(lambda: (graph.replay(), torch.cuda.synchronize()), number=1, repeat=20))


def trial_arguments(kind, device, interpreted):
    name, form, queries, width, _ = TRIALS[kind]
    # With 14,540 candidates, TransR's and TransD's projections are as wide as their rows.
    size = Size(3, 5, 4) if interpreted else Size(queries, 14540, width)
    common, ids = scored(form, device, size, relations=237), random_ids(size.candidates, size.queries, device)
    sets = torch.arange(size.queries + 1, device=device).unfold(0, 2, 1), ids
    own = [ids, *sets, size.candidates] if name == "sweep_rank" else [*sets, "softmax", 1.0, 0.0]
    return name, common[:8] + own + common[8:]


@pytest.mark.parametrize(
    ("kind", "fields"), [(kind, fields) for kind in TRIALS for fields in [(), *TRIALS[kind][-1]]], ids=label
)
def test_tile(device, monkeypatch, kind, fields):
    # Compiling ahead takes the sizes of a card.
    interpreted = "TRITON_INTERPRET" in os.environ
    name, args = trial_arguments(kind, device, interpreted)
    for limit in ("HALVES_QUERIES", "HALVES_WORK"):
        monkeypatch.setattr(f"kge_kernels.gpu.sweep_plan.{limit}", 0)
    expected = forward_and_backward(name, args)

    table = launch.table_for(launch.card(device).capability)
    current = table[kind][-1 if kind.startswith("projecting") else 0]
    tile = Tile(*fields, *current[len(fields) :])
    monkeypatch.setitem(table, kind, (tile,))
    for ours, theirs in zip(forward_and_backward(name, args), expected, strict=True):
        # Another order of sums moves a few ranks, and the signs of a few differences.
        assert (ours - theirs).abs().double().mean() <= 1e-3 * theirs.abs().double().mean()
    line = {"kind": kind, "tile": repr(tile), "current": not fields}
    with open(os.environ["KGE_KERNELS_TILE_TIMES"], "a") as file:
        print(
            json.dumps(line | {"seconds": seconds(lambda: forward_and_backward(name, args), device)}),
            file=file,
        )
