"""Reading rows by id through an elementwise fold, and sending gradients back the same way.

Tiles are ``(rows, columns)``. Ids and positions are int64 ``(rows, 1)``, so all offsets have 64 bits.
"""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .constant import Constant


class Step(Constant):
    """An elementwise step: ``apply(*arguments)``, and ``derive(*arguments, grad)`` for their gradients."""

    apply: Any
    derive: Any
    #: Whether it takes neighbouring columns as a complex number, so that tiles must start at even columns.
    complex: bool = False


class Node(Constant):
    """Columns of an operand, a step on one or two nodes, or, with neither, two nodes concatenated."""

    width: int
    operand: int = -1
    offset: int = 0
    step: Step | None = None
    first: Any = None
    second: Any = None
    #: For an operand in *bands*: so many columns lie together, and then those of so many other rows.
    band: tuple[int, int] | None = None
    #: Whether its values are at hand, as a tile of whole rows in the place of the first operand's starts.
    held: bool = False
    #: With a rate, it is dropout's mask from the column ``offset`` on, and ``first`` holds the two keys.
    rate: float | None = None

    def window(self, start: int, width: int) -> "Node":
        """The node for some of these columns, which reads only the operands that they come from."""
        if self.operand >= 0 or self.rate is not None:
            return dataclasses.replace(self, width=width, offset=self.offset + start)
        if self.step is not None:
            second = self.second and self.second.window(start, width)
            return dataclasses.replace(
                self, width=width, first=self.first.window(start, width), second=second
            )
        in_first = self.first.width - start
        if in_first >= width:
            return self.first.window(start, width)
        if in_first <= 0:
            return self.second.window(-in_first, width)
        return concatenate([self.first.window(start, in_first), self.second.window(0, width - in_first)])


