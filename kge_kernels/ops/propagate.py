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
W as one flat row, and ``scales`` is a dropout mask in the shape of ``x``.
"""

from typing import Any, NamedTuple

from torch import Tensor

from .calls import Result, define_call
from .checks import check_ids, check_like, check_tables, dense_rows
from .layers import linear
from .library import optional, traits


class _Messages(NamedTuple):
    x: Tensor
    matrices: Tensor
    coefficients: Tensor | None
    relations: Tensor
    starts: Tensor
    nodes: Tensor
    weights: Tensor
    num_relations: int

    def check(self) -> Result:
        x, matrices, coefficients, relations, starts, nodes, weights, num_relations = self
        dtype, device = check_tables(x=[x], matrices=[matrices], coefficients=optional(coefficients))
        d, (count, width) = x.shape[1], matrices.shape
        if num_relations < 1:
            raise ValueError(f"num_relations must be positive, got {num_relations}")
        if coefficients is not None and coefficients.shape[0] != 2 * num_relations:
            raise ValueError(f"coefficients must have {2 * num_relations} rows, got {coefficients.shape[0]}")
        rows = 2 * (num_relations if coefficients is None else coefficients.shape[1])
        if count != rows or width % d or width > d * d:
            raise ValueError(
                f"matrices must have shape ({rows}, {d} k) for a k up to {d}, got {(count, width)}"
            )
        for name, ids in (("relations", relations), ("starts", starts), ("nodes", nodes)):
            check_ids(name, ids, device)
        if starts.shape[0] != 2 * relations.shape[0] + 1:
            raise ValueError(f"starts must have {2 * relations.shape[0] + 1} entries, got {starts.shape[0]}")
        check_like("weights", weights, (nodes.shape[0],), dtype, device)
        if weights.requires_grad:
            raise ValueError("weights have no gradient, got some that require one")
        return tuple(x.shape), dtype

    def for_kernel(self, result: Tensor) -> list[Any]:
        graph = [part.contiguous() for part in (self.relations, self.starts, self.nodes, self.weights)]
        return [*_dense(self.x, self.matrices, self.coefficients), *graph, self.num_relations]


class _Convolution(NamedTuple):
    messages: _Messages
    loop: Tensor
    bias: Tensor | None
    scales: Tensor | None

    @classmethod
    def of(
        cls,
        x: Tensor,
        matrices: Tensor,
        coefficients: Tensor | None,
        loop: Tensor,
        bias: Tensor | None,
        *rest: Any,
    ) -> "_Convolution":
        *graph, scales = rest
        return cls(_Messages(x, matrices, coefficients, *graph), loop, bias, scales)

    def check(self) -> Result:
        (shape, dtype), x = self.messages.check(), self.messages.x
        check_tables(x=[x], loop=[self.loop], bias=optional(self.bias))
        for name, table, width in (("loop", self.loop, shape[1] ** 2), ("bias", self.bias, shape[1])):
            if table is not None and table.shape != (1, width):
                raise ValueError(f"{name} must have shape (1, {width}), got {tuple(table.shape)}")
        if self.scales is not None:
            check_like("scales", self.scales, shape, dtype, x.device)
            if self.scales.requires_grad:
                raise ValueError("scales have no gradient, got some that require one")
        return shape, dtype

    def for_kernel(self, result: Tensor) -> list[Any]:
        return [*self.messages.for_kernel(result), *_dense(self.loop, self.bias, self.scales)]

    def in_two_passes(self) -> Tensor:
        total, own = propagate(*self.messages), linear(self.messages.x, None, self.loop)
        own = own if self.bias is None else own.add_(self.bias)
        return total.add_(own) if self.scales is None else total.addcmul_(own, self.scales)


def _dense(*tables: Tensor | None) -> list[Tensor | None]:
    return [None if table is None else dense_rows(table) for table in tables]


_TABLES = "Tensor x, Tensor matrices, Tensor? coefficients"
_GRAPH = "Tensor relations, Tensor starts, Tensor nodes, Tensor weights, SymInt num_relations"
#: Returns the sum of the messages to each node, in the shape of ``x``.
propagate = define_call("propagate", f"{_TABLES}, {_GRAPH}", _Messages, tables=3)
#: Returns the sum of each node's messages and its self-loop.
convolve_graph = define_call(
    "convolve_graph",
    f"{_TABLES}, Tensor loop, Tensor? bias, {_GRAPH}, Tensor? scales",
    _Convolution.of,
    tables=5,
    portable=lambda x: _Convolution.in_two_passes if "convolve_graph" in traits(x.loop).lacks else None,
    kernel_name="propagate",
)
