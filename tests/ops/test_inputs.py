"""Unusual but valid arguments, and what every op promises whatever its arguments."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.op_cases import (
    DIFFERENTIABLE,
    DOT,
    FILTERS,
    L1,
    L2,
    LARGE,
    LAYOUTS,
    OP_NAMES,
    SLICES,
    SWEEPS,
    Size,
    arguments,
    cover,
    label,
    random_ids,
    random_sets,
    sample,
)
from tests.support.op_oracle import (
    OPS,
    check,
    differentiate,
    first,
    map_tensors,
    outcome,
    tables,
    tensors,
    trainable,
)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "layout", "form", "dtype"),
    cover(OP_NAMES, list(LAYOUTS), [DOT, L1, FILTERS], [torch.float32, torch.bfloat16]),
)
def test_any_strides(device, name, layout, form, dtype):
    args = arguments(name, device, form, dtype=dtype, split="halves")
    check(name, map_tensors(LAYOUTS[layout], args))


@pytest.mark.parametrize(("name", "dimension"), cover(OP_NAMES, [0, 1]))
def test_expanded_tables(device, name, dimension):
    def expand(x):
        return x.narrow(dimension, 0, 1).expand_as(x) if x.is_floating_point() else x

    check(name, map_tensors(expand, arguments(name, device)))


@pytest.mark.parametrize("dimension", [0, 1])
def test_expanded_candidate_ids(device, dimension):
    args = arguments("paired", device)
    args[4] = args[4].narrow(dimension, 0, 1).expand_as(args[4])
    check("paired", args)


@pytest.mark.parametrize(("name", "layout"), cover(DIFFERENTIABLE, [*LAYOUTS, "expanded"]))
def test_any_strides_of_the_incoming_gradient(device, name, layout):
    args, leaves = trainable(arguments(name, device, DOT))
    result = first(getattr(OPS, name)(*args))
    grad = torch.randn_like(result)
    grad = grad[:1].expand_as(grad) if layout == "expanded" else LAYOUTS[layout](grad)
    actual = torch.autograd.grad(result, leaves, grad, retain_graph=True)
    torch.testing.assert_close(actual, torch.autograd.grad(result, leaves, grad.contiguous()))


@pytest.mark.parametrize("name", ["fold", "paired", "relation_matmul", "relation_outer", "sweep_rank"])
@pytest.mark.parametrize("narrowed", sample(["all", "first"], "all"))
def test_int32_ids(device, name, narrowed):
    args = arguments(name, device)
    ids = [x for x in tensors(args) if x.dtype == torch.int64]
    ids = ids[:1] if narrowed == "first" or name == "sweep_rank" else ids
    check(name, map_tensors(lambda x: x.int() if any(x is i for i in ids) else x, args))


@pytest.mark.parametrize("name", ["fold", "paired", "relation_matmul", "relation_outer"])
def test_one_id_throughout(device, interpreted, two_threads, name):
    args = arguments(name, device, size=Size(9 if interpreted else 901, 21, 19), dtype=torch.float64)
    check(name, map_tensors(lambda x: x if x.is_floating_point() else torch.full_like(x, 2), args))


@pytest.mark.parametrize("dtype", sample([torch.float32, torch.bfloat16], torch.float32))
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_table_in_several_places(device, interpreted, two_threads, name, dtype):
    n = 9 if interpreted else 401
    table, other = torch.randn(2, n, 16).to(device, dtype)
    heads, relations, tails = random_ids(n, (3, n), device)
    args = {
        "fold": [[table, other, table], [heads, relations, tails], "row row multiply row subtract"],
        "paired": [[table, other], [table], None, [heads, relations], tails, "row row add", *L2],
        "relation_matmul": [table, table, heads, relations, 1, False],
        "sweep": [table, [table], None, *DOT],
        "sweep_loss": [table, [table], None, *DOT, *random_sets(Size(n, n, 16), device), "sigmoid", 1.0, 0.0],
    }[name]
    check(name, args)


def test_one_table_as_both_halves_of_the_candidates(device):
    table = torch.randn(21, 9, device=device)
    check("sweep", [torch.randn(7, 18, device=device), [table, table], None, *DOT])


class Recorder(TorchDispatchMode):
    """Lists the shapes that our ops return."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.namespace == "kge_kernels":
            self.shapes += [result.shape for result in tensors(results)]
        return results


