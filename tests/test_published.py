"""The commands for published results and for large tables, on small graphs."""

import pytest
import torch

import kge_kernels as kk
from bench import graphs, memory, published


@pytest.mark.parametrize("name", published.RECIPES)
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "VALIDATE_EVERY", 1)
    recipe, graph = published.RECIPES[name], graphs.synthetic(30, 4, (200, 20, 20))
    unbroken = published.Run(recipe, graph, 0, None)
    start = unbroken.recipe.model.entity_embeddings.weight.clone()
    unbroken.train(2)
    published.Run(recipe, graph, 0, tmp_path / "run.pt").train(1)
    resumed = published.Run(recipe, graph, 0, tmp_path / "run.pt")
    assert resumed.epoch == 1
    resumed.train(2)
    assert not torch.equal(resumed.recipe.model.entity_embeddings.weight, start)
    ends = [(run.recipe.model.state_dict(), run.best) for run in (resumed, unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_training_on_inverse_triples_teaches_the_inverse_relations():
    graph = graphs.synthetic(30, 4, (200, 20, 20))
    run = published.Run(published.ComplExN3WN18RR, graph, 0, None)
    run.evaluated.load_state_dict(run.recipe.model.state_dict())
    both = [kk.rank(run.evaluated, graph.test, side).realistic for side in ("tail", "head")]
    assert torch.equal(
        kk.rank(run.recipe.model, published.with_inverses(graph.test)).realistic, torch.cat(both)
    )


def test_the_command_tests_the_epoch_with_the_best_validation(tmp_path, capsys):
    graph, folder = graphs.synthetic(30, 4, (200, 20, 20)), tmp_path / "wn18rr"
    folder.mkdir()
    for split in ("train", "valid", "test"):
        lines = [f"{h}\t{r}\t{t}\n" for h, r, t in getattr(graph, split).tolist()]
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
