"""The forms that project their candidates by each query's relation."""

import functools
import math

import pytest
import torch

import kge_kernels as kk
from kge_kernels import ops
from kge_kernels.ops import Form, chunks
from tests.support.accuracy import assert_accurate
from tests.support.op_cases import (
    DTYPES,
    LAYOUTS,
    SIZES,
    SMALL,
    SWEEPS,
    Size,
    arguments,
    cover,
    label,
    on_a_grid,
    random_sets,
    scored,
)
from tests.support.op_oracle import OPS, check, check_loss_sum, map_tensors, outcome, trainable, widen
from tests.support.screening_cases import INPUTS, assert_agrees_with_scores

SE, TRANSR = Form("matrix_distance", "norm", 1.0), Form("clamped_distance:0.9", "norm", 2.0)
PROJE, ERMLPE = Form("activated_dot", "tanh", query_bias=True), Form("layer_hidden", "relu")
MAIN = [SE, TRANSR, PROJE, ERMLPE]
VARIANTS = [
    *MAIN,
    Form("matrix_distance", "power", 2.0, query_bias=True),
    Form("matrix_distance", "norm", 3.0),
    Form("matrix_distance", "norm", math.inf),
    Form("clamped_distance:3.5", "power", 1.0),
    Form("clamped_distance:0.6", "power", 3.0),
    Form("clamped_distance:0.5", "norm", math.inf),
    Form("activated_dot", "leaky_relu", 0.2),
    Form("layer_hidden", "gelu", query_bias=True),
]
NAMES = ["paired", *SWEEPS]


coarse = functools.partial(on_a_grid, steps=32)


@pytest.mark.parametrize(
    ("name", "form", "dtype", "split", "size"), cover(NAMES, VARIANTS, DTYPES, ["whole", "halves"], SIZES)
)
def test_every_variant(device, name, form, dtype, split, size):
    link = "sigmoid" if split == "whole" else "softmax"
    check(name, arguments(name, device, form, size, dtype, split, link))


@pytest.mark.parametrize(
    ("name", "form", "dtype", "split", "chunk", "synchronous"),
    cover(NAMES, VARIANTS, DTYPES, ["whole", "halves"], [40, 1500, 2**22], [False, True]),
)
def test_without_a_kernel(as_on_a_gpu, monkeypatch, name, form, dtype, split, chunk, synchronous):
    as_on_a_gpu(synchronous=synchronous)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", chunk)
    args = arguments(name, "cpu", form, SMALL, dtype, split)
    check(name, args)
    if name == "sweep_loss":
        check_loss_sum(args)


@pytest.mark.parametrize(("name", "form"), cover(NAMES, MAIN))
def test_several_blocks_and_tiles_on_two_threads(cpp_device, two_threads, name, form):
    check(name, map_tensors(coarse, arguments(name, cpp_device, form, Size(139, 1100, 10))))


@pytest.mark.parametrize(
    ("name", "form", "frozen"), cover(["paired", "sweep"], MAIN, [(0,), (1,), (2,), (1, 2)])
)
def test_frozen_tables(cpp_device, name, form, frozen):
    check(name, arguments(name, cpp_device, form), frozen)


@pytest.mark.parametrize(("form", "size"), cover(MAIN, [SMALL, Size(301, 131, 5)]))
def test_loss_with_its_gradients(cpp_device, two_threads, form, size):
    check_loss_sum(map_tensors(coarse, arguments("sweep_loss", cpp_device, form, size)))


@pytest.mark.parametrize("form", [SE._replace(parameter=2.0), TRANSR], ids=label)
def test_gradients_of_many_large_matrices_come_in_pieces(two_threads, form):
    args = arguments("sweep_loss", "cpu", form, Size(40, 69, 256), split="halves")
    args[2] = torch.randn(37, args[2].shape[1]) / 16
    args[-1] = torch.randperm(40) % 37
    check("sweep", [*args[:8], args[-1]])
    check("sweep_loss", args)
    check_loss_sum(args)


@pytest.mark.parametrize(
    ("form", "relations", "shape"), cover(MAIN, [1, 7], [(1, 3000), (3000, 1), (45, 71), None])
)
def test_pairs_that_workers_share(cpp_device, two_threads, form, relations, shape):
    """Their stretches end inside a relation or a query. Without ids, each query has rows of its own."""
    size = Size(shape[0] if shape else 11, 2013, 19)
    queries, tables, weights, *rest = map_tensors(coarse, scored(form, "cpu", size, relations=relations))
    ids = torch.randint(size.candidates, shape) if shape else None
    check("paired", [[queries], tables, weights, [None], ids, "row", *rest])


def test_pairs_whose_gradients_are_staged_in_several_chunks(two_threads):
    queries, tables, weights, *rest = scored(PROJE, "cpu", Size(31, 1500, 701))
    check("paired", [[queries], tables, weights, [None], torch.randint(1500, (31, 111)), "row", *rest])


@pytest.mark.parametrize("name", ["paired", "sweep"])
def test_one_table_as_candidates_and_as_weights(two_threads, name):
    args = arguments(name, "cpu", PROJE, Size(90, 300, 40))
    check(name, [*args[:2], args[1][0], *args[3:]])


