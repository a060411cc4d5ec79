"""Bad arguments raise an error that names the argument and the value."""

import math

import pytest
import torch

from tests.support.op_cases import DOT, FILTERS, OP_NAMES, SWEEPS, Size, arguments, label, named, replace
from tests.support.op_oracle import OPS, substitute, tables, tensors

CPU = torch.device("cpu")
#: The op, the argument that holds ids, and the number of rows that they address.
ID_ARGUMENTS = [
    ("fold", "ids", 21),
    ("paired", "operand_ids", 7),
    ("paired", "candidate_ids", 21),
    ("relation_matmul", "x_ids", 21),
    ("relation_matmul", "relation_ids", 3),
    ("relation_outer", "x_ids", 21),
    ("relation_outer", "y_ids", 4),
    ("relation_outer", "relation_ids", 3),
    ("sweep_rank", "targets", 21),
]
WITH_SETS = ["sweep_rank", "sweep_topk", "sweep_loss"]


def owner(name, args, tensor):
    """The name of the argument that holds this tensor."""
    return next(key for key, value in named(name, args).items() if any(x is tensor for x in tensors(value)))


@pytest.mark.parametrize(("name", "argument", "rows"), ID_ARGUMENTS)
def test_ids_out_of_range(name, argument, rows):
    for bad in (rows, -1, 2**32, -(2**63)):
        args = arguments(name, CPU)
        tensors(named(name, args)[argument])[0].view(-1)[-1] = bad
        with pytest.raises((IndexError, RuntimeError), match=rf"{argument}.*{bad}\b"):
            getattr(OPS, name)(*args)


@pytest.mark.parametrize("name", ["fold", "paired", "relation_matmul", "sweep_rank"])
def test_the_message_survives_threads(two_threads, name):
    args = arguments(name, CPU, size=Size(5001, 50, 41))
    next(x for x in tensors(args) if x.dtype == torch.int64)[-1] = 77_777
    with pytest.raises((IndexError, RuntimeError), match="77777"):
        getattr(OPS, name)(*args)


@pytest.mark.parametrize("name", ["fold", "paired"])
def test_backward_ops_check_their_ids(name):
    args = arguments(name, CPU)
    grad = getattr(OPS, name)(*args)
    next(x for x in tensors(args) if x.dtype == torch.int64)[-1] = 777
    with pytest.raises((IndexError, RuntimeError), match="777"):
        getattr(OPS, f"{name}_backward")(grad, *args, list(range(len(tables(args)))))


@pytest.mark.parametrize("name", ["fold", "paired", "relation_matmul", "sweep_rank"])
def test_no_id_is_valid_for_an_empty_table(name):
    with pytest.raises((IndexError, RuntimeError), match=r"ids|targets"):
        getattr(OPS, name)(*arguments(name, CPU, size=Size(7, 0, 19)))


@pytest.mark.parametrize("name", WITH_SETS)
@pytest.mark.parametrize(
    ("span", "members", "message"),
    [
        ([0, 4], [1, 2, 3], "spans"),
        ([-1, 2], [1, 2, 3], "spans"),
        ([2, 1], [1, 2, 3], "spans"),
        ([0, 3], [1, 2, 21], "members"),
        ([0, 3], [-1, 2, 3], "members"),
        ([0, 3], [3, 1, 2], "members"),
        ([0, 3], [1, 2, 2], "members"),
    ],
    ids=label,
)
def test_bad_sets(name, span, members, message):
    sets = {"spans": torch.tensor([[0, 0]] * 6 + [span]), "members": torch.tensor(members)}
    with pytest.raises((IndexError, RuntimeError), match=message):
        getattr(OPS, name)(*replace(name, arguments(name, CPU), **sets))


@pytest.mark.parametrize("name", OP_NAMES)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.int16, torch.bool, torch.float8_e4m3fn], ids=label)
def test_bad_dtypes(name, dtype):
    args = arguments(name, CPU, FILTERS)
    for tensor in tensors(args):
        with pytest.raises((TypeError, ValueError), match=rf"{owner(name, args, tensor)}.*{dtype}"):
            getattr(OPS, name)(*substitute(args, [tensor], [tensor.to(dtype)]))


@pytest.mark.parametrize("name", OP_NAMES)
def test_float64_does_not_mix(name):
    args = arguments(name, CPU, FILTERS)
    for table in tables(args):
        with pytest.raises(TypeError, match="float64"):
            getattr(OPS, name)(*substitute(args, [table], [table.double()]))


@pytest.mark.parametrize("name", OP_NAMES)
def test_bad_numbers_of_dimensions(name):
    args = arguments(name, CPU, FILTERS)
    for tensor in tensors(args):
        for bad in (tensor[None, None], tensor.flatten()[0]):
            with pytest.raises(ValueError, match=rf"{owner(name, args, tensor)}.*got"):
                getattr(OPS, name)(*substitute(args, [tensor], [bad]))


@pytest.mark.parametrize("name", OP_NAMES)
def test_tensors_on_different_devices(fast_device, name):
    args = arguments(name, fast_device, FILTERS)
    other = "meta" if fast_device.type == "cpu" else "cpu"
    for tensor in tensors(args):
        with pytest.raises(ValueError, match=other):
            getattr(OPS, name)(*substitute(args, [tensor], [tensor.to(other)]))


@pytest.mark.parametrize("name", OP_NAMES)
def test_sparse_tables(name):
    args = arguments(name, CPU)
    with pytest.raises(NotImplementedError, match="Sparse"):
        getattr(OPS, name)(*substitute(args, tables(args)[:1], [tables(args)[0].to_sparse()]))


def ones(*shape):
    return torch.ones(shape)


def zero_ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


