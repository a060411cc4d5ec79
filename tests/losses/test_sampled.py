"""The sampled losses against their formulas in PyTorch, and the negatives of ``EntityTypes``."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.ops.sampled_loss import LOSSES, sampled_loss
from kge_kernels.targets import layout
from tests.support.accuracy import assert_accurate
from tests.support.model_cases import ALL_NAMES, ENTITIES, gradients, make, triples


def formula(p, n, kept, loss, margin=0.0, temperature=1.0):
    n = n.where(kept, 0)
    if loss == "softmax":
        return torch.cat([p, (n + margin).where(kept, -math.inf)], 1).logsumexp(1) - p[:, 0]
    if loss == "margin":
        return ((margin - p + n).relu() * kept).sum(1) / kept.sum(1).clamp(min=1)
    w = (temperature * n.detach()).where(kept, -math.inf).softmax(1).where(kept, 0)
    return -functional.logsigmoid(margin + p[:, 0]) - (w * functional.logsigmoid(-margin - n)).sum(1)


def plain(model, hrt, negatives, target="tail", loss="softmax", known=None, **options):
    """Each triple's loss."""
    if target == "both":
        pair = negatives if isinstance(negatives, tuple) else (negatives, negatives)
        return (
            sum(
                plain(model, hrt, *x, loss, known, **options)
                for x in zip(pair, ("head", "tail"), strict=True)
            )
            / 2
        )
    pairs, answers = layout(target).split(hrt.long())
    scores = (model.score_h if target == "head" else model.score_t)(pairs)
    ids = negatives.long().expand(len(hrt), -1)
    kept = ids != answers[:, None]
    if known is not None:
        known_pairs, known_answers = layout(target).split(known)
        same = (pairs[:, None] == known_pairs).all(2)
        kept &= ~(same[:, None] & (ids[..., None] == known_answers)).any(2)
    return formula(scores.gather(1, answers[:, None]), scores.gather(1, ids), kept, loss, **options)


def draw(*shape, device="cpu"):
    return torch.randint(ENTITIES, shape).to(device)


def assert_same(model, actual, expected):
    assert_close(actual, expected)
    assert_close(gradients([actual], model.parameters()), gradients([expected], model.parameters()))


def op_arguments(device, count, shared=False, dtype=torch.float64, scale=3):
    """The first query keeps no negative. Some ids have the low bits of others, but must not pass for them."""
    negatives = torch.randint(40, (count,) if shared else (5, count))
    negatives[..., ::7] += 2**32
    sets = [negatives.unique(), torch.arange(0), torch.tensor([3]), torch.arange(0, 40, 3), torch.arange(20)]
    ends = torch.tensor([0, *map(len, sets)]).cumsum(0)
    ids = (torch.randint(40, (5,)), negatives, ends.unfold(0, 2, 1), torch.cat(sets))
    own = negatives.expand(5, -1)
    kept = torch.stack([~torch.isin(row, some) for row, some in zip(own, sets, strict=True)])
    scores = scale * torch.randn(5, 1 + count, dtype=dtype)
    return scores.to(device), [x.to(device) for x in ids], (kept & (own != ids[0][:, None])).to(device)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("count", "shared", "dtype", "scale"),
    [
        (0, True, torch.float64, 1),
        (19, False, torch.float64, 3),
        (150, True, torch.float32, 3),
        (16, False, torch.float32, 200),
    ],
)
def test_the_kernel_is_accurate(device, loss, count, shared, dtype, scale):
    scores, ids, kept = op_arguments(device, count, shared, dtype, scale)
    # What is left out must not count, whatever it is.
    scores[:, 1:][~kept] = math.nan
    weights = torch.linspace(1, 2, 5, device=device)

    def ours(x):
        return sampled_loss(*((x[:, 1:], x[:, :1]) if shared else (x, None)), *ids, loss, 0.7, 0.3)[0]

    def theirs(x):
        return formula(x[:, :1], x[:, 1:], kept, loss, 0.7, 0.3)

    outcomes = []
    for function, x in ((ours, scores), (theirs, scores.double()), (theirs, scores)):
        losses = function(x := x.clone().requires_grad_())
        outcomes.append([losses, *torch.autograd.grad(losses, x, weights.to(x))])
    for results in zip(*outcomes, strict=True):
        assert results[0].isfinite().all()
        assert_accurate(*results)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("column", [0, 2])
def test_a_nan_score_reaches_its_loss_and_no_other(device, loss, column):
    scores, ids = torch.randn(3, 4, device=device), torch.arange(3, device=device)
    scores[1, column] = math.nan
    losses = sampled_loss(scores, None, ids + 3, ids, None, None, loss, 1.0, 1.0)[0]
    assert losses.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("apart", [False, True])
