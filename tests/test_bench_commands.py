"""The commands of bench/ beside the main benchmark, on small graphs."""

import re

import pytest
import torch

import kge_kernels as kk
from bench import (
    features,
    graphs,
    learning,
    memory,
    patched,
    planning,
    programs,
    published,
    quick_model,
    rgcn,
    steps,
)
from tests.support.model_cases import NAMES

GRAPH = graphs.synthetic(30, 4, (200, 20, 20))


@pytest.mark.parametrize("name", published.RECIPES)
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "VALIDATE_EVERY", 1)
    recipe = published.RECIPES[name]
    unbroken = published.Run(recipe, GRAPH, 0, None)
    start = unbroken.recipe.model.entity_embeddings.weight.clone()
    unbroken.train(2)
    published.Run(recipe, GRAPH, 0, tmp_path / "run.pt").train(1)
    resumed = published.Run(recipe, GRAPH, 0, tmp_path / "run.pt")
    assert resumed.epoch == 1
    resumed.train(2)
    assert not torch.equal(resumed.recipe.model.entity_embeddings.weight, start)
    ends = [(run.recipe.model.state_dict(), run.best) for run in (resumed, unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_training_on_inverse_triples_teaches_the_inverse_relations():
    run = published.Run(published.ComplExN3WN18RR, GRAPH, 0, None)
    run.evaluated.load_state_dict(run.recipe.model.state_dict())
    both = [kk.rank(run.evaluated, GRAPH.test, side).realistic for side in ("tail", "head")]
    assert torch.equal(
        kk.rank(run.recipe.model, published.with_inverses(GRAPH.test)).realistic, torch.cat(both)
    )


def test_the_command_tests_the_epoch_with_the_best_validation(tmp_path, capsys):
    folder = tmp_path / "wn18rr"
    folder.mkdir()
    for split in ("train", "valid", "test"):
        lines = [f"{h}\t{r}\t{t}\n" for h, r, t in getattr(GRAPH, split).tolist()]
        (folder / f"{split}.txt").write_text("".join(lines))
    published.main(["--only", "wn18rr", "--data", str(tmp_path), "--epochs", "20"])
    out, err = capsys.readouterr()
    validations = [float(line.split()[-1]) for line in err.splitlines() if "validation" in line]
    *_, valid, epoch, _, _ = out.splitlines()[-1].split("|")
    assert float(valid) == pytest.approx(max(validations), abs=6e-4)
    assert epoch.strip() == f"{5 * (1 + validations.index(max(validations)))} of 20"


@pytest.mark.parametrize("job", ["rank", "rank-heads", "topk", "loss"])
def test_the_memory_command_prints_three_sizes(job, capsys, monkeypatch):
    monkeypatch.setattr(memory, "ENOUGH_SECONDS", 0)
    memory.main(["--models", "transe", "--job", job, "--entities", "200", "--queries", "30", "--dim", "8"])
    rows = [line.split(" | ")[1:3] for line in capsys.readouterr().out.splitlines() if "transe" in line]
    assert rows == [["200", "30"], ["20", "30"], ["200", "3"]]


@pytest.mark.parametrize("name", [*NAMES, "RGCN"])
def test_every_model_learns_with_its_defaults(name):
    # Random scores give 0.04. UM ignores relations, and gets little further.
    valid, _ = learning.run(name, ours=True, epochs=8)
    assert valid > (0.08 if name == "UM" else 0.25)


def test_learning_replaces_a_row_of_its_table(tmp_path):
    page = tmp_path / "models.md"
    page.write_text(learning.DOCS.read_text())
    learning.write_row(page, "SE", "| SE | new |")
    lines = zip(learning.DOCS.read_text().split("\n"), page.read_text().split("\n"), strict=True)
    changed = [new for old, new in lines if old != new]
    assert changed == ["| SE | new |"]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_the_sides_of_each_training_step_agree():
    small = [step._replace(dim=4, batch=16, negatives=5) for step in steps.STEPS]
    triples = graphs.synthetic(5000, 4, (200, 20, 20)).train
    results = [[steps.measure(step, side, triples, 9000, 1) for step in small] for side in steps.SIDES]
    assert steps.table(small, results).count("x |") == len(small)
    results[2][0][2] *= 1.1
    with pytest.raises(AssertionError, match="the sides disagree"):
        steps.table(small, results)


def test_the_quick_recipe_learns(capsys, monkeypatch):
    monkeypatch.setattr(graphs, "load", lambda _: graphs.umls())
    quick_model.main(["", "--dim", "16", "--epochs", "5", "--batch", "256", "--validate"])
    assert float(re.fullmatch(r".*\nvalid MRR (\S+)\n", capsys.readouterr().out)[1]) > 0.5


def test_the_rgcn_benchmark_runs_and_its_sides_agree(capsys):
    # So little memory that PyG is checkpointed.
    options = "--entities 20 --relations 3 --dim 4 --bases 2 --blocks 2 --budget 0.001 --memory 1e-5"
    rgcn.main([*options.split(), "--tricks", "onednn", "--threads", str(torch.get_num_threads())])
    out = capsys.readouterr().out
    assert out.count("| expert") == out.count("| pyg, checkpointed |") == 2


def test_the_patch_is_timed_for_each_job(capsys, monkeypatch, quick_epochs):
    monkeypatch.setattr(graphs, "load", lambda _: GRAPH)
    options = "--models TransE --dim 4 --batch-size 8 --part 4 --batches 2 --triples 2 --pipelines 1"
    patched.main(options.split())
    jobs = re.findall(r"\| TransE \| (\w+) \|", capsys.readouterr().out)
    assert jobs == ["evaluation", "slcwa", "lcwa", "nations"]


def test_pykeen_s_programs_agree_with_and_without_the_patch(capsys, monkeypatch, quick_epochs):
    monkeypatch.setattr(graphs, "load", lambda _: GRAPH)
    programs.main(["--only", "TransE", "R-GCN", "NodePiece", "evaluation", "--budget", "0"])
    printed = capsys.readouterr().out
    assert re.findall(r"\| (\S+) \|.*\dx \|", printed) == ["TransE", "R-GCN", "TransE", "R-GCN", "NodePiece"]
    assert "`LCWAEvaluationLoop`" in printed


def test_further_jobs_modes_and_models_agree_with_pykeen(capsys, monkeypatch):
    monkeypatch.setattr(graphs, "load", lambda _: GRAPH)
    monkeypatch.setattr(planning, "PYKEEN_SEARCH_SECONDS", 0)
    features.main(["--models", "TuckER", "QuatE", "--dim", "4", "--budget", "0.0001"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith("x |")]
    assert [(row.split()[1], row.count("x |")) for row in rows] == [
        ("TuckER", 3),
        ("TuckER", 3),
        ("QuatE", 5),
    ]
