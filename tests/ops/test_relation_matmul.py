"""``relation_matmul`` and ``relation_outer``."""

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.op_cases import DTYPES, SELECTIONS, cover, operand, sample
from tests.support.op_oracle import OPS, check, check_against, differentiate, relation_matmul, widen

#: d and e of a matrix.
SHAPES = [(19, 19), (5, 70), (67, 3), (1, 1), (16, 32)]


def matmul_arguments(device, dtype, shape, slices, transpose, batch, rows="ids", relations="ids", count=4):
    d, e = shape
    x, x_ids = operand(rows, 2 * count, slices * e if transpose else d, batch, device, dtype)
    matrices, relation_ids = operand(relations, count, slices * d * e, batch, device, dtype)
    return [x, matrices, x_ids, relation_ids, slices, transpose]


@pytest.mark.parametrize(
    ("dtype", "shape", "slices", "transpose", "batch", "rows", "relations"),
    cover(DTYPES, SHAPES, [1, 3], [False, True], [1, 7, 37], SELECTIONS, SELECTIONS),
)
def test_matmul(device, dtype, shape, slices, transpose, batch, rows, relations):
    check(
        "relation_matmul", matmul_arguments(device, dtype, shape, slices, transpose, batch, rows, relations)
    )


@pytest.mark.parametrize(
    ("dtype", "shape", "slices", "left", "right", "relations"),
    cover(DTYPES, SHAPES, [1, 3], SELECTIONS, SELECTIONS, SELECTIONS),
)
def test_outer(device, dtype, shape, slices, left, right, relations):
    x, x_ids = operand(left, 9, shape[0], 11, device, dtype)
    y, y_ids = operand(right, 5, slices * shape[1], 11, device, dtype)
    table, relation_ids = operand(relations, 4, 1, 11, device, dtype)
    check("relation_outer", [x, y, x_ids, y_ids, relation_ids, len(table), slices])


@pytest.mark.parametrize(
    ("rows", "relations", "shared", "frozen"),
    cover(SELECTIONS, SELECTIONS, ["nothing", "matrices", "all"], [(), (0,)]),
)
def test_several_products(device, rows, relations, shared, frozen):
    x, x_ids = operand(rows, 5, 6, 7, device, torch.float32)
    first, relation_ids = operand(relations, 4, 6 if shared == "all" else 36, 7, device, torch.float32)
    second = torch.randn(len(first), 12, device=device) if shared == "nothing" else first
    if shared == "all":
        x, x_ids, frozen = first, relation_ids, ()
    args = [x, [first, second], x_ids, relation_ids, [1 if shared == "all" else 2, 1], [False, True]]

    def ours(*args):
        return torch.cat(OPS.relation_products(*args), 1)

    def plain(x, matrices, x_ids, relation_ids, *layouts):
        each = zip(matrices, *layouts, strict=True)
        return torch.cat([relation_matmul(x, table, x_ids, relation_ids, *own) for table, *own in each], 1)

    runs = (ours, args), (plain, widen(args, torch.float64)), (plain, widen(args))
    for results in zip(*(differentiate(function, x, frozen) for function, x in runs), strict=True):
        assert_accurate(*results)


def test_products_need_tables_of_one_height(fast_device):
    x, tables = torch.ones(1, 2, device=fast_device), [torch.ones(n, 4, device=fast_device) for n in (1, 3)]
    with pytest.raises(ValueError, match=r"equally many rows.*\(1, 4\), \(3, 4\)"):
        OPS.relation_products(x, tables, None, None, [1, 1], [False, False])


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "transpose", "count", "relations"), cover(DTYPES, [False, True], [1, 13, 400], SELECTIONS[:2])
)
def test_skewed_relations_on_two_threads(device, two_threads, dtype, transpose, count, relations):
    args = matmul_arguments(device, dtype, (37, 21), 2, transpose, 701, "ids", relations, count)
    if relations == "ids":
        args[3] = (torch.rand(701, device=device) ** 4 * count).long()
    check("relation_matmul", args)


@pytest.mark.parametrize(
    ("dtype", "transpose", "shape", "batch", "count"),
    cover(DTYPES, [False, True], [(70, 3801, 1), (67, 5, 790), (500, 270, 2)], [1, 101, 800], [1, 3]),
)
def test_matrices_beyond_the_cache(two_threads, dtype, transpose, shape, batch, count):
    args = matmul_arguments("cpu", dtype, shape[:2], shape[2], transpose, batch, count=count)
    # Of three relations, one is left without rows.
    args[3] = args[3] // 2 * 2

    def oracle(x, matrices, x_ids, relation_ids, *scalars):
        by_relation = [relation_matmul(x, m[None], None, None, *scalars) for m in matrices]
        return torch.stack(by_relation)[relation_ids, x_ids]

    check_against(oracle, "relation_matmul", args)


@pytest.mark.parametrize(("dtype", "transpose", "rows"), cover(DTYPES, [False, True], SELECTIONS[:2]))
def test_one_matrix_for_many_rows(cpp_device, two_threads, dtype, transpose, rows):
    check(
        "relation_matmul", matmul_arguments(cpp_device, dtype, (37, 21), 2, transpose, 701, rows, "one_row")
    )


def test_unused_relations_have_no_gradient(device):
    args = matmul_arguments(device, torch.float32, (5, 7), 1, False, 3)
    args[3] = torch.tensor([2, 0, 2], device=device)
    *_, gradient = check("relation_matmul", args)
    assert gradient.any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("transpose", sample([False, True], False, True))
def test_equal_rows_give_equal_products_in_any_group(device, transpose):
    """Ranks tie exactly through a projection only if a row's product is the same wherever the row is."""
    x, matrices, *_ = matmul_arguments(device, torch.float32, (37, 21), 2, transpose, 1)
    relation_ids = torch.tensor([0] * 38 + [1, 2, 2], device=device)
    matrices[:] = matrices[0].clone()
    products = OPS.relation_matmul(x[:1].repeat(41, 1), matrices, None, relation_ids, 2, transpose)
    assert torch.equal(products, products[:1].expand_as(products))
