"""The examples of docs/models.md, and the commands behind its tables."""

import re
from pathlib import Path

import pytest
import torch

from tests.model_cases import NAMES

PAGE = (Path(__file__).parents[1] / "docs" / "models.md").read_text()


def test_the_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["loss"].isfinite()
    assert torch.equal(names["vectors"], names["model"].entity_embeddings.weight)
    assert names["scores"].shape == (1, 135)


@pytest.mark.parametrize("name", [*NAMES, "RGCN"])
def test_every_model_learns_with_its_defaults(name):
    pytest.importorskip("pykeen")
    from bench import learning

    # Random scores give 0.04. UM ignores relations, and gets little further.
    valid, _ = learning.run(name, ours=True, epochs=8)
    assert valid > (0.08 if name == "UM" else 0.25)


def test_learning_replaces_a_row_of_its_table(tmp_path):
    pytest.importorskip("pykeen")
    from bench import learning

    page = tmp_path / "models.md"
    page.write_text(PAGE)
    learning.write_row(page, "SE", "| SE | new |")
    lines = zip(PAGE.split("\n"), page.read_text().split("\n"), strict=True)
    changed = [new for old, new in lines if old != new]
    assert changed == ["| SE | new |"]


def test_sparse_step_prints_a_row_for_each_optimiser_and_size(capsys):
    from bench import sparse_step

    sparse_step.main(["--entities", "100", "1000", "--dim", "4", "--steps", "1"])
    rows = re.findall(r"\| (\w+) +\| +([\d,]+) \|", capsys.readouterr().out)
    assert rows == [(name, size) for name in sparse_step.OPTIMIZERS for size in ("100", "1,000")]
