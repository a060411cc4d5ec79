"""The fused losses against PyTorch's on all scores."""

import copy
import functools

import pytest
import torch
from torch.nn import functional

import kge_kernels as kk
from kge_kernels.targets import layout
from tests.support.accuracy import assert_accurate
from tests.support.graphs import ENTITIES, random_triples
from tests.support.ranking_cases import SETTINGS, labels, make_model, small_chunks, swept_scores, tying_model
from tests.support.watch import Watch

KINDS = ["softmax", "binary"]
SIDES = ["head", "tail"]


def fused(kind, model, triples, known, target="tail", **options):
    if kind == "softmax":
        return kk.losses.cross_entropy(model, triples, target, **options)
    return kk.losses.binary_cross_entropy(model, layout(target).split(triples)[0], known, target, **options)


def plain(
    kind, model, triples, known, target="tail", label_smoothing=0.0, reduction="mean", score=swept_scores
):
    pairs, answers = layout(target).split(triples.long())
    scores = score(model, target, pairs)
    if kind == "softmax":
        return functional.cross_entropy(scores, answers, label_smoothing=label_smoothing, reduction=reduction)
    y = labels(known, target, pairs, model.num_entities).to(scores.dtype)
    y = (1 - label_smoothing) * y + label_smoothing / model.num_entities
    losses = functional.binary_cross_entropy_with_logits(scores, y, reduction=reduction)
    return losses.mean(1) if reduction == "none" else losses


def with_gradients(loss, model):
    """Rows get different weights, so that a gradient in the wrong row shows."""
    weights = torch.linspace(1, 2, loss.numel(), dtype=loss.dtype, device=loss.device).view(loss.shape)
    gradients = torch.autograd.grad(loss, list(model.parameters()), weights, materialize_grads=True)
    return [loss.detach(), *gradients]


def assert_matches(kind, model, triples, known, target, loss=fused, **options):
    index, results = kk.KnownTriples(known).to(triples.device), []
    for function, positives in ((loss, index), (plain, known)):
        torch.manual_seed(1)
        results.append(with_gradients(function(kind, model, triples, positives, target, **options), model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("target", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_model(setting, target, kind, fast_device, monkeypatch):
    small_chunks(monkeypatch)
    model, triples = make_model(setting).to(fast_device), random_triples(23).to(fast_device)
    assert_matches(kind, model, triples, random_triples(600), target, label_smoothing=0.2, reduction="none")


@pytest.mark.parametrize("setting", ["ComplEx-inverse", "ConvE", "ERMLPE", "TuckER", "ConvKB"])
@pytest.mark.parametrize("target", SIDES)
def test_training_mode_draws_the_dropout_that_scoring_does(setting, target):
    model = make_model(setting, entity_dropout=0.2, relation_dropout=0.2).train()
    assert_matches("softmax", model, random_triples(9), random_triples(600), target)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 1.0])
def test_reductions_and_int32_ids(kind, reduction, smoothing):
    model, triples, known = make_model("DistMult"), random_triples(9).int(), random_triples(600)
    options = {"label_smoothing": smoothing, "reduction": reduction}
    assert_matches(kind, model, triples, known, "tail", **options)
    for batch in (triples, triples[:0]):
        actual, expected = (loss(kind, model, batch, known, **options) for loss in (fused, plain))
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 2**12])
def test_float32_is_accurate_up_to_scores_of_1e4(kind, scale, device):
    def score(model, _, pairs):
        entities, relations = model.entity_embeddings, model.relation_embeddings
        return (entities(pairs[:, 0]) * relations(pairs[:, 1])) @ entities.weight.T

    model, triples, known = tying_model().to(device), random_triples(21).to(device), random_triples(600)
    model.relation_embeddings.weight.detach().mul_(scale)
    assert swept_scores(model, "tail", triples[:, :2]).abs().max() >= 3 * scale
    exact, options = copy.deepcopy(model).double(), {"label_smoothing": 0.1, "reduction": "none"}
    for results in zip(
        with_gradients(fused(kind, model, triples, known.to(device), **options), model),
        with_gradients(plain(kind, exact, triples, known, score=score, **options), exact),
        with_gradients(plain(kind, model, triples, known, score=score, **options), model),
        strict=True,
    ):
        assert_accurate(*results)


