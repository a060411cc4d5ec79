"""``propagate``: relational message passing in both directions, with no array of messages for each edge.

The graph is a list of *bundles*, sorted by ``relations``. A bundle has an edge from each of its heads to each
of its tails, so it takes one product for each direction however many edges it has. Its heads are
``nodes[starts[2 b] : starts[2 b + 1]]`` and its tails follow, up to ``starts[2 b + 2]``. An edge weighs the
product of its ends' ``weights``, and an end of weight zero is left out. An edge (h, r, t) adds
``weight x[h] M[r]`` to row t of the result, and ``weight x[t] M[num_relations + r]`` to row h.

The ``(d, d)`` matrices are block-diagonal, and stored as flat ``(d, k)``: each row has the k entries of its
block. So k = d is a full matrix. Where k does not divide d, the last block is smaller and its spare entries
are unused. Without ``coefficients``, ``matrices`` are the ``2 num_relations`` matrices M. With them,
``matrices`` are B bases for each direction, and each M mixes those of its direction by its B coefficients.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import check_ids, check_like, check_tables, dense_rows
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, optional


def _check(
    x: Tensor,
    matrices: Tensor,
    coefficients: Tensor | None,
    relations: Tensor,
    starts: Tensor,
    nodes: Tensor,
    weights: Tensor,
    num_relations: int,
) -> torch.dtype:
    dtype, device = check_tables(x=[x], matrices=[matrices], coefficients=optional(coefficients))
    d, (count, width) = x.shape[1], matrices.shape
    if num_relations < 1:
        raise ValueError(f"num_relations must be positive, got {num_relations}")
    if coefficients is not None and coefficients.shape[0] != 2 * num_relations:
        raise ValueError(f"coefficients must have {2 * num_relations} rows, got {coefficients.shape[0]}")
    rows = 2 * (num_relations if coefficients is None else coefficients.shape[1])
    if count != rows or width % d or width > d * d:
        raise ValueError(f"matrices must have shape ({rows}, {d} k) for a k up to {d}, got {(count, width)}")
    for name, ids in (("relations", relations), ("starts", starts), ("nodes", nodes)):
        check_ids(name, ids, device)
    if starts.shape[0] != 2 * relations.shape[0] + 1:
        raise ValueError(f"starts must have {2 * relations.shape[0] + 1} entries, got {starts.shape[0]}")
    check_like("weights", weights, (nodes.shape[0],), dtype, device)
    if weights.requires_grad:
        raise ValueError("weights have no gradient, got some that require one")
    return dtype


def _allocate(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=_check(x, *args))


def _kernel_arguments(*args: Any) -> list[Any]:
    tables = [None if table is None else dense_rows(table) for table in args[:3]]
    return [*tables, *[part.contiguous() for part in args[3:7]], args[7]]


def _launch(out: Tensor, *args: Any) -> None:
    backend(out).propagate(out, *_kernel_arguments(*args))


def _allocate_backward(grad: Tensor, x: Tensor, *args: Any) -> list[Tensor]:
    dtype = _check(x, *args[:-1])
    check_like("grad", grad, tuple(x.shape), dtype, x.device)
    return allocate_gradients([x, args[0], *optional(args[1])], args[-1], dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    backend(grad).propagate_backward(grads, args[-1], dense_rows(grad), *_kernel_arguments(*args))


_ARGUMENTS = (
    "Tensor x, Tensor matrices, Tensor? coefficients, Tensor relations, Tensor starts, Tensor nodes, "
    "Tensor weights, SymInt num_relations"
)
#: Returns the sum of the messages to each node, in the shape of ``x``.
propagate = define(f"propagate({_ARGUMENTS}) -> Tensor", _allocate, _launch)
propagate_backward = define(
    f"propagate_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(propagate, 3, lambda args, _, grads, slots: propagate_backward(grads[0], *args, slots))
differentiable(propagate_backward, 4, no_second_derivative)
