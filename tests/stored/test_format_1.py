"""What commit 909d282 wrote, by ``write.py``, opens with the same scores."""

import contextlib
import gzip
import io
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kge_kernels as kk
from tests.stored.write import ENTITIES, HRT, RELATIONS, interaction_scores, model_scores
from tests.support.model_cases import make, reload, triples


@pytest.fixture(scope="module")
def stored():
    content = gzip.decompress(Path(__file__).with_name("format-1.pt.gz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def becoming_symmetric():
    return pytest.warns(UserWarning, match="symmetric SimplE")


def test_pickled_models_score_the_same_and_save_again(stored):
    assert len({name for name, *_ in stored["models"]}) == 24
    for name, model, _, scores in stored["models"]:
        # The later calls are replayed from plans.
        for _ in range(6):
            assert_close(model_scores(model), scores, msg=name)
        assert_close(model_scores(reload(model).float()), scores, msg=name)
        kk.losses.cross_entropy(model.train(), HRT).backward()
        model.reset_parameters()


def test_configs_and_state_dicts_score_the_same(stored):
    for name, _, content, scores in stored["models"]:
        saved = torch.load(io.BytesIO(content), weights_only=True)
        model = kk.models.MODELS[name](**saved["config"]).eval()
        with becoming_symmetric() if name == "SimplE" else contextlib.nullcontext():
            model.load_state_dict(saved["state"])
        assert_close(model_scores(model), scores, msg=name)
        assert_close(model_scores(reload(model).float()), scores, msg=name)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("prefix", ["", "0."], ids=["alone", "inside a module"])
def test_simple_keeps_its_symmetric_score_however_it_is_loaded(stored, prefix, strict):
    _, _, content, scores = next(entry for entry in stored["models"] if entry[0] == "SimplE")
    saved = torch.load(io.BytesIO(content), weights_only=True)
    model = kk.models.SimplE(**saved["config"]).eval()
    weights, state = list(model.parameters()), {prefix + key: x for key, x in saved["state"].items()}
    with becoming_symmetric():
        (torch.nn.Sequential(model) if prefix else model).load_state_dict(state, strict)
    assert model.symmetric and model.config["symmetric"]
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
    assert_close(model_scores(model), scores)


def test_a_config_that_names_the_symmetric_table_is_symmetric():
    assert make("SimplE", regularizer_kwargs={"on": ["entity_backward_embeddings"]}).symmetric


def test_a_directed_simple_stays_directed():
    model, other, hrt = make("SimplE"), make("SimplE"), triples()
    other.load_state_dict(dict(model.named_parameters()))
    assert_close([other(hrt), reload(model)(hrt)], [model(hrt)] * 2)
    with pytest.raises(RuntimeError, match="entity_tail_embeddings"):
        make("SimplE", symmetric=True).load_state_dict(model.state_dict())


def test_pickled_interactions_score_the_same(stored):
    for interaction, scores in stored["interactions"]:
        assert_close(interaction_scores(interaction), scores, msg=repr(interaction))


@pytest.mark.parametrize("target", ["head", "relation", "tail"])
def test_pickled_known_triples_filter_the_same(stored, target):
    model, every = kk.models.TransE(ENTITIES, RELATIONS), torch.cartesian_prod(*map(torch.arange, (5, 2, 5)))
    assert_close(kk.rank(model, every, target, stored["known"]), kk.rank(model, every, target, HRT))
