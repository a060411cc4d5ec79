"""Every model's scores: against the reference, in all directions and in all dtypes."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kge_kernels.reference import interactions as formulas
from kge_kernels.reference import networks
from kge_kernels.reference.forms import as_complex
from tests.support.model_cases import (
    ALL_NAMES,
    ENTITIES,
    NAMES,
    RELATIONS,
    all_scores,
    gradients,
    make,
    triples,
)

#: Where a model's defaults are not the reference function of its name with that function's defaults.
REFERENCES = {
    "ComplEx": formulas.complex_,
    "ConvE": lambda h, r, t, weights: networks.conve(h[0], r, (t[0], t[1][:, 0]), weights, image=(1, 3, 4)),
    "KG2E": formulas.kg2e_kl,
    "PairRE": partial(formulas.normalized_pairre, p=1),
    "RotatE": lambda h, r, t: formulas.rotate(h, r / r.abs(), t),
    "SE": partial(formulas.se, p=1),
    "SimplE": lambda h, r, t: formulas.simple(h, r, t[::-1]),
    "TransE": partial(formulas.transe, p=1),
    "TransH": partial(formulas.transh, p=2),
    "TransR": partial(formulas.transr, p=1, power_norm=False),
    "UM": partial(formulas.um, p=1, power_norm=False),
}


def reference_scores(model, hrt):
    def rows(tables, ids):
        parts = [getattr(model, table)(ids) for table in tables]
        if model.interaction.is_complex:
            return as_complex(parts[0])
        parts = [x.unflatten(1, model.tables[table].sizes) for table, x in zip(tables, parts, strict=True)]
        return parts[0] if len(parts) == 1 else parts

    entities, relations = model.entity_table_names, model.relation_table_names
    name, weights = type(model).__name__, model.interaction.state_dict(keep_vars=True)
    reference = REFERENCES.get(name) or getattr(networks if weights else formulas, name.lower())
    return reference(*map(rows, (entities, relations, entities), hrt.T), *[weights] * bool(weights))[:, None]


@pytest.mark.parametrize("name", NAMES)
def test_scores_and_gradients_equal_the_reference(name, fast_device):
    model, hrt = make(name).to(fast_device), triples(device=fast_device)
    actual, expected = model.score_hrt(hrt), reference_scores(model, hrt)
    assert_close(actual, expected)
    assert_close(gradients([actual], model.parameters()), gradients([expected], model.parameters()))


@pytest.mark.parametrize("name", ALL_NAMES)
def test_only_the_models_that_their_papers_make_symmetric_ignore_direction(name):
    model, hrt = make(name), triples(50)
    assert torch.allclose(model(hrt), model(hrt.flip(1))) == (
        name in ("DistMult", "DistMultLiteral", "RGCN", "UM")
    )


def every_triple(model, device):
    """Scores indexed by h, r and t."""
    ids = [torch.arange(n, device=device) for n in (ENTITIES, RELATIONS, ENTITIES)]
    return model(torch.cartesian_prod(*ids)).view(ENTITIES, RELATIONS, ENTITIES)


@pytest.mark.parametrize("name", ALL_NAMES)
def test_directions_and_candidates_agree(name, fast_device):
    model, hrt = make(name).to(fast_device), triples(device=fast_device)
    cube, (h, r, t) = every_triple(model, fast_device), hrt.T
    shared = torch.tensor([0, 3, 0], device=fast_device)
    own = (hrt[:, :1] + shared) % RELATIONS
    expected = [cube[h, r, t].unsqueeze(1)]
    for rows in (cube[h, r], cube[:, r, t].T, cube[h, :, t]):
        expected += [rows, rows[:, shared], rows.gather(1, own)]
    actual = all_scores(model, hrt)
    assert_close(actual, expected)
    assert_close(gradients(actual, model.parameters()), gradients(expected, model.parameters()))
    assert_close(all_scores(model, hrt.int()), expected)
    assert_close(all_scores(model, hrt[:1]), [rows[:1] for rows in expected])


@pytest.mark.parametrize("name", [name for name in ALL_NAMES if name != "RGCN"])
def test_inverse_relations_are_the_odd_rows(name):
    model, hrt = make(name, inverse_relations=True), triples()
    doubled = type(model)(**model.config | {"num_relations": 2 * RELATIONS, "inverse_relations": False})
    doubled.double().eval().load_state_dict(model.state_dict())
    forward = hrt * torch.tensor([1, 2, 1])
    backward = forward.flip(1) + torch.tensor([0, 1, 0])
    assert_close(model(hrt), doubled(forward))
    assert_close(model.score_t(hrt[:, :2]), doubled.score_t(forward[:, :2]))
    assert_close(model.score_r(hrt[:, ::2]), doubled.score_r(hrt[:, ::2])[:, ::2])
    for heads in (None, torch.tensor([5, 1]), torch.randint(ENTITIES, (len(hrt), 3))):
        assert_close(model.score_h(hrt[:, 1:], heads), doubled.score_t(backward[:, :2], heads))


@pytest.mark.parametrize("name", ALL_NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_tables_give_float32_scores(name, dtype, fast_device):
    model, hrt = make(name, regularizer="n3").to(fast_device, dtype), triples(device=fast_device)
    exact = copy.deepcopy(model).double()
    actual, expected = ([*all_scores(m, hrt), m.penalty(hrt)] for m in (model, exact))
    assert {scores.dtype for scores in actual} == {torch.float32}
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    for grad, exact_grad in zip(
        gradients(actual, model.parameters()), gradients(expected, exact.parameters()), strict=True
    ):
        assert grad.dtype == dtype
        # Each of the eleven calls rounds its gradient to the tables' dtype, and so does their sum.
        tolerance = max(8 * torch.finfo(dtype).eps, 1e-5) * max(1, float(exact_grad.abs().max()))
        assert_close(grad.double(), exact_grad, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"sparse": True, "entity_dropout": 0.1, "relation_dropout": 0.1}])
def test_empty_batches(name, options):
    model = make(name, regularizer="lp", **options).train(bool(options))
    outputs = all_scores(model, triples(0))
    widths = [1, ENTITIES, 3, 3, ENTITIES, 3, 3, RELATIONS, 3, 3]
    assert [scores.shape for scores in outputs] == [(0, width) for width in widths]
    penalty = model.penalty(triples(0))
    assert penalty == 0
    assert not any(grad.any() for grad in gradients([*outputs, penalty], model.parameters()))
    hrt = triples()
    for none in (hrt[:0, 0], hrt[:, :0]):
        assert model.score_t(hrt[:, :2], none).shape == (len(hrt), 0)
        assert model.score_h(hrt[:, 1:], none).shape == (len(hrt), 0)
        assert model.score_r(hrt[:, ::2], none).shape == (len(hrt), 0)


@pytest.mark.parametrize("name", NAMES)
def test_ids_out_of_range_raise_in_the_users_terms(name):
    for options in ({}, {"inverse_relations": True, "sparse": True}):
        model, good = make(name, **options), triples()
        for column, count in enumerate((ENTITIES, RELATIONS, ENTITIES)):
            kind = "relation" if column == 1 else "entity"
            for value in (count, -1, -(2**63), 2**63 - 1):
                hrt = good.clone()
                hrt[3, column] = value
                calls = [("hrt", model.score_hrt, hrt), ("hrt", model.penalty, hrt)]
                for missing, (pair, score, candidates) in enumerate(
                    [
                        ("rt", model.score_h, "heads"),
                        ("ht", model.score_r, "relations"),
                        ("hr", model.score_t, "tails"),
                    ]
                ):
                    pairs = hrt[:, [i for i in range(3) if i != missing]]
                    if missing == column:
                        calls += [
                            (candidates, score, pairs, ids) for ids in (hrt[:, column], hrt[:, column, None])
                        ]
                    else:
                        calls.append((pair, score, pairs))
                for argument, function, *ids in calls:
                    with pytest.raises(IndexError, match=f"^{argument} holds the {kind} id {value},"):
                        function(*ids)


def test_malformed_batches_raise():
    model, hrt = make("TransE"), triples()
    with pytest.raises(TypeError, match="hrt must be a tensor of ids, got list"):
        model([[0, 0, 0]])
    with pytest.raises(TypeError, match=r"hr must be int64 or int32, got torch\.float32"):
        model.score_t(hrt[:, :2].float())
    with pytest.raises(ValueError, match=r"rt must have shape \(B, 2\), got \(7, 3\)"):
        model.score_h(hrt)
    with pytest.raises(ValueError, match=r"hrt must have shape \(B, 3\), got \(3,\)"):
        model.penalty(hrt[0])
    with pytest.raises(ValueError, match=r"tails must have shape \(K,\) or \(7, K\), got \(2, 3\)"):
        model.score_t(hrt[:, :2], hrt[:2])


def test_rotate_takes_only_the_angles_of_relations():
    model, hrt = make("RotatE", p=1), triples()
    expected = all_scores(model, hrt)
    with torch.no_grad():
        pairs = model.relation_embeddings.weight.unflatten(1, (-1, 2))
        pairs.mul_(0.1 + 3 * torch.rand_like(pairs[..., :1]))
    assert_close(all_scores(model, hrt), expected)
