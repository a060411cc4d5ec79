"""Tables on the host: how each is handed to a kernel, and by which way its gradient comes back."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .constant import fixed
from .rows import Operand, Sink

#: A small table's gradient is spread over copies, so that about this many adds meet at one address.
_ADDS_PER_ROW = 64
_MOST_COPIES = 32


class Table(NamedTuple):
    rows: Tensor
    ids: Tensor | None = None
    grad: Tensor | None = None
    #: Whether ``grad`` is still uninitialised. Such a table has no ids, and shares its gradient with none.
    blank: bool = False

    def operand(self) -> Operand:
        # Triton learns of a run-time stride only whether 16 divides it; rows of 200 would load unvectorised.
        stride = fixed(self.rows.stride(0))
        if self.ids is None:
            return Operand(self.rows, stride)
        # Kernels address (B, K) ids by their offsets.
        id_stride = self.ids.stride(0) if self.ids.ndim == 1 else 1
        return Operand(self.rows, stride, self.ids, id_stride, self.rows.shape[0])

    def part(self, piece: slice, rows_each: int = 1) -> "Table":
        """The table for some of the queries, each of which has ``rows_each`` rows if there are no ids."""
        if self.ids is not None:
            return self._replace(ids=self.ids[piece])
        piece = slice(piece.start * rows_each, piece.stop * rows_each)
        return self._replace(rows=self.rows[piece], grad=None if self.grad is None else self.grad[piece])


def operands(tables: Sequence[Table]) -> tuple[Operand, ...]:
    return tuple([table.operand() for table in tables])


def widths(tables: Sequence[Table]) -> tuple[int, ...]:
    return tuple([table.rows.shape[1] for table in tables])


def with_gradients(
    tables: Sequence[Table], grads: Sequence[Tensor], slots: Sequence[int], blank: bool = True
) -> list[Table]:
    """Give each table its slot's gradient. It may stay ``blank`` if a table without ids has it alone."""
    return [
        table
        if slot < 0
        else table._replace(grad=grads[slot], blank=blank and table.ids is None and slots.count(slot) == 1)
        for table, slot in zip(tables, slots, strict=True)
    ]


def sums_of(tables: Sequence[Table]) -> list[Tensor]:
    """The gradients that kernels add to, which must be zeroed first."""
    return list({id(t.grad): t.grad for t in tables if t.grad is not None and not t.blank}.values())


def _sink(table: Table, count: int, repeats: int, spread: bool, afterwards: contextlib.ExitStack) -> Sink:
    grad, ids = table.grad, table.ids
    if grad is None:
        return Sink()
    rows, width = grad.shape
    if table.blank:
        if repeats == 1:
            return Sink(grad, fixed(width))
        grad.zero_()

    if torch.are_deterministic_algorithms_enabled():
        shares = grad.new_zeros(count, repeats, width)
        if ids is None:
            afterwards.callback(lambda: grad.add_(shares.sum(1)))
        else:
            # In this mode index_add_ sorts the ids, and adds in a fixed order.
            afterwards.callback(lambda: grad.index_add_(0, ids.flatten(), shares.sum(1)))
        return Sink(shares, fixed(width))

    hubs = None if ids is None else fixed(1)
    copies = min(_MOST_COPIES, count * repeats // (_ADDS_PER_ROW * max(1, rows)))
    if copies < 2 or not spread:
        return Sink(grad, fixed(width), 1, 0, hubs)
    several = grad.new_zeros(copies, rows, width)
    afterwards.callback(lambda: grad.add_(several.sum(0)))
    return Sink(several, fixed(width), copies, grad.numel(), hubs)


@contextlib.contextmanager
def sinks(
    tables: Sequence[Table], count: int, repeats: int = 1, spread: bool = True
) -> Iterator[tuple[Sink, ...]]:
    """Sinks for a kernel that writes ``repeats`` shares of gradient for each of ``count`` selected rows.

    Share j of row i has the place ``i * repeats + j``. The gradients are complete when the block ends.
    With ``spread``, a row that gets many adds is spread over copies.
    """
    with contextlib.ExitStack() as afterwards:
        yield tuple([_sink(table, count, repeats, spread, afterwards) for table in tables])
