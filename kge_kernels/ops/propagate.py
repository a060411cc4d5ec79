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

``convolve_graph`` adds each node's self-loop in the same pass: ``scales * (x W^T + bias)``, where ``loop`` is
W as one flat row, and ``scales`` is a dropout mask in the shape of ``x``. It is for the CPU alone: on a GPU
that is a job for cuBLAS.
"""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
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


def _check_convolution(
    x: Tensor, matrices: Tensor, coefficients: Tensor | None, loop: Tensor, bias: Tensor | None, *rest: Any
) -> torch.dtype:
    dtype, d, scales = _check(x, matrices, coefficients, *rest[:-1]), x.shape[1], rest[-1]
    if x.is_cuda:
        raise ValueError(f"x must be on the CPU, got {x.device}")
    check_tables(x=[x], loop=[loop], bias=optional(bias))
    for name, table, width in (("loop", loop, d * d), ("bias", bias, d)):
        if table is not None and table.shape != (1, width):
            raise ValueError(f"{name} must have shape (1, {width}), got {tuple(table.shape)}")
    if scales is not None:
        check_like("scales", scales, tuple(x.shape), dtype, x.device)
        if scales.requires_grad:
            raise ValueError("scales have no gradient, got some that require one")
    return dtype


def _allocate_convolution(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=_check_convolution(x, *args))


def _convolution_arguments(*args: Any) -> list[Any]:
    loop = [None if table is None else dense_rows(table) for table in (*args[3:5], args[10])]
    return [*_kernel_arguments(*args[:3], *args[5:10]), *loop]


def _launch_convolution(out: Tensor, *args: Any) -> None:
    cpu.propagate(out, *_convolution_arguments(*args))


def _allocate_convolution_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    dtype = _check_convolution(*args[:-1])
    check_like("grad", grad, tuple(args[0].shape), dtype, args[0].device)
    return allocate_gradients([table for table in args[:5] if table is not None], args[-1], dtype)


def _launch_convolution_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    cpu.propagate_backward(grads, args[-1], dense_rows(grad), *_convolution_arguments(*args))


_TABLES = "Tensor x, Tensor matrices, Tensor? coefficients"
_GRAPH = "Tensor relations, Tensor starts, Tensor nodes, Tensor weights, SymInt num_relations"
_ARGUMENTS = f"{_TABLES}, {_GRAPH}"
_CONVOLUTION = f"{_TABLES}, Tensor loop, Tensor? bias, {_GRAPH}, Tensor? scales"
#: Returns the sum of the messages to each node, in the shape of ``x``.
propagate = define(f"propagate({_ARGUMENTS}) -> Tensor", _allocate, _launch)
propagate_backward = define(
    f"propagate_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(propagate, 3, lambda args, _, grads, slots: propagate_backward(grads[0], *args, slots))
differentiable(propagate_backward, 4, no_second_derivative)

#: Returns the sum of each node's messages and its self-loop.
convolve_graph = define(
    f"convolve_graph({_CONVOLUTION}) -> Tensor", _allocate_convolution, _launch_convolution
)
convolve_graph_backward = define(
    f"convolve_graph_backward(Tensor grad, {_CONVOLUTION}, int[] slots) -> Tensor[]",
    _allocate_convolution_backward,
    _launch_convolution_backward,
)
differentiable(
    convolve_graph, 5, lambda args, _, grads, slots: convolve_graph_backward(grads[0], *args, slots)
)
differentiable(convolve_graph_backward, 6, no_second_derivative)
