"""``core_product``."""

import pytest
import torch

from tests.support.op_cases import DTYPES, SELECTIONS, cover, operand
from tests.support.op_oracle import OPS, check_against, differentiate, select, trainable


def oracle(x, relations, core, x_ids, relation_ids, transpose):
    x, relations = select([x, relations], [x_ids, relation_ids])
    matrices = torch.einsum("bj,ijk->bik", relations, core.unflatten(1, (relations.shape[1], -1)))
    return torch.einsum("bik,bk->bi" if transpose else "bik,bi->bk", matrices, x)


def arguments(shape=(4, 3, 5), transpose=False, batch=7, rows="ids", relations="ids", dtype=torch.float32):
    d, e, f = shape
    x, x_ids = operand(rows, 9, f if transpose else d, batch, "cpu", dtype)
    r, r_ids = operand(relations, 8, e, batch, "cpu", dtype)
    return [x, r, torch.randn(d, e * f).to(dtype), x_ids, r_ids, transpose]


@pytest.mark.parametrize(
    ("shape", "transpose", "batch", "rows", "relations", "dtype"),
    cover(
        [(1, 1, 1), (19, 70, 5), (7, 3, 67), (67, 66, 65)],
        [False, True],
        [1, 37],
        SELECTIONS,
        SELECTIONS,
        DTYPES,
    ),
)
def test_values_and_gradients(cpp_device, two_threads, shape, transpose, batch, rows, relations, dtype):
    check_against(oracle, "core_product", arguments(shape, transpose, batch, rows, relations, dtype))


@pytest.mark.parametrize("frozen", [[0], [1], [2], [1, 2]])
def test_frozen_tables(frozen):
    check_against(oracle, "core_product", arguments(), frozen)


def test_one_table_for_rows_and_relations():
    args = arguments((4, 4, 5))
    args[1] = args[0]
    check_against(oracle, "core_product", args)


def test_an_empty_batch():
    args = arguments()
    args[3:5] = args[3][:0], args[4][:0]
    result, *gradients = differentiate(OPS.core_product, args)
    assert result.shape == (0, 5)
    assert not any(gradient.any() for gradient in gradients)


def test_opcheck():
    args = arguments()
    torch.library.opcheck(OPS.core_product.default, tuple(trainable(args)[0]))
    torch.library.opcheck(OPS.core_product_backward.default, (torch.randn(7, 5), *args, [0, 1]))


def test_a_core_that_does_not_fit():
    with pytest.raises(ValueError, match=r"core of shape \(4, 15\) does not fit x of width 4"):
        OPS.core_product(*arguments()[:-1], True)
