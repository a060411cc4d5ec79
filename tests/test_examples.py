"""The example scripts at small sizes, and the API page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import kge_kernels as kk
from examples import demo, negative_sampling, one_vs_all, predict

API = (Path(__file__).parents[1] / "docs" / "api.md").read_text()


@pytest.mark.parametrize("example", [one_vs_all, negative_sampling])
def test_training_examples_learn(example):
    # Guessing gives about 0.05.
    assert example.main(epochs=8, embedding_dim=32) > 0.3


def test_prediction_names_new_tails(capsys):
    labels = predict.main(k=3, epochs=1)
    graph = predict.UMLS().training
    trained = {t for h, r, t in graph.triples if (h, r) == ("antibiotic", "treats")}
    assert trained and len(set(labels) & set(graph.entity_to_id) - trained) == 3
    assert f"antibiotic treats {labels[0]}" in capsys.readouterr().out


def test_demo_does_the_same_work_as_pykeen(capsys):
    demo.main(epochs=3, embedding_dim=16)
    out = capsys.readouterr().out
    for row in ("test MRR", "test Hits@10"):
        ours, theirs = map(float, re.search(rf"{row} +(\S+) +(\S+)", out).groups())
        assert ours == pytest.approx(theirs, abs=0.002) and ours > 0.1


def test_api_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", API, re.DOTALL)), names)
    assert isinstance(names["converted"], kk.models.RotatE)


def test_api_page_has_every_public_name():
    names = [f"kk.{name}" for name in kk.__all__]
    names += [
        f"kk.{part}.{name}"
        for part in ("distributed", "init", "losses", "pykeen")
        for name in getattr(kk, part).__all__
    ]
    assert [name for name in names if name not in API] == []


def test_importing_the_package_imports_neither_pykeen_nor_triton():
    code = (
        "import sys, kge_kernels as kk; kk.pykeen.convert; assert not {'pykeen', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_readme_example_runs(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert 0 < float(capsys.readouterr().out.splitlines()[0]) <= 1