def test_opcheck(apart):
    scores, ids, _ = op_arguments("cpu", 4)
    given = [x.clone().requires_grad_() for x in ((scores[:, 1:], scores[:, :1]) if apart else [scores])]
    torch.library.opcheck(sampled_loss, (*[*given, None][:2], *ids, "softmax", 0.5, 1.0))


@pytest.mark.parametrize("name", ALL_NAMES)
@pytest.mark.parametrize("shared", [False, True])
def test_every_model(fast_device, name, shared):
    i = ALL_NAMES.index(name) + shared
    model, hrt = make(name, inverse_relations=i % 4 == 0).to(fast_device), triples(device=fast_device)
    negatives, known = draw(*[7, 5][shared:], device=fast_device), triples(150, fast_device)
    arguments, options = (model, hrt, negatives, "both", LOSSES[i % 3]), {"margin": 0.5, "known": known}
    assert_same(
        model,
        kk.losses.negative_sampling(*arguments, **options, reduction="none"),
        plain(*arguments, **options),
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("target", "shapes"),
    [("tail", [(5,)]), ("head", [(3, 1)]), ("both", [(4,), (2,)]), ("both", [(3, 4), (2,)])],
)
def test_sides_negatives_and_weights(device, sparse, target, shapes):
    model, hrt = make("DistMult", sparse=sparse).to(device), triples(3, device).int()
    given = tuple(draw(*shape, device=device).int() for shape in shapes)
    arguments, weights = (
        (model, hrt, given if target == "both" else given[0], target),
        torch.rand(3).to(device),
    )
    actual = kk.losses.negative_sampling(*arguments, weights=weights)
    assert_same(model, actual, (weights.double() * plain(*arguments)).sum() / weights.double().sum())


@pytest.mark.parametrize("shape", [(5,), (7, 5)])
def test_reductions_and_empty_batches(shape):
    model, hrt, negatives, weights = make("TransE"), triples(), draw(*shape), torch.rand(7).double()
    expected = plain(model, hrt, negatives, loss="adversarial", temperature=0)
    for reduction, reduce in {"none": torch.clone, "sum": torch.sum, "mean": torch.mean}.items():
        options = {"loss": "adversarial", "temperature": 0, "reduction": reduction}
        assert_close(kk.losses.negative_sampling(model, hrt, negatives, **options), reduce(expected))
        if reduction != "mean":
            actual = kk.losses.negative_sampling(model, hrt, negatives, weights=weights, **options)
            assert_close(actual, reduce(weights * expected))
    empty = kk.losses.negative_sampling(model, hrt[:0], negatives[:0], "both", known=hrt, reduction="sum")
    assert empty == 0 and not any(x.any() for x in gradients([empty], model.parameters()))
    assert not kk.losses.negative_sampling(model, hrt, negatives[..., :0], reduction="none").any()


def test_all_entities_as_negatives_give_the_cross_entropy():
    model, hrt = make("ComplEx"), triples()
    expected = (kk.losses.cross_entropy(model, hrt) + kk.losses.cross_entropy(model, hrt, "head")) / 2
    assert_same(
        model, kk.losses.negative_sampling(model, hrt, torch.arange(ENTITIES), "both"), expected.clone()
    )
    none = [kk.losses.cross_entropy(model, hrt, side, reduction="none") for side in ("both", "head", "tail")]
    assert_same(model, none[0], (none[1] + none[2]) / 2)


@pytest.mark.parametrize("shape", [(5,), (7, 5)])
def test_repeated_calls_are_replayed_with_new_values(device, shape):
    model, known = make("DistMult").to(device), triples(150, device)
    index = kk.KnownTriples(known)
    for _ in range(7):
        arguments = model, triples(device=device), draw(*shape, device=device), "both"
        actual = kk.losses.negative_sampling(*arguments, known=index)
    assert "Replay" in actual.grad_fn.name()
    assert_same(model, actual, plain(*arguments, known=known).mean())


@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_repeated_calls_keep_their_gradients_sparse(device, shape):
    """UM has no relations, and so no search for distinct ids that would rule out a plan."""
    model = make("UM", sparse=True).to(device)
    for _ in range(7):
        arguments = model, triples(2, device), draw(*shape, device=device)
        actual = kk.losses.negative_sampling(*arguments)
    assert torch.autograd.grad(actual, model.entity_embeddings.weight, retain_graph=True)[0].is_sparse
    assert_same(model, actual, plain(*arguments).mean())


