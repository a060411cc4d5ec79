"""``update_rows`` and ``constrain_rows``: changes in place to the rows that ids name, or to all.

Ids may repeat. Each row changes once, by the sum of its gradients.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import cpu
from .checks import COMPUTE_DTYPES, check_ids, check_like, check_tables, dense_rows
from .library import backend, define, no_gradient
from .tracing import has_values

#: How many tensors of state each rule keeps.
_RULES = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 1, "adam": 2}
_CONSTRAINTS = ("unit_norm", "clamp_norm", "unit_modulus", "clamp")


def empty_table(*shape: int, **options: Any) -> Tensor:
    """Memory for rows that are read in random order. With huge pages, far fewer reads miss the TLB."""
    table = torch.empty(shape, **options)
    if table.is_cpu and has_values(table):
        cpu.use_huge_pages(table.data_ptr(), table.nbytes)
    return table


@contextmanager
def _changing(*tables: Tensor) -> Iterator[list[Tensor]]:
    """The tables as kernels take them. Autograd learns of the change."""
    dense = list(map(dense_rows, tables))
    yield dense
    for table, changed in zip(tables, dense, strict=True):
        if changed is not table:
            table.detach().copy_(changed)
    torch.autograd.graph.increment_version(tables)


def _check_rows(table: Tensor, ids: Tensor | None) -> int:
    check_tables(table=[table])
    if table.shape[0] > 1 and not table.stride(0):
        raise ValueError(f"table must have memory for each row, got strides {table.stride()}")
    if ids is not None:
        check_ids("ids", ids, table.device)
    return (table if ids is None else ids).shape[0]


def _check_update(table: Tensor, state: list[Tensor], ids: Tensor | None, grads: Tensor, *own: Any) -> None:
    count, rule = _check_rows(table, ids), own[0]
    if _RULES.get(rule) != len(state):
        raise ValueError(f"rule and its number of states must be among {_RULES}, got {rule!r}: {len(state)}")
    check_like("grads", grads, (count, table.shape[1]), table.dtype, table.device)
    shape = (table.shape[0], 1 if rule == "rowwise_adagrad" else table.shape[1])
    for part in state:
        check_like("state", part, shape, COMPUTE_DTYPES[table.dtype], table.device)


def _update(
    _: None, table: Tensor, state: list[Tensor], ids: Tensor | None, grads: Tensor, *own: Any
) -> None:
    with _changing(table, *state) as (table, *state):
        backend(table).update_rows(table, state, ids, dense_rows(grads), *own)


#: With ``g = grads + weight_decay * row``, where ``maximize`` negates ``grads``, a row loses ``rate`` times:
#: ``g`` for ``sgd``; ``g / (sqrt(s) + eps)`` for ``adagrad``, whose state s sums ``g^2``, and for
#: ``rowwise_adagrad``, where it sums the row's mean of that; ``m / (sqrt(v) + eps)`` for ``adam``, whose
#: states are the moving averages of ``g`` and ``g^2``.
update_rows = define(
    "update_rows(Tensor(a!) table, Tensor(b!)[] state, Tensor? ids, Tensor grads, str rule, float rate, "
    "float eps=0., float beta1=0., float beta2=0., float weight_decay=0., bool maximize=False) -> ()",
    _check_update,
    _update,
)


def _check_constraint(
    table: Tensor, ids: Tensor | None, constraint: str, first: float, second: float
) -> None:
    _check_rows(table, ids)
    if constraint not in _CONSTRAINTS:
        raise ValueError(f"constraint must be one of {', '.join(_CONSTRAINTS)}, got {constraint!r}")
    if constraint == "unit_modulus" and table.shape[1] % 2:
        raise ValueError(f"complex rows must have an even width, got {table.shape[1]}")
    if constraint.endswith("norm") and not (first > 0 and second > 0):
        raise ValueError(f"a norm's p and limit must be positive, got {first} and {second}")


def _constrain(_: None, table: Tensor, *own: Any) -> None:
    with _changing(table) as (table,):
        backend(table).constrain_rows(table, *own)


#: ``unit_norm`` scales a row to the ``first``-norm ``second``, and ``clamp_norm`` to at most that. ``clamp``
#: keeps its elements between the two. ``unit_modulus`` puts its complex numbers on the unit circle.
constrain_rows = define(
    "constrain_rows(Tensor(a!) table, Tensor? ids, str constraint, float first=2., float second=1.) -> ()",
    _check_constraint,
    _constrain,
)
no_gradient(update_rows)
no_gradient(constrain_rows)