def concatenate(nodes: list[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    return Node(sum(node.width for node in nodes), first=nodes[0], second=concatenate(nodes[1:]))


class Operand(NamedTuple):
    """A table as a kernel takes it. Without ``ids``, a position is its own id."""

    table: Any
    stride: Any
    ids: Any = None
    id_stride: Any = None
    limit: Any = None


class Sink(NamedTuple):
    """Where the gradient of an operand goes, if it has a ``grad``.

    It is added at the rows' ids to one of ``copies`` arrays of ``size`` elements. Without ``copies`` it is
    stored, in rows that no other program writes.
    """

    grad: Any = None
    width: Any = None
    copies: Any = None
    size: Any = None
    #: Set where ids may repeat.
    hubs: Any = None


class Rows(NamedTuple):
    """For each operand: the selected ids, where their rows start, and which of them may be touched."""

    ids: Any
    starts: Any
    valid: Any


@triton.jit
def _select(operand: Operand, positions: tl.tensor, live: tl.tensor, CHECK: tl.constexpr) -> tl.tuple:
    ids, valid = positions, live
    if operand.ids is not None:
        ids = tl.load(operand.ids + positions * operand.id_stride, live, 0).to(tl.int64)
        valid = live & (ids >= 0) & (ids < operand.limit)
        if CHECK:
            tl.device_assert(valid == live, "kge_kernels: an id is outside its table")
    return ids, operand.table + ids * operand.stride, valid


@triton.jit
def select(operands: tl.tuple, positions: tl.tensor, live: tl.tensor, CHECK: tl.constexpr = False) -> Rows:
    rows = [_select(operand, positions, live, CHECK) for operand in operands]
    return Rows([row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows])


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Values in the compute dtype, and zeros outside the mask."""
    values = tl.load(pointers, mask, 0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def _dropout_mask(keys: tl.tensor, columns: tl.tensor, RATE: tl.constexpr) -> tl.tensor:
    """The hash of ``reference/forms.py``."""
    first, second = split_complex(keys.to(tl.float32).to(tl.uint32, bitcast=True))
    x = columns.to(tl.uint32) * 0x9E3779B9 + first * 0x85EBCA6B
    x = (x ^ x >> 16) * 0x21F0AAAD + second * 0xC2B2AE35
    x = (x ^ x >> 15) * 0x735A2D97
    kept = (x ^ x >> 15) >= int(RATE * 2**32)
    return tl.where(kept, tl.full(x.shape, 1 / (1 - RATE), keys.dtype), 0.0)


@triton.jit
def read(rows: Rows, columns: tl.tensor, mask: tl.tensor, NODE: tl.constexpr) -> tl.tensor:
    """The node's values at ``(1, n)`` columns, and zeros outside their mask."""
    FIRST: tl.constexpr = NODE.first
    SECOND: tl.constexpr = NODE.second
    if NODE.held:
        tile = rows.starts[0]
    elif NODE.operand >= 0:
        at = NODE.offset + columns
        if NODE.band is not None:
            at = at // NODE.band[0] * (NODE.band[0] * NODE.band[1]) + at % NODE.band[0]
        tile = load(rows.starts[NODE.operand] + at, rows.valid[NODE.operand] & mask)
    elif NODE.rate is not None:
        both = tl.arange(0, 2)[None, :]
        tile = _dropout_mask(read(rows, both, both >= 0, FIRST), NODE.offset + columns, NODE.rate)
    elif NODE.step is None:
        left = columns < FIRST.width
        right = read(rows, columns - FIRST.width, mask & ~left, SECOND)
        tile = tl.where(left, read(rows, columns, mask & left, FIRST), right)
    elif SECOND is None:
        tile = tl.where(mask, NODE.step.apply(read(rows, columns, mask, FIRST)), 0.0)
    else:
        tile = NODE.step.apply(read(rows, columns, mask, FIRST), read(rows, columns, mask, SECOND))
    return tile


@triton.jit
def _merge_hub(ids: tl.tensor, valid: tl.tensor, grad: tl.tensor) -> tl.tuple:
    """Sum the rows of the tile's most frequent id into the first of them: a hub gets one add per tile."""
    place = tl.arange(0, ids.shape[0])[:, None]
    # Counting only picks the hub, so ids may collide in 32 bits.
    keys = tl.where(valid, ids.to(tl.int32), -1 - place)
    # In integers, LLVM packs the comparisons of several tables into bits, by way of the stack.
    counts = tl.where(valid, tl.sum(tl.where(keys == tl.trans(keys), 1.0, 0.0), 1, keep_dims=True), 0.0)
    most = tl.max(counts)
    if most > 2:
        leader = place == tl.min(tl.where(counts == most, place, ids.shape[0]))
        hub = valid & (ids == tl.sum(tl.where(leader, ids, 0)))
        grad = tl.where(leader, tl.sum(tl.where(hub, grad, 0.0), 0, keep_dims=True), grad)
        valid &= leader | ~hub
    return valid, grad


@triton.jit
def _deposit(
    sink: Sink,
    ids: tl.tensor,
    valid: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
) -> None:
    if sink.copies is None:
        tl.store(sink.grad + places * sink.width + columns, grad, valid & mask)
    else:
        if sink.hubs is not None and ids.shape[0] > 1:
            valid, grad = _merge_hub(ids, valid, grad)
        copy = sink.grad + (tl.program_id(0) % sink.copies).to(tl.int64) * sink.size
        tl.atomic_add(copy + ids * sink.width + columns, grad, valid & mask, sem="relaxed")


@triton.jit
def write(
    rows: Rows,
    sinks: tl.tuple,
    places: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    NODE: tl.constexpr,
) -> None:
    """The adjoint of ``read``. ``places`` are the rows for sinks that store."""
    FIRST: tl.constexpr = NODE.first
    SECOND: tl.constexpr = NODE.second
    if NODE.operand >= 0:
        if sinks[NODE.operand].grad is not None:
            ids, valid = rows.ids[NODE.operand], rows.valid[NODE.operand]
            _deposit(sinks[NODE.operand], ids, valid, places, NODE.offset + columns, mask, grad)
    elif NODE.rate is not None:
        both = tl.arange(0, 2)[None, :]
        write(rows, sinks, places, both, both >= 0, tl.full((grad.shape[0], 2), 0, grad.dtype), FIRST)
    elif NODE.step is None:
        left = columns < FIRST.width
        write(rows, sinks, places, columns, mask & left, grad, FIRST)
        write(rows, sinks, places, columns - FIRST.width, mask & ~left, grad, SECOND)
    elif SECOND is None:
        write(
            rows,
            sinks,
            places,
            columns,
            mask,
            NODE.step.derive(read(rows, columns, mask, FIRST), grad),
            FIRST,
        )
    else:
        grads = NODE.step.derive(read(rows, columns, mask, FIRST), read(rows, columns, mask, SECOND), grad)
        write(rows, sinks, places, columns, mask, grads[0], FIRST)
        write(rows, sinks, places, columns, mask, grads[1], SECOND)


@triton.jit
def split_complex(tile: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    if len(tile.shape) == 3:
        pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2))
    else:
        pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))
    return tl.split(pairs)


@triton.jit
def join_complex(real: tl.tensor, imaginary: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(real, imaginary), (real.shape[0], real.shape[1] * 2))