@pytest.mark.parametrize("name", ["ConvE", "TuckER", "DistMult"])
@pytest.mark.parametrize("shape", [(5,), (7, 5)])
def test_a_querys_dropout_is_the_same_for_its_answer_and_its_negatives(name, shape):
    model = make(name, relation_dropout=0.3).train()
    for table in model.entity_table_names:
        (weight := getattr(model, table).weight).data.copy_(weight[:1].clone())
    hrt, negatives = triples() % 3, 3 + draw(*shape) % 5
    losses = kk.losses.negative_sampling(model, hrt, negatives, reduction="none")
    assert_close(losses, torch.full_like(losses, math.log(6)))


@pytest.mark.parametrize("shared", [False, True])
def test_compiles_with_its_negatives(fresh_compiler, shared):
    model, known, types = (
        make("RotatE"),
        kk.KnownTriples(triples(99)),
        kk.EntityTypes(torch.arange(ENTITIES) // 2),
    )

    def loss(hrt, weights):
        # With two of a type, there is no choice.
        negatives = hrt[:3, 0] if shared else (types.sample(hrt[:, 0], 2), types.sample(hrt[:, 2], 3))
        return kk.losses.negative_sampling(
            model, hrt, negatives, "both", margin=1.5, known=known, weights=weights
        )

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (7, 9):
        arguments = triples(count), torch.rand(count)
        assert_same(model, compiled(*arguments), loss(*arguments))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"negatives": torch.tensor([0, 13])}, IndexError, "negatives holds the entity id 13"),
        ({"negatives": -torch.ones(7, 2).long()}, IndexError, "negatives holds the entity id -1"),
        ({"triples": torch.tensor([[0, 0, 0], [0, 0, 13]])}, IndexError, "triples holds the entity id 13"),
        (
            {"negatives": torch.zeros(6, 2).long()},
            ValueError,
            r"negatives must have shape \(K,\) or \(7, K\)",
        ),
        ({"negatives": torch.zeros(2)}, TypeError, "negatives must be int64"),
        ({"negatives": [1, 2]}, TypeError, "negatives must be a tensor of ids"),
        ({"negatives": (torch.arange(2),) * 2}, ValueError, "two for target='both', got 2 for 'tail'"),
        ({"negatives": torch.arange(2, device="meta")}, ValueError, "negatives are on meta"),
        ({"target": "relation"}, ValueError, "target must be 'head', 'tail' or 'both'"),
        ({"loss": "hinge"}, ValueError, "loss must be"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"margin": math.nan}, ValueError, "margin must be finite"),
        ({"margin": torch.ones(())}, TypeError, "margin must be a number"),
        ({"temperature": 2}, ValueError, "temperature acts on the adversarial loss only"),
        (
            {"temperature": -1, "loss": "adversarial"},
            ValueError,
            "temperature must be finite and not negative",
        ),
        ({"weights": torch.ones(7, 1)}, ValueError, r"weights must have shape \(7,\)"),
        ({"known": torch.tensor([[0, 9, 0]])}, IndexError, "known holds the relation id 9"),
    ],
)
def test_bad_arguments_change_nothing(changes, error, message):
    model = make("ConvE").train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        kk.losses.negative_sampling(model, **{"triples": triples(), "negatives": draw(3)} | changes)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_types_draw_the_others_of_a_type_evenly(fast_device):
    type_ids = torch.tensor([7, -2, 7, 99, 7, -2, 7], dtype=torch.int32)
    types = pickle.loads(pickle.dumps(kk.EntityTypes(type_ids))).to(fast_device)
    drawn = types.sample(torch.arange(7, device=fast_device).int(), 3000).cpu()
    expected = (type_ids[:, None] == type_ids).float().fill_diagonal_(0)
    expected[3, 3] = 1
    shares = functional.one_hot(drawn, 7).float().mean(1)
    assert torch.equal(shares > 0, expected > 0) and len(types) == 7
    assert_close(shares, expected / expected.sum(1, keepdim=True), rtol=0.1, atol=0)


def test_types_refuse_bad_ids():
    types, entities = kk.EntityTypes(torch.zeros(50).long()), torch.arange(5)
    assert types.sample(entities[:0], 2).shape == (0, 2)
    with pytest.raises(IndexError, match="entities holds the entity id -1"):
        types.sample(entities - 1, 2)
    with pytest.raises(ValueError, match="k must be"):
        types.sample(entities, 0)
    with pytest.raises(ValueError, match=r"type_ids must have shape \(N,\)"):
        kk.EntityTypes(entities[None])