@pytest.mark.parametrize(
    ("name", "form", "trained"), cover(DIFFERENTIABLE, [DOT, L2, SLICES, FILTERS], [0, 1, 2, -1])
)
def test_frozen_tables_get_no_gradient(device, name, form, trained):
    args = arguments(name, device, form, Size(8, 21, 19), split="last_column")
    frozen = [i for i in range(len(tables(args))) if i != trained % len(tables(args))]
    with Recorder() as recorder:
        check(name, args, frozen)
    assert tables(args)[trained % len(tables(args))].shape in recorder.shapes
    assert not {tables(args)[i].shape for i in frozen} & set(recorder.shapes)


@pytest.mark.parametrize("name", OP_NAMES)
@pytest.mark.parametrize("candidates", [21, 0])
def test_no_queries(device, name, candidates):
    result, *rest = outcome(name, arguments(name, device, size=Size(0, candidates, 19)))
    if name == "relation_outer":
        assert result.shape == (3, 190)
    else:
        assert len(result) == 0
    assert not any(x.any() for x in (result, *rest))


@pytest.mark.parametrize("form", [DOT, FILTERS], ids=label)
def test_no_candidates(device, form):
    size = Size(7, 0, 19)
    scores, *gradients = outcome("sweep", arguments("sweep", device, form, size))
    assert scores.shape == (7, 0)
    assert not any(gradient.any() for gradient in gradients)
    check("sweep_topk", arguments("sweep_topk", device, form, size))
    for link in ("softmax", "sigmoid"):
        check("sweep_loss", arguments("sweep_loss", device, form, size, link=link))
    args = arguments("paired", device, form)
    args[4] = args[4][:, :0]
    assert check("paired", args)[0].shape == (7, 0)


@pytest.mark.parametrize("name", OP_NAMES)
def test_offsets_past_two_to_the_31(device, name):
    """Rows lie far apart in memory that is otherwise never touched, and so costs nothing."""

    def spread(x):
        if not x.is_floating_point():
            return x
        stride = 2**31 // (len(x) - 2) if len(x) > 3 else 2**30 + 2**20
        return x.new_empty_strided(x.shape, (stride, 1)).copy_(x)

    check(name, map_tensors(spread, arguments(name, device, DOT, Size(7, 9, 19), torch.bfloat16)))


def test_table_past_two_to_the_31_elements(device):
    table = torch.empty(2**25 + 3, 64, dtype=torch.bfloat16, device=device)
    table[-3:] = rows = torch.randn(3, 64).to(table)
    x, near = torch.randn(3, 8, device=device), torch.arange(3, dtype=torch.int32, device=device)
    for run in [
        lambda table, ids: OPS.fold([table], [ids], "row"),
        lambda table, ids: OPS.paired([table], [table], None, [ids], ids.flip(0), "row", *L1),
        lambda table, ids: OPS.relation_matmul(x, table, None, ids, 1, False),
    ]:
        assert_identical(run(table, near + 2**25), run(rows, near))


@pytest.mark.parametrize("name", OP_NAMES)
def test_arguments_are_not_changed(device, name):
    args = arguments(name, device, L2._replace(candidate_bias=True), split="last_column")
    before = map_tensors(torch.clone, args)
    results = outcome(name, args)
    assert_identical(tensors(args), tensors(before))
    storages = [x.untyped_storage().data_ptr() for x in (*tensors(args), *results)]
    assert len(set(storages)) == len(storages)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_incoming_gradient_is_not_changed(device, name):
    args, leaves = trainable(arguments(name, device))
    result = first(getattr(OPS, name)(*args))
    grad = torch.randn_like(result)
    before = grad.clone()
    torch.autograd.grad(result, leaves, grad)
    assert_identical(grad, before)


@pytest.mark.large
@pytest.mark.parametrize(("name", "form"), cover(OP_NAMES, [DOT, L1, FILTERS]))
def test_repeats_are_bit_identical(device, two_threads, use_deterministic, name, form):
    # CPU results repeat without being asked to.
    use_deterministic(device.type != "cpu")
    size = LARGE if name in SWEEPS else Size(301 if name == "paired" else 5001, 200, 41)
    args = arguments(name, device, form, size)
    expected = outcome(name, args)
    for _ in range(3):
        assert_identical(outcome(name, args), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_calls_from_several_python_threads(cpp_device, two_threads, name):
    problems = [arguments(name, cpp_device, size=Size(30 + i, 500, 19 + i)) for i in range(6)]

    def run(args):
        torch.set_num_threads(2)
        return differentiate(getattr(OPS, name), args)

    with ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(run, problems)), list(map(run, problems)))
