"""``kk.pykeen.convert`` of R-GCN and the literal models."""

import pytest
import torch
from pykeen.models import model_resolver
from pykeen.triples import CoreTriplesFactory

import kge_kernels as kk
from tests.support.graphs import awkward_triples
from tests.support.model_cases import ENTITIES, RELATIONS, gradients, perturb, reload, triples
from tests.support.pykeen_cases import nations

DIM = 6


def pykeen_model(name, **options):
    graph = CoreTriplesFactory(awkward_triples(60, ENTITIES, RELATIONS), ENTITIES, RELATIONS)
    factory = graph if name == "RGCN" else nations(literal=True).training
    model = model_resolver.make(name, options, triples_factory=factory, embedding_dim=DIM, random_seed=0)
    return perturb(model).eval()


def blocks(count):
    return {"decomposition": "block", "decomposition_kwargs": {"num_blocks": count}}


def decoder(name, **kwargs):
    return {"interaction": name, "interaction_kwargs": {"embedding_dim": DIM, **kwargs}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RGCN", {}),
        ("RGCN", blocks(2) | {"activation": "prelu", "num_layers": 3, "edge_weighting": "inverse_in_degree"}),
        ("RGCN", {"decomposition": "block", "edge_weighting": "inverse_out_degree", "use_bias": False}),
        ("RGCN", {"regularizer": "lp", "interaction": "TransE", "interaction_kwargs": {"p": 1}}),
        ("RGCN", decoder("ERMLP", activation="tanh")),
        ("RGCN", decoder("ProjE", inner_activation="relu")),
        ("RGCN", decoder("TuckER", head_dropout=0.1)),
        ("DistMultLiteral", {"input_dropout": 0.3}),
        ("ComplExLiteral", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_convert(name, options):
    theirs, hrt = pykeen_model(name, **options), triples(5)
    converted = kk.pykeen.convert(theirs)
    ours = reload(converted).float()
    assert type(ours).__name__ == name and not converted.training

    def results(model):
        scores = [model.score_hrt(hrt), model.score_t(hrt[:, :2]), model.score_h(hrt[:, 1:])]
        grads = gradients(scores, [p for p in model.parameters() if p.requires_grad])
        # The two lay their parameters out differently, so compare the sorted gradients.
        return scores, torch.cat([grad.flatten() for grad in grads]).sort().values

    (scores, grads), (expected, expected_grads) = results(ours), results(theirs)
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-5 * expected[1].abs().max().item())
    torch.testing.assert_close(
        grads, expected_grads, rtol=1e-4, atol=1e-5 * expected_grads.abs().max().item()
    )
    if "regularizer" in options:
        theirs.post_parameter_update()
        for module in theirs.modules():
            module.training = "Regularizer" in type(module).__name__
        theirs.score_hrt(hrt)
        torch.testing.assert_close(ours.penalty(hrt), theirs.collect_regularization_term().sum())


def test_convert_keeps_dropout_and_frozen_weights():
    theirs = pykeen_model("RGCN", edge_dropout=0.3, self_loop_dropout=0).train()
    theirs.entity_representations[0].layers[0].requires_grad_(False)
    with torch.no_grad():
        ours = kk.pykeen.convert(theirs)
    assert ours.training and (ours.edge_dropout, ours.layers[0].self_loop_dropout) == (0.3, 0.3)
    assert all(p.requires_grad != name.startswith("layers.0.") for name, p in ours.named_parameters())


@pytest.mark.parametrize(
    ("name", "options", "change", "message"),
    [
        ("RGCN", {"interaction": "ComplEx"}, lambda e: None, "is real"),
        ("RGCN", blocks(4), lambda e: None, "divide"),
        ("RGCN", {}, lambda e: setattr(e, "edge_weighting", None), "edge weighting is None"),
        ("RGCN", {}, lambda e: setattr(e.layers[1], "activation", torch.nn.Tanh()), "no activation"),
        (
            "DistMultLiteral",
            {},
            lambda e: e.combination.projection.append(torch.nn.ReLU()),
            "its combination",
        ),
    ],
)
def test_convert_names_what_it_cannot_represent(name, options, change, message):
    theirs = pykeen_model(name, **options)
    change(theirs.entity_representations[0])
    with pytest.raises(ValueError, match=message):
        kk.pykeen.convert(theirs)
