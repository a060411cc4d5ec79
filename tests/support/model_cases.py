"""Small models of every kind, and batches for them."""

import io

import torch

import kge_kernels as kk
from tests.support.graphs import data_for, random_triples

ENTITIES, RELATIONS, DIM = 13, 4, 12
ALL_NAMES = list(kk.models.MODELS)
#: The models whose entities are plain tables. models/test_encoders.py has what is particular to the others.
NAMES = [name for name, cls in kk.models.MODELS.items() if not issubclass(cls, kk.models.EncoderModel)]

#: Small ragged sizes, under the names that PyKEEN's models take too.
SIZES = {
    "ConvE": {"output_channels": 3, "kernel_height": 2},
    "ConvKB": {"num_filters": 3},
    "ERMLP": {"hidden_dim": 7},
    "ERMLPE": {"hidden_dim": 7},
    "NTN": {"num_slices": 3},
    "TransD": {"relation_dim": 5},
    "TransR": {"relation_dim": 5},
    "TuckER": {"relation_dim": 5},
}


def arguments_of(name):
    return {"embedding_dim": DIM, **SIZES.get(name, {})}


@torch.no_grad()
def perturb(model):
    """Move everything off its initial value, where biases are zero and filters are equal."""
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.add_(0.3 * torch.rand_like(buffer))
    model.post_parameter_update()
    return model


def make(name, entities=ENTITIES, relations=RELATIONS, **options):
    """A float64 model in eval mode."""
    arguments = arguments_of(name) | data_for(name, entities, relations) | options
    model = kk.models.get_model_cls(name)(entities, relations, **arguments)
    return perturb(model.double()).eval()


def reload(model):
    file = io.BytesIO()
    torch.save({"config": model.config, "state": model.state_dict()}, file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    loaded = type(model)(**saved["config"]).double().eval()
    loaded.load_state_dict(saved["state"])
    return loaded


def triples(count=7, device="cpu"):
    return random_triples(count, ENTITIES, RELATIONS).to(device)


def all_scores(model, hrt):
    """Triples, the three sweeps, and shared and per-query candidates."""
    hr, rt, ht = hrt[:, :2], hrt[:, 1:], hrt[:, ::2]
    shared = torch.arange(3, device=hrt.device) % 2 * 3
    own = (hrt[:, :1] + shared) % RELATIONS
    return [model.score_hrt(hrt)] + [
        score(pairs, ids)
        for score, pairs in ((model.score_t, hr), (model.score_h, rt), (model.score_r, ht))
        for ids in (None, shared, own)
    ]


def scores_and_losses(model, hrt, known):
    """All scores, the penalty, and both losses on both sides, as a mean and for each query."""
    return [
        *all_scores(model, hrt),
        model.penalty(hrt),
        kk.losses.cross_entropy(model, hrt, label_smoothing=0.1),
        kk.losses.cross_entropy(model, hrt, "head", reduction="none"),
        kk.losses.binary_cross_entropy(model, hrt[:, :2], known, reduction="none"),
        kk.losses.binary_cross_entropy(model, hrt[:, 1:], known, "head", label_smoothing=0.1),
    ]


def gradients(outputs, parameters):
    """Dense gradients of a fixed weighted sum of the outputs."""
    parameters = list(parameters)
    loss = sum((x.flatten() * torch.arange(x.numel(), device=x.device).cos()).sum() for x in outputs)
    return [g.to_dense() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]
