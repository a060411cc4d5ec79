"""Every form and variant, through ``paired`` and through each reduction of the sweep."""

import pytest
import torch

from kge_kernels.ops import Form
from tests.support.op_cases import (
    DOT,
    DTYPES,
    FORMS,
    GIVEN,
    L1,
    L2,
    LARGE,
    SIZES,
    SLICES,
    SWEEPS,
    Size,
    arguments,
    cover,
    every_form,
    label,
    on_a_grid,
    sample,
    scored,
)
from tests.support.op_oracle import check, map_tensors

FORM_OPS = ["paired", *SWEEPS]
JOBS = [
    *((name, "") for name in ("sweep", "paired", "sweep_rank", "sweep_topk")),
    *(("sweep_loss", link) for link in ("softmax", "sigmoid")),
]


@pytest.mark.parametrize(
    ("name", "link", "form", "dtype", "split", "size"),
    [case for seed, job in enumerate(JOBS) for case in every_form(*job, seed=seed)],
)
def test_every_form(device, name, link, form, dtype, split, size):
    check(name, arguments(name, device, form, size, dtype, split, link))


@pytest.mark.parametrize(
    ("name", "dtype", "size", "link"), cover(SWEEPS, DTYPES, SIZES, ["softmax", "sigmoid"])
)
def test_given_scores(device, name, dtype, size, link):
    check(name, arguments(name, device, GIVEN, size, dtype, link=link))


@pytest.mark.parametrize(("name", "count"), cover(["paired", "sweep"], [1, 2, 4, 5, 7, 17]))
def test_any_number_of_slices(device, name, count):
    args = arguments(name, device, SLICES, Size(7, 21, 9))
    queries = torch.randn(7, count * (9 + 2), device=device)
    check(name, [[queries] if name == "paired" else queries, *args[1:]])


@pytest.mark.parametrize(("name", "count"), cover(["paired", "sweep"], [1, 16, 67]))
def test_any_number_of_filters(device, name, count):
    args = arguments(name, device, Form("filters"), Size(3, 5, 9))
    args[2] = torch.randn(count, 9 + 4, device=device)
    check(name, args)


@pytest.mark.parametrize(("name", "widths"), cover(["paired", "sweep"], [(5, 21), (21, 5), (17, 17)]))
def test_dynamic_distance_resizes_entities(device, name, widths):
    args = arguments(name, device, Form("dynamic_distance", "norm", 2.0), Size(7, 21, widths[0]))
    queries = torch.randn(7, 2 * widths[1], device=device) / 4
    check(name, [[queries] if name == "paired" else queries, *args[1:]])


@pytest.mark.parametrize(("name", "form", "d"), cover(["paired", "sweep"], [DOT, L1, L2], [1, 16, 64, 333]))
def test_any_width(device, name, form, d):
    check(name, arguments(name, device, form, Size(6, 16, d)))


@pytest.mark.parametrize("form", sample(FORMS, DOT))
def test_tables_of_different_dtypes(device, form):
    queries, (left, right), weights, *_ = scored(form, device, split="halves")
    check("sweep", [queries, [left.bfloat16(), right.half()], weights, *form])


@pytest.mark.large
@pytest.mark.parametrize("form", [*FORMS, GIVEN], ids=label)
@pytest.mark.parametrize("name", SWEEPS)
def test_several_blocks_on_two_threads(device, two_threads, name, form):
    size = LARGE if form in (DOT, L1, L2, SLICES, GIVEN) else Size(20, 777, 21)
    form = form._replace(query_bias=form == DOT, candidate_bias=form == DOT)
    link = "sigmoid" if form in FORMS[::2] else "softmax"
    args = arguments(name, device, form, size, split="last_column", link=link)
    check(name, map_tensors(on_a_grid, args))


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "form", "dtype", "size"),
    cover(FORM_OPS, [DOT, L1, L2], DTYPES, [Size(1, 9001, 41), Size(601, 70, 21), Size(8, 300, 333)]),
)
def test_lopsided_sizes_on_two_threads(device, two_threads, name, form, dtype, size):
    check(name, arguments(name, device, form, size, dtype))


@pytest.mark.large
@pytest.mark.parametrize("form", FORMS, ids=label)
def test_paired_on_two_threads(device, two_threads, form):
    check("paired", map_tensors(on_a_grid, arguments("paired", device, form, Size(203, 301, 21))))
