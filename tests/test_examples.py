"""The example scripts at small sizes."""

import re

import pytest
import torch

import kge_kernels as kk
from examples import demo, labelled, negative_sampling, one_vs_all, predict


@pytest.mark.parametrize("example", [one_vs_all, negative_sampling])
def test_training_examples_learn(example):
    # Guessing gives about 0.05.
    assert example.main(epochs=8, embedding_dim=32) > 0.3


def test_labelled_triples_become_a_saved_model(tmp_path):
    assert labelled.main(out=tmp_path / "model.pt", epochs=4) > 0.5
    saved = torch.load(tmp_path / "model.pt", weights_only=True)
    model = kk.models.ComplEx(**saved["config"])
    model.load_state_dict(saved["weights"])
    query = [saved["entities"].index("antibiotic"), saved["relations"].index("treats")]
    tail = saved["entities"][kk.topk(model, torch.tensor([query]), 1).indices.item()]
    assert f"antibiotic\ttreats\t{tail}\n" in labelled.UMLS_TRAIN_PATH.read_text()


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