@pytest.mark.parametrize(
    ("kind", "setting"), [("softmax", "NTN"), ("softmax", "TransR"), ("binary", "ComplEx-inverse")]
)
def test_compiles_as_one_graph_for_any_batch(kind, setting, fast_device):
    torch.compiler.reset()
    model, known = make_model(setting).to(fast_device), random_triples(600)
    loss = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    check = functools.partial(assert_matches, kind, model, known=known, target="head", loss=loss)
    check(triples=random_triples(9).to(fast_device), label_smoothing=0.1)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(triples=random_triples(14).to(fast_device), label_smoothing=0.1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("setting", ["ComplEx-inverse", "TransE", "NTN"])
def test_holds_no_scores_and_reads_nothing_back(kind, setting):
    # Meta tensors take a GPU's way through the code, and reading one raises.
    model, triples = make_model(setting, entities=1000).to("meta"), random_triples(500, 1000)
    known = kk.KnownTriples(triples).to("meta")
    with Watch() as watch:
        fused(kind, model, triples.to("meta"), known, "head").backward()
    assert watch.largest < 500 * 1000 / 10
    assert model.entity_embeddings.weight.grad is not None


@pytest.mark.parametrize("kind", KINDS)
def test_nan_propagates(kind):
    model, triples = tying_model(), torch.tensor([[0, 0, 1], [0, 1, 1]])
    model.relation_embeddings.weight.detach()[0] = torch.nan
    assert fused(kind, model, triples, triples, reduction="none").isnan().tolist() == [True, False]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("triple", "options", "error", "message"),
    [
        ([0, 0, 0], {"label_smoothing": 1.5}, ValueError, r"label_smoothing.*1\.5"),
        ([0, 0, 0], {"label_smoothing": torch.nan}, ValueError, "label_smoothing.*nan"),
        ([0, 0, 0], {"reduction": "batchmean"}, ValueError, "reduction.*batchmean"),
        ([0, 0, 0], {"target": "relation"}, ValueError, "target.*'relation'"),
        ([0.0, 0.0, 0.0], {}, TypeError, "(triples|pairs).*float32"),
        ([ENTITIES, 0, 0], {}, IndexError, f"(triples|pairs).*entity id {ENTITIES}"),
        ([0, -1, 0], {"target": "head"}, IndexError, "(triples|pairs).*relation id -1"),
    ],
)
def test_bad_input(kind, triple, options, error, message):
    with pytest.raises(error, match=message):
        fused(kind, tying_model(), torch.tensor([triple]), random_triples(9), **options)


@pytest.mark.parametrize("answer", [-1, ENTITIES])
def test_a_true_answer_out_of_range(answer):
    model, triples = tying_model(), torch.tensor([[0, 0, answer]])
    with pytest.raises(IndexError, match=f"triples.*entity id {answer}"):
        kk.losses.cross_entropy(model, triples)
    with pytest.raises(IndexError, match=f"known.* {answer}"):
        kk.losses.binary_cross_entropy(model, triples[:, :2], triples)


def test_known_on_another_device():
    triples = random_triples(9)
    with pytest.raises(ValueError, match=r"known is on meta.*known\.to"):
        kk.losses.binary_cross_entropy(tying_model(), triples[:, :2], kk.KnownTriples(triples).to("meta"))


@pytest.mark.parametrize("name", ["DistMult", "SimplE", "ConvE"])
def test_a_large_table_gets_one_gradient_from_queries_and_sweep(name):
    model = kk.models.get_model_cls(name)(4200, 3, embedding_dim=64).eval()
    triples = torch.tensor([[5, 0, 9], [5, 1, 5], [4199, 2, 0]])
    parameters = list(model.parameters())
    every_tail = torch.arange(4200).expand(3, -1)
    plain = functional.cross_entropy(model.score_t(triples[:, :2], every_tail), triples[:, 2])
    expected = torch.autograd.grad(plain, parameters)

    stored = functional.cross_entropy(model.score_t(triples[:, :2]), triples[:, 2])
    for loss in (kk.losses.cross_entropy(model, triples), stored):
        # A kept graph must not hand out its own gradients, nor add to them.
        for grad in torch.autograd.grad(loss, parameters, retain_graph=True):
            grad.zero_()
        halved = torch.autograd.grad(loss / 2, parameters, retain_graph=True)
        torch.testing.assert_close([2 * grad for grad in halved], list(expected))
        torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected)
