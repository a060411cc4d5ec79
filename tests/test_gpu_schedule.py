"""The paths that the Triton back end takes only at scale: chunks, large tiles, hubs and ordered sums."""

import dataclasses
import importlib

import pytest
import torch

from kge_kernels.ops import Form
from tests.op_cases import (
    DOT,
    FILTERS,
    GIVEN,
    L1,
    L2,
    SLICES,
    Size,
    arguments,
    label,
    random_ids,
    replace,
    scored,
)
from tests.op_oracle import OPS, check, outcome

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize(
    "device", ["cuda" if torch.cuda.is_available() else "triton"], indirect=True
)
BIASED_L2 = L2._replace(query_bias=True, candidate_bias=True)


@pytest.fixture
def small_chunks(device, monkeypatch):
    for name in ("paired", "sweep_gradients", "topk"):
        monkeypatch.setattr(importlib.import_module(f"kge_kernels.gpu.{name}"), "CHUNK_ELEMENTS", 256)


@pytest.fixture(params=[False, True], ids=["atomic", "deterministic"])
def either_order(request):
    """In deterministic mode torch also fills empty tensors with NaN, which shows what is never written."""
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("sweep", DOT),
        ("sweep", FILTERS),
        ("sweep_loss", BIASED_L2),
        ("sweep_loss", SLICES),
        ("sweep_loss", L1),
        ("paired", FILTERS),
    ],
    ids=label,
)
def test_backward_in_chunks(device, small_chunks, either_order, name, form):
    check(name, arguments(name, device, form, Size(19, 70, 3), split="halves"))


@pytest.mark.parametrize("form", [DOT, GIVEN], ids=label)
def test_large_k_in_chunks(device, small_chunks, form):
    check("sweep_topk", replace("sweep_topk", arguments("sweep_topk", device, form, Size(11, 150, 3)), k=40))


@pytest.mark.parametrize("name", ["sweep_rank", "sweep_topk", "sweep_loss"])
@pytest.mark.parametrize("form", [DOT, L2], ids=label)
def test_blocks_of_queries_in_the_large_tile(device, name, form):
    check(name, arguments(name, device, form, Size(139, 141, 3)))


@pytest.mark.parametrize("form", [DOT, L1, L2], ids=label)
def test_few_queries_split_their_gradient_over_candidates(device, either_order, form):
    check("sweep", scored(form, device, Size(2, 300, 3)))


@pytest.mark.parametrize("count", [1, 3, 20])
def test_hubs_and_few_relations(device, either_order, count):
    """One entity has most of the rows, as head and as tail, and two relations have them all."""
    queries = 300 // count
    entities, relations = torch.randn(50, 6, device=device), torch.randn(2, 6, device=device)
    heads, tails = random_ids(50, queries, device), random_ids(50, (queries, count), device)
    heads, tails = (ids.masked_fill(torch.rand(ids.shape, device=device) < 0.7, 7) for ids in (heads, tails))
    ids = [heads, random_ids(2, queries, device)]
    check("paired", [[entities, relations], [entities], None, ids, tails, "row normalize row add", *L1])


def test_gathered_rows_in_chunks(device, small_chunks, either_order):
    queries, candidates = torch.randn(9, 5, device=device), torch.randn(9 * 20, 5, device=device)
    check("paired", [[queries], [candidates], None, [None], None, "row", *L2])


@pytest.mark.parametrize(
    "counts", [[600], [256, 256, 3], [0, 300, 0, 1, 290], [5] * 60], ids=["one", "aligned", "skewed", "many"]
)
def test_relations_longer_than_a_piece(device, counts):
    relations = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))].to(device)
    x, matrices = torch.randn(sum(counts), 3, device=device), torch.randn(len(counts), 12, device=device)
    check("relation_matmul", [x, matrices, None, relations, 2, False])


@pytest.mark.parametrize("form", [DOT, Form("hidden", "tanh"), Form("slices", "tanh")], ids=label)
@pytest.mark.parametrize("d", [3, 4])
def test_complex_steps_at_odd_columns(device, form, d):
    """A tile that starts inside a complex number cannot fold it."""
    odd, a, b = (torch.randn(5, width, device=device) for width in (1, 2 * d, 2 * d))
    width = {"dot": 2 * d + 2, "hidden": d + 1, "slices": d - 1}[form.name]
    tables = [odd, a, b, odd], [torch.randn(5, width, device=device)]
    check("paired", [*tables, None, [None] * 4, None, "row row row complex_multiply row", *form])


def with_bad_value(name, argument, value, device):
    args = arguments(name, device, DOT)
    position = [a.name for a in getattr(OPS, name).default._schema.arguments].index(argument)
    ids = args[position][0] if isinstance(args[position], list) else args[position]
    ids.view(-1)[-1] = value
    return args


BAD_VALUES = [
    ("fold", "ids"),
    ("paired", "operand_ids"),
    ("paired", "candidate_ids"),
    ("relation_matmul", "x_ids"),
    ("relation_matmul", "relation_ids"),
    ("relation_outer", "y_ids"),
    ("sweep_rank", "targets"),
    ("sweep_topk", "spans"),
    ("sweep_loss", "members"),
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize("value", [-(2**40), 2**40])
@pytest.mark.parametrize(("name", "argument"), BAD_VALUES)
def test_bad_ids_are_masked_and_fail_an_assertion(device, monkeypatch, name, argument, value):
    from triton.runtime import errors, interpreter

    args = with_bad_value(name, argument, value, device)
    # The interpreter skips assertions, and would crash on an address this far away.
    assert outcome(name, args)[0].isfinite().any()
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True))
    with pytest.raises(errors.InterpreterError, match="kge_kernels: "):
        outcome(name, args)
