"""``core_product``."""

import pytest
import torch

from kge_kernels import ops
from tests.support.accuracy import assert_accurate
from tests.support.op_cases import DTYPES, SELECTIONS, cover, operand
from tests.support.op_oracle import differentiate, select, widen


def oracle(x, relations, core, x_ids, relation_ids, transpose):
    x, relations = select([x, relations], [x_ids, relation_ids])
    matrices = torch.einsum("bj,ijk->bik", relations, core)
    return torch.einsum("bik,bk->bi" if transpose else "bik,bi->bk", matrices, x)


def arguments(shape=(4, 3, 5), transpose=False, batch=7, rows="ids", relations="ids", dtype=torch.float32):
    d, e, f = shape
    x, x_ids = operand(rows, 9, f if transpose else d, batch, "cpu", dtype)
    r, r_ids = operand(relations, 8, e, batch, "cpu", dtype)
    return [x, r, torch.randn(d, e * f).to(dtype), x_ids, r_ids, transpose]


def results(function, args, frozen=()):
    def with_core(x, relations, flat, *rest):
        return function(x, relations, flat.unflatten(1, (relations.shape[1], -1)), *rest)

    return differentiate(with_core, args, frozen)


def check(args, frozen=()):
    runs = (ops.core_product, args), (oracle, widen(args, torch.float64)), (oracle, widen(args))
    for each in zip(*[results(function, given, frozen) for function, given in runs], strict=True):
        assert_accurate(*each)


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
    check(arguments(shape, transpose, batch, rows, relations, dtype))


@pytest.mark.parametrize("frozen", [[0], [1], [2], [1, 2]])
def test_frozen_tables(frozen):
    check(arguments(), frozen)


def test_one_table_for_rows_and_relations():
    args = arguments((4, 4, 5))
    check([args[0], args[0], *args[2:]])


def test_an_empty_batch():
    args = arguments()
    args[3:5] = args[3][:0], args[4][:0]
    result, *gradients = results(ops.core_product, args)
    assert result.shape == (0, 5)
    assert not any(gradient.any() for gradient in gradients)
