"""The benchmark's expert agrees with PyKEEN, and its commands run."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import accuracy, covering, graphs, planning, publish, results, sample
from bench.cases import CASES
from bench.expert import products
from bench.jobs import JOBS, MODULE_JOBS, bind
from bench.settings import Settings
from bench.sides import Expert
from bench.workload import Workload

GRAPH = graphs.synthetic(43, 5, (300, 20, 30))
DISTINCT_JOBS = [job for job in JOBS.values() if not job.small_graph]


@pytest.mark.parametrize("model", CASES)
def test_expert_agrees_with_pykeen(model):
    workload = Workload(CASES[model], GRAPH, Settings(dtype="float64", dim=20, batch=11))
    expert, pykeen = Expert(workload.source, workload.known, ["sharing"]), workload.side("pykeen")
    # PyKEEN's RotatE may rotate the tail instead, which changes the gradient off the unit circle.
    parameters = list(
        (workload.source.entity_representations if model == "RotatE" else workload.source).parameters()
    )
    for job in DISTINCT_JOBS:
        outcomes = []
        for side in (expert, pykeen):
            result = bind(job, side, workload.triples(job))()
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            outcomes.append([result, gradients if job.trains else []])
        torch.testing.assert_close(
            *outcomes, rtol=1e-6, atol=1e-6, msg=lambda text, job=job: f"{job.name}: {text}"
        )


@pytest.mark.parametrize("model", ["NTN", "TransE", "TransD", "TransR", "ConvE"])
def test_expert_agrees_with_itself_across_blocks_and_onednn(model):
    graph = graphs.synthetic(2000, 3, (700, 10, 600))
    workload = Workload(CASES[model], graph, Settings(dim=20))
    expert = Expert(workload.source, workload.known, ["sharing", "onednn"])
    for job in (JOBS["rank"], JOBS["topk"], JOBS["loss"], JOBS["candidates"]):
        outcomes = [accuracy.outcome(job, side, graph.test) for side in (expert, workload.reference)]
        assert accuracy.relative_error(*outcomes) < accuracy.TOLERANCE["float32"], job.name


@pytest.mark.parametrize("model", [model for model in CASES if model != "PairRE"])
def test_the_op_side_agrees_with_the_expert(model):
    workload = Workload(CASES[model], GRAPH, Settings(dtype="float64", dim=20, batch=11))
    for name in ("score_h", "triples", "candidates", "loss"):
        assert workload.error(JOBS[name], workload.side("op"), 11) < accuracy.TOLERANCE["float64"], name


@pytest.mark.parametrize("model", ["DistMult", "ComplEx", "TransE", "UM", "RotatE"])
def test_all_sides_agree_on_gathered_tensors(model):
    workload = Workload(CASES[model], GRAPH, Settings(dtype="float64", dim=20, batch=11))
    for job, side in itertools.product(MODULE_JOBS.values(), ("ours", "pykeen")):
        assert workload.error(job, workload.side(side), 11) < accuracy.TOLERANCE["float64"], (job.name, side)


def test_the_sample_covers_every_model_and_all_pairs_but_those_it_names():
    models, points = zip(*covering.cells(), strict=True)
    values = [[(name, value) for value in values] for name, values in covering.FACTORS.items()]
    wanted = {pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two)}
    covered = {pair for point in points for pair in covering.pairs(point)}
    assert wanted - covered == set(itertools.chain(*covering.LEFT_OUT.values()))
    assert set(models) == set(CASES)


def test_a_sample_is_published_worst_first(tmp_path):
    point = covering.Point("triples", "module", 5, 14, 7, 11, 1, "best", "float32")
    cell = sample.measure("DistMult", point, budget=0.001, tricks=())
    assert all(cell[side]["error"] < 1e-5 for side in ("ours", "expert", "pykeen"))
    slower = {**cell, "model": "TransE", "ours": {**cell["ours"], "seconds": 2 * cell["ours"]["seconds"]}}
    header = {"processor": "A CPU", "versions": {}, "commands": [], "left_out": ["A reason"]}
    results.write(tmp_path / "sample.json", {**header, "cells": [cell, slower]})
    publish.main([str(tmp_path / "sample.json"), "--page", str(tmp_path / "page.md")])
    text = (tmp_path / "page.md").read_text()
    assert text.index("A reason") < text.index("TransE") < text.index("DistMult")


def test_the_gpu_form_of_the_grouped_product():
    x, matrices, ids = torch.randn(70, 6), torch.randn(4, 2, 6, 3), torch.randint(3, (70,))
    expected = torch.einsum("bi,bkio->bko", x, matrices[ids])
    torch.testing.assert_close(products.padded_matmul(x, matrices, ids, block=8), expected)


def test_a_sample_keeps_relations_whole():
    triples = graphs.synthetic(500, 60, (100, 100, 4000)).test
    sample = planning.whole_relations(triples, 500)
    assert 250 < len(sample) < 1000
    assert len(sample) == torch.isin(triples[:, 1], sample[:, 1]).sum()


def test_labels_are_plain_strings(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_bytes(b'007\tr\t7\r\nNA\tr\t"null\r\n')
    graph = graphs.read(tmp_path)
    assert (graph.num_entities, graph.num_relations, len(graph.triples)) == (4, 1, 6)


def test_the_commands_run(tmp_path, monkeypatch):
    # With this, pytest-benchmark takes the command for a parallel worker and times nothing.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    saved, page = tmp_path / "tiny.json", tmp_path / "page.md"
    options = (
        "--models distmult --entities 50 --relations 4 --dim 8 --batch 20 --budget 0.002 --expert sharing"
    )
    command = [sys.executable, "-m", "bench", *options.split(), f"--save={saved}"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "vs PyKEEN" in finished.stdout
    assert len(json.loads(saved.read_text())["cells"]) == 9

    page.write_text("before\n<!-- begin tiny -->\nstale\n<!-- end tiny -->\nafter\n")
    publish.main([str(saved), "--page", str(page), "--plot", ""])
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("after\n")
    assert "DistMult" in text and "stale" not in text
