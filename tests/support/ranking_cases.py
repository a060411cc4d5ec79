"""Models for the tests of ranking, top-k and losses, and their brute-force answers."""

import torch

import kge_kernels as kk
from kge_kernels.evaluation import driver
from kge_kernels.ops import chunks
from kge_kernels.targets import layout
from tests.support.graphs import ENTITIES, RELATIONS
from tests.support.model_cases import ALL_NAMES, make

#: Every model, and those settings that take another way to the sweep's reductions.
SETTINGS = {name: {} for name in ALL_NAMES} | {
    "ComplEx-inverse": {"inverse_relations": True},
    "TransR-inverse": {"inverse_relations": True},
    "TransE-sparse": {"sparse": True},
    "NTN-unfused": {"non_linearity": "softsign"},
    "SimplE-clamped": {"clamp_score": 0.25},
}


def make_model(setting, entities=ENTITIES, **options):
    """In float64 and eval mode, so that no rounding or dropout reorders scores."""
    return make(setting.partition("-")[0], entities, RELATIONS, **SETTINGS[setting], **options)


def tying_model(entities=ENTITIES):
    """Scores are small integers, exact in every dtype and order of summation, and many tie."""
    model = kk.models.DistMult(num_entities=entities, num_relations=RELATIONS, embedding_dim=5)
    for table in model.parameters():
        table.detach().random_(-1, 2)
    return model.eval()


def small_chunks(monkeypatch):
    """Make a few dozen queries take several chunks."""
    monkeypatch.setattr(driver, "CHUNK", 32)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 20 * ENTITIES)


def swept_scores(model, target, pairs):
    return getattr(model, f"score_{target[0]}")(pairs)


def labels(known, target, pairs, count):
    """``(B, count)``: whether ``known`` has each answer to each pair."""
    given, answers = layout(target).split(known.to(pairs.device))
    queries, matches = (pairs.unsqueeze(1) == given).all(2).nonzero(as_tuple=True)
    result = pairs.new_zeros((len(pairs), count), dtype=torch.bool)
    result[queries, answers[matches]] = True
    return result


def scores_and_competitors(model, target, pairs, known=None, candidates=None):
    scores = swept_scores(model, target, pairs).detach()
    competes = torch.ones_like(scores, dtype=torch.bool)
    if known is not None:
        competes &= ~labels(known, target, pairs, scores.shape[1])
    if candidates is not None:
        competes &= torch.isin(torch.arange(scores.shape[1]), candidates.cpu()).to(scores.device)
    return scores, competes
