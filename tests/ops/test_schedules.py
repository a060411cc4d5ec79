"""Ways of ordering the work that the C++ kernels choose only at larger sizes, or for repeated queries."""

import pytest
import torch

from kge_kernels import ops
from tests.support.op_cases import (
    DOT,
    FILTERS,
    FORMS,
    GIVEN,
    L1,
    L2,
    SLICES,
    SMALL,
    Size,
    arguments,
    label,
    on_a_grid,
    scored,
)
from tests.support.op_oracle import OPS, check, check_loss_sum, loss_sum, trainable


def skewed_ids(limit, shape, device):
    """Low ids are hubs, and most high ones never occur."""
    return (torch.rand(shape) ** 6 * limit).long().to(device)


@pytest.mark.large
@pytest.mark.parametrize("frozen", [(), (0,), (1,)], ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_many_candidates_of_a_table_beyond_the_cache(device, two_threads, dtype, frozen):
    entities, relations = (torch.randn(rows, 301).to(device, dtype) for rows in (801, 5))
    ids = [skewed_ids(801, 771, device), skewed_ids(5, 771, device)]
    args = [
        [entities, relations],
        [entities],
        None,
        ids,
        skewed_ids(801, (771, 9), device),
        "row row add",
        *L2,
    ]
    check("paired", args, frozen)


@pytest.mark.large
def test_many_candidates_of_two_tables_beyond_the_cache(device, two_threads):
    queries, *rest = scored(
        DOT._replace(candidate_bias=True), device, Size(31, 2503, 101), split="last_column"
    )
    ids = skewed_ids(2503, (31, 171), device).int()
    check("paired", [[queries], *rest[:2], [None], ids, "row", *rest[2:]])


@pytest.mark.parametrize("split", ["whole", "halves"])
@pytest.mark.parametrize("form", [*FORMS, L1._replace(query_bias=True, candidate_bias=True)], ids=label)
def test_runs_of_one_candidate(cpp_device, two_threads, form, split):
    """Sorted by candidate, a hub's pairs fill several runs, and some queries come twice in one."""
    queries, candidates, *rest = scored(form, cpp_device, Size(37, 2702, 163), split=split)
    queries, *candidates = [on_a_grid(table, 256) for table in (queries, *candidates)]
    ids = skewed_ids(2702, (37, 149), cpp_device)
    check("paired", [[queries], candidates, rest[0], [None], ids, "row", *rest[1:]])


@pytest.mark.parametrize("slices", [1, 4, 9])
def test_sampled_candidates_with_any_number_of_slices(cpp_device, two_threads, slices):
    queries, table = torch.randn(11, slices * (21 + 2)), torch.randn(50, 21) / 5
    check("paired", [[queries], [table], None, [None], skewed_ids(50, (11, 203), "cpu"), "row", *SLICES])


@pytest.mark.large
@pytest.mark.parametrize("count", [1, 3, 70])
@pytest.mark.parametrize("form", [DOT, SLICES], ids=label)
def test_gradients_are_staged_in_several_chunks(fast_device, two_threads, form, count):
    queries, *rest = scored(form, fast_device, Size(1500, 90, 701))
    size = 2000 // count
    ids = [skewed_ids(1500, size, fast_device)]
    check("paired", [[queries], *rest[:2], ids, skewed_ids(90, (size, count), fast_device), "row", *rest[2:]])


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_matrices_that_many_adjacent_rows_share(cpp_device, two_threads, dtype, transpose):
    x, matrices = torch.randn(701, 2 * 19 if transpose else 139), torch.randn(3, 2 * 139 * 19)
    relations = torch.tensor([0] * 400 + [1] * 5 + [2] * 296)
    check("relation_matmul", [x.to(dtype), matrices.to(dtype), None, relations, 2, transpose])


@pytest.mark.parametrize("form", [DOT, L2, SLICES, GIVEN], ids=label)
def test_equal_neighbours_keep_their_own_targets_and_sets(device, form):
    queries, *rest = arguments("sweep_rank", device, form, Size(13, 70, 19))
    check("sweep_rank", [queries[[0, 0, 0, 1, 2, 2, 0, 3, 3, 3, 3, 4, 4]], *rest])


@pytest.mark.parametrize("form", [DOT, L2, FILTERS], ids=label)
@pytest.mark.parametrize("frozen", [(), (0,), (1,)], ids=label)
def test_loss_with_its_gradients(fast_device, form, frozen):
    check_loss_sum(arguments("sweep_loss", fast_device, form, SMALL), frozen)


@pytest.mark.large
@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
@pytest.mark.parametrize("form", [*FORMS, L1._replace(candidate_bias=True), GIVEN], ids=label)
def test_loss_with_its_gradients_in_several_tiles(device, two_threads, form, link):
    queries, candidates, *rest = arguments("sweep_loss", device, form, Size(139, 331, 5), link=link)
    queries, *candidates = map(on_a_grid, (queries, *candidates))
    check_loss_sum([queries, candidates, *rest])


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("form", [DOT, L2, SLICES, L2._replace(name="hyperplane_distance")], ids=label)
def test_loss_with_its_gradients_keeps_scores_for_some_queries_at_a_time(
    cpp_device, two_threads, form, biased
):
    form = form._replace(query_bias=biased, candidate_bias=biased)
    check_loss_sum(arguments("sweep_loss", cpp_device, form, Size(1101, 131, 19)))


def test_the_loss_follows_a_largest_score_that_rises_from_block_to_block(cpp_device, two_threads):
    scores = torch.randn(7, 3001) + torch.linspace(-300, 1e4, 3001) * torch.logspace(-4, 0, 7).unsqueeze(1)
    check_loss_sum([scores, *arguments("sweep_loss", cpp_device, GIVEN, Size(7, 3001, 1))[1:]])


@pytest.mark.parametrize("name", ["hyperplane_distance", "dynamic_distance"])
def test_scattered_queries_that_share_a_direction_keep_their_own_gradients(cpp_device, two_threads, name):
    args = arguments("sweep_loss", cpp_device, ops.Form(name, "norm", 2.0), Size(150, 1100, 19))
    directions = args[0].chunk(2, 1)[1]
    directions.copy_(directions[skewed_ids(60, 150, cpp_device)])
    check("sweep", args[:8])
    check("sweep_loss", args)
    check_loss_sum(args)


@pytest.mark.large
def test_loss_with_its_gradients_when_the_scores_do_not_fit_the_cache(fast_device, two_threads):
    check_loss_sum(arguments("sweep_loss", fast_device, DOT, Size(45, 100_003, 2)))


def test_loss_with_its_gradients_is_a_proper_op(device):
    args, leaves = trainable(arguments("sweep_loss", device, L2, Size(3, 4, 2), torch.float64))
    torch.library.opcheck(OPS.sweep_loss_gradients.default, (*args, [0, 1], 3))
    assert torch.autograd.gradcheck(lambda q, e: loss_sum(q, [e], *args[2:]), leaves, nondet_tol=1e-12)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(loss_sum(*args), leaves, create_graph=True)
    with pytest.raises(ValueError, match="slots"):
        OPS.sweep_loss_gradients(*args, [0, -1], 1)[0].backward()


@pytest.mark.large
@pytest.mark.parametrize("variant", ["norm", "power"])
@pytest.mark.parametrize("name", ["hyperplane_distance", "dynamic_distance"])
def test_projected_pairs_of_equal_widths(device, two_threads, name, variant):
    """Some projections are clamped and some are not, and the same candidate comes several times in a row."""
    form = ops.Form(name, variant, 2.0)
    queries, *rest = scored(form, device, Size(45, 68, 37), split="halves")
    ids = skewed_ids(68, (45, 50), device)
    check("paired", [[queries], *rest[:2], [None], ids, "row", *form])
