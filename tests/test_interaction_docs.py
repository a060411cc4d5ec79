"""The example of docs/extending.md, run from the page."""

import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


def test_the_example_scores_both_sides_and_learns():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    model, triples = names["model"], names["triples"]
    h, r, t = triples.unbind(1)
    entities = model.entity_embeddings
    expected = -(model.scales(r) * entities(h) + model.relation_embeddings(r) - entities(t)).norm(dim=1)
    torch.testing.assert_close(model.score_t(triples[:, :2])[range(len(t)), t], expected)
    torch.testing.assert_close(model.score_h(triples[:, 1:])[range(len(h)), h], expected)
    assert names["metrics"].mrr > 0.5
