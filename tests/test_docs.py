"""The examples of the README and the docs, run from their pages."""

import re
from pathlib import Path

import pytest
import torch

import kge_kernels as kk

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's examples in order, and returns the names that they define."""

    def run_page(page):
        names = {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
        return names

    monkeypatch.chdir(tmp_path)
    return run_page


def test_readme(run, capsys):
    run("README.md")
    assert 0 < float(capsys.readouterr().out.splitlines()[0]) <= 1


def test_api(run):
    assert isinstance(run("docs/api.md")["converted"], kk.models.RotatE)


def test_models(run):
    names = run("docs/models.md")
    assert names["loss"].isfinite()
    assert torch.equal(names["vectors"], names["model"].entity_embeddings.weight)
    assert names["scores"].shape == (1, 135)


def test_training(run):
    assert run("docs/training.md")["loss"].isfinite()


def test_pykeen(run, quick_epochs, capsys):
    names = run("docs/pykeen.md")
    assert "RotatE is accelerated" in capsys.readouterr().out
    triples = names["triples"]
    torch.testing.assert_close(names["model"](triples), names["result"].model.score_hrt(triples))


def test_the_new_interaction_scores_both_sides_and_learns(run):
    names = run("docs/extending.md")
    model, triples = names["model"], names["triples"]
    h, r, t = triples.unbind(1)
    entities = model.entity_embeddings
    expected = -(model.scales(r) * entities(h) + model.relation_embeddings(r) - entities(t)).norm(dim=1)
    torch.testing.assert_close(model.score_t(triples[:, :2])[range(len(t)), t], expected)
    torch.testing.assert_close(model.score_h(triples[:, 1:])[range(len(h)), h], expected)
    assert names["metrics"].mrr > 0.5


def test_api_page_has_every_public_name():
    names = [f"kk.{name}" for name in kk.__all__]
    names += [
        f"kk.{part}.{name}"
        for part in ("distributed", "init", "losses", "optim", "pykeen")
        for name in getattr(kk, part).__all__
    ]
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if name not in page] == []