@pytest.mark.parametrize("name", ["paired", "sweep"])
def test_a_shift_among_the_rows_of_the_layer(two_threads, name):
    args = arguments(name, "cpu", ERMLPE._replace(variant="tanh"), Size(90, 300, 40))
    args[-1][::2] = 3
    check(name, args)


@pytest.mark.parametrize(("name", "form", "layout"), cover(["paired", "sweep"], MAIN, list(LAYOUTS)))
def test_any_strides(name, form, layout):
    args = arguments(name, "cpu", form)
    for actual, expected in zip(
        outcome(name, map_tensors(LAYOUTS[layout], args)), outcome(name, args), strict=True
    ):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(("name", "form"), cover(["paired", "sweep", "sweep_loss"], MAIN))
def test_no_queries(name, form):
    result, *gradients = outcome(name, arguments(name, "cpu", form, Size(0, 5, 7)))
    assert len(result) == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("name", "form"), cover(["paired", "sweep"], MAIN))
def test_copies_of_a_relation_and_rows_that_only_start_alike(name, form):
    args = arguments(name, "cpu", form, Size(23, 21, 70))
    args[2][-4:] = args[2][-5]
    args[2][-2, -1] += 1
    check(name, args, frozen=(2,))
    check(name, args)


@pytest.mark.parametrize(
    ("form", "inputs"),
    cover(
        [SE, TRANSR, PROJE, ERMLPE],
        ["random", "near_copies", "crowded", "constant", "nan_candidate", "large"],
    ),
)
def test_estimates_change_no_result(cpp_device, two_threads, form, inputs):
    """Two relations have enough queries for estimates, and the others too few."""
    size = Size(97, 3001, 35)
    queries, (table,), *rest = scored(form, cpp_device, size)
    numbers = rest[-1].min() + torch.tensor([0] * 3 + [1] * 43 + [2] * 7 + [3] * 43 + [4])
    of_queries, of_table = INPUTS[inputs]
    queries, rest[-1] = of_queries(queries), numbers[torch.randperm(97)]
    assert_agrees_with_scores([queries, [of_table(table)], *rest], random_sets(size, "cpu"), k=3)


@pytest.mark.parametrize("p", [1.0, 2.0])
def test_candidates_close_to_the_query(cpp_device, p):
    form = SE._replace(parameter=p)
    queries, (table,), weights, *_, ids = scored(form, "cpu", Size(9, 201, 19))
    table, weights = coarse(table), coarse(weights)
    matrices = weights[ids].view(9, -1, 19)
    queries = (matrices @ table[::23, :, None]).squeeze(2) + torch.randn_like(queries) / 1e3
    args = [queries, [table], weights, *form, ids]
    check("sweep", args)
    exact = OPS.sweep(*widen(args, torch.float64))[:, ::23].diagonal()
    assert_accurate(OPS.sweep(*args)[:, ::23].diagonal(), exact, exact.float())


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("name", ["SE", "TransR"])
def test_an_entity_is_at_zero_distance_from_itself(cpp_device, name, p):
    sizes = {"relation_dim": 41, "max_projection_norm": 0.01} if name == "TransR" else {}
    model = kk.models.get_model_cls(name)(70, 3, 37, scoring_fct_norm=p, **sizes)
    with torch.no_grad():
        if name == "SE":
            model.relation_head_projections.weight.copy_(model.relation_tail_projections.weight)
        else:
            model.relation_embeddings.weight.zero_()
    hr = torch.stack([torch.arange(70), torch.arange(70) % 3], 1)
    scores = torch.cat([model.score_t(hr).diagonal(), model.score_t(hr, hr[:, :1]).flatten()])
    gradients = torch.autograd.grad(scores.sum(), list(model.parameters()))
    assert not any(x.any() for x in (scores, *gradients))


@pytest.mark.parametrize("name", ["paired", "sweep", "sweep_loss"])
def test_opcheck(name):
    args, _ = trainable(arguments(name, "cpu", TRANSR, Size(3, 4, 2)))
    torch.library.opcheck(getattr(OPS, name).default, tuple(args))


@pytest.mark.parametrize("number", [-1, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_query_that_names_no_row(name, number):
    args = arguments(name, "cpu", SE)
    args[-1][:] = number
    with pytest.raises(IndexError, match=f"relation_ids holds {number}.* 5 rows"):
        getattr(OPS, name)(*args)


@pytest.mark.parametrize(
    ("form", "weights", "message"),
    [
        (SE, None, r"weights of matrix_distance must have shape \(rows, 12\), got None"),
        (SE, (2, 11), r"shape \(rows, 12\), got \(2, 11\)"),
        (SE, (2, 12), "matrix_distance needs relation_ids"),
        (SE._replace(candidate_bias=True), (2, 8), "no candidate_bias"),
        (SE._replace(name="matrix_distance:1"), (2, 12), "form must be one of"),
        (SE._replace(name="clamped_distance"), (2, 12), "limit of clamped_distance .* got ''"),
        (SE._replace(name="clamped_distance:0.0"), (2, 12), "limit of clamped_distance .* got '0.0'"),
        (ERMLPE, (1, 3), "must start with 2 rows, got 1"),
    ],
)
def test_bad_forms_and_weights(form, weights, message):
    weights = weights and torch.zeros(weights[1]).expand(weights)
    with pytest.raises(ValueError, match=message):
        ops.sweep(torch.zeros(2, 4), [torch.zeros(6, 3)], weights, *form)