BAD_FORMS = [
    ({"form": "cosine"}, "form.*'cosine'"),
    ({"variant": "tanh"}, "variant.*'tanh'"),
    ({"parameter": 0.0}, "p must.*0.0"),
    ({"parameter": -1.0}, "p must.*-1.0"),
    ({"parameter": math.nan}, "p must.*nan"),
    ({"parameter": math.inf, "variant": "power"}, "finite p"),
    ({"query_bias": True}, "width 18.*width 19"),
    ({"candidates": [ones(21, 20)]}, "width 19.*width 20"),
    ({"candidates": [ones(21, 0)]}, r"candidates.*\(21, 0\)"),
    ({"candidates": []}, "candidates.*0"),
    ({"candidates": [ones(21, 17), ones(21, 1), ones(21, 1)]}, "candidates.*3"),
    ({"candidates": [ones(21, 18), ones(20, 1)]}, r"candidates.*\[21, 20\]"),
    ({"form": "complex_distance"}, "complex_distance.*19"),
    ({"weights": ones(2, 23)}, "no weights"),
]
BAD_ARGUMENTS = [
    *((name, *bad) for name in ["paired", *SWEEPS] for bad in BAD_FORMS),
    ("sweep", {"queries": ones(7, 38), "form": "filters", "variant": ""}, "weights.*None"),
    (
        "sweep",
        {"queries": ones(7, 38), "form": "filters", "variant": "", "weights": ones(2, 22)},
        "weights.*22",
    ),
    ("sweep", {"form": "given", "variant": "", "parameter": 0.0}, "given"),
    ("fold", {"fold": "row row divide row"}, "fold.*'divide'"),
    ("fold", {"fold": ""}, "fold.*''"),
    ("fold", {"fold": "row add row row"}, "add takes 2"),
    ("fold", {"fold": "row row add"}, "2 operands, got 3"),
    ("fold", {"fold": "row row row add"}, r"add.*\[19, 2\]"),
    ("fold", {"fold": "row unit row row"}, r"unit.*\[19\]"),
    ("fold", {"fold": "row row row clamp_norm:2"}, "2 scalars"),
    ("fold", {"fold": "row row row clamp_norm:0:1"}, "p must"),
    ("fold", {"fold": "row row row clamp_norm:2:inf"}, "limit of clamp_norm.*inf"),
    ("fold", {"fold": "row row row clamp_norm:two:1"}, "two"),
    ("fold", {"ids": [None]}, "ids.*3 tables, got 1"),
    ("fold", {"ids": [zero_ids(7), zero_ids(6), None]}, "ids.*7 and 6"),
    ("paired", {"candidate_ids": zero_ids(6, 2)}, r"candidate_ids.*\(6, 2\)"),
    ("paired", {"candidate_ids": None, "candidates": [ones(20, 19)]}, "candidates.*20"),
    ("relation_matmul", {"slices": 0}, "0 matrices"),
    ("relation_matmul", {"slices": 3}, "3 matrices"),
    ("relation_matmul", {"matrices": ones(3, 191)}, "matrices.*191"),
    ("relation_matmul", {"relation_ids": zero_ids(6)}, "relation_ids.*7 and 6"),
    ("relation_outer", {"slices": 3}, "3 slices"),
    ("relation_outer", {"relations": -1}, "-1 relations"),
    ("sweep_rank", {"targets": zero_ids(6)}, "targets.*6"),
    ("sweep_rank", {"competitors": 22}, "competitors.*22"),
    ("sweep_rank", {"competitors": -1}, "competitors.*-1"),
    ("sweep_rank", {"spans": None}, "spans and members"),
    ("sweep_topk", {"k": -1}, "k must.*-1"),
    ("sweep_topk", {"floor": ones(1)}, "floor"),
    ("sweep_loss", {"spans": zero_ids(6, 2)}, r"spans.*\(6, 2\)"),
    ("sweep_loss", {"link": "hinge"}, "link.*'hinge'"),
]


@pytest.mark.parametrize(
    ("name", "changes", "message"), BAD_ARGUMENTS, ids=lambda x: x if type(x) is str else ""
)
def test_bad_arguments(name, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(OPS, name)(*replace(name, arguments(name, CPU), **changes))


@pytest.mark.parametrize("slots", [[0], [0, 1, 2], [1, 2], [0, 2], [-2, 0], [0, 0]], ids=label)
def test_bad_slots(slots):
    with pytest.raises(ValueError, match="slot"):
        OPS.sweep_backward(ones(7, 21), *arguments("sweep", CPU), slots)


@pytest.mark.parametrize(
    "grad", [ones(7, 20), ones(147), ones(7, 21).double()], ids=["shape", "ndim", "dtype"]
)
def test_bad_incoming_gradient(grad):
    with pytest.raises(ValueError, match="grad must"):
        OPS.sweep_backward(grad, *arguments("sweep", CPU), [0, 1])


@pytest.mark.parametrize("rows", [2**24, 2**40])
def test_a_result_too_large_to_allocate(fast_device, rows):
    row = torch.ones(1, 4, device=fast_device)
    table, ids = row.expand(rows, 4), zero_ids(1, 1).to(fast_device).expand(2**24, 2**24)
    for call in [
        lambda: OPS.sweep(table, [table], None, *DOT),
        lambda: OPS.sweep_topk(table, [row], None, *DOT, None, None, None, rows),
        lambda: OPS.paired([row], [row], None, [ids[0]], ids, "row", *DOT),
        lambda: OPS.relation_outer(row, row, None, None, ids[0, :1], rows * 2**20, 1),
    ]:
        with pytest.raises((RuntimeError, MemoryError), match=r"allocate|overflow"):
            call()
