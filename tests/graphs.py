"""Small graphs and models for the tests of ranking, top-k and losses, and their brute-force answers."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kge_kernels as kk
from kge_kernels import driver
from kge_kernels.nn import chunks
from kge_kernels.targets import layout

ENTITIES, RELATIONS = 37, 5
TARGETS = ["head", "relation", "tail"]

#: Every model, and those settings that take another way to the sweep's reductions.
SETTINGS = {name: (name, {}) for name in kk.models.MODELS} | {
    "ConvE": ("ConvE", {"output_channels": 3, "kernel_height": 2, "kernel_width": 2}),
    "ConvKB": ("ConvKB", {"num_filters": 3}),
    "ComplEx-inverse": ("ComplEx", {"inverse_relations": True}),
    "TransR-inverse": ("TransR", {"inverse_relations": True}),
    "TransE-sparse": ("TransE", {"sparse": True}),
    "NTN-unfused": ("NTN", {"non_linearity": "softsign"}),
    "SimplE-clamped": ("SimplE", {"clamp_score": 0.25}),
}


def make_model(setting, entities=ENTITIES, **options):
    """In float64 and eval mode, so that no rounding or dropout reorders scores."""
    name, arguments = SETTINGS[setting]
    arguments = arguments | data_for(name, entities, RELATIONS)
    model = kk.models.get_model_cls(name)(
        num_entities=entities, num_relations=RELATIONS, embedding_dim=12, **arguments, **options
    )
    return model.double().eval()


def tying_model(entities=ENTITIES):
    """Scores are small integers, exact in every dtype and order of summation, and many tie."""
    model = kk.models.DistMult(num_entities=entities, num_relations=RELATIONS, embedding_dim=5)
    for table in model.parameters():
        table.detach().random_(-1, 2)
    return model.eval()


def small_chunks(monkeypatch):
    """Make a few dozen queries take several chunks, and each chunk several calls of a kernel."""
    for name, value in (("CHUNK", 32), ("CALL_WORK", 1)):
        monkeypatch.setattr(driver, name, value)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 20 * ENTITIES)


def random_triples(count, entities=ENTITIES, relations=RELATIONS):
    return torch.stack([torch.randint(n, (count,)) for n in (entities, relations, entities)], dim=1)


def awkward_triples(count, entities, relations):
    """Half the edges meet hub 0. Some repeat, some are loops; the last entity and relation have none."""
    triples = random_triples(count, entities - 1, relations - 1)
    triples[0::4, 0] = triples[1::4, 2] = 0
    triples[2::9, 2] = triples[2::9, 0]
    triples[count - count // 10 :] = triples[: count // 10].clone()
    return triples


def data_for(name, entities, relations):
    """What a model with an encoder needs besides its sizes."""
    if name == "RGCN":
        return {"triples": awkward_triples(3 * entities, entities, relations)}
    return {"literals": torch.randn(entities, 3)} if name.endswith("Literal") else {}


def all_scores(model, target, pairs):
    return getattr(model, f"score_{target[0]}")(pairs)


def labels(known, target, pairs, count):
    """``(B, count)``: whether ``known`` has each answer to each pair."""
    given, answers = layout(target).split(known.to(pairs.device))
    queries, matches = (pairs.unsqueeze(1) == given).all(2).nonzero(as_tuple=True)
    result = pairs.new_zeros((len(pairs), count), dtype=torch.bool)
    result[queries, answers[matches]] = True
    return result


def scores_and_competitors(model, target, pairs, known=None, candidates=None):
    scores = all_scores(model, target, pairs).detach()
    competes = torch.ones_like(scores, dtype=torch.bool)
    if known is not None:
        competes &= ~labels(known, target, pairs, scores.shape[1])
    if candidates is not None:
        competes &= torch.isin(torch.arange(scores.shape[1]), candidates.cpu()).to(scores.device)
    return scores, competes


class Watch(TorchDispatchMode):
    """Records the ops that run, and the most elements that any of them returned."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result
