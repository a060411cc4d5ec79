"""Rows of tables that are not gathered yet, and lazy arithmetic on them, which the kernels fuse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..ops import chunks
from ..ops.checks import COMPUTE_DTYPES, batch_size


class Expression:
    """A batch of rows, as a fold program and its operands (see ``definitions/folds.py``)."""

    __slots__ = ("operand_ids", "operands", "program")

    def __init__(self, program: str, operands: list[Tensor], operand_ids: list[Tensor | None]) -> None:
        self.program, self.operands, self.operand_ids = program, operands, operand_ids

    @property
    def size(self) -> int:
        """The number of rows."""
        return batch_size("ids", self.operands, self.operand_ids, self.operands[0].device)

    def then(self, step: str, *others: "Expression") -> "Expression":
        """Apply a fold step to these rows and ``others``."""
        joined = concat(self, *others)
        return Expression(f"{joined.program} {step}", joined.operands, joined.operand_ids)

    def __add__(self, other: "Expression") -> "Expression":
        return self.then("add", other)

    def __sub__(self, other: "Expression") -> "Expression":
        return self.then("subtract", other)

    def __mul__(self, other: "Expression") -> "Expression":
        return self.then("multiply", other)

    def complex_multiply(self, other: "Expression") -> "Expression":
        return self.then("complex_multiply", other)

    def conjugate(self) -> "Expression":
        return self.then("conjugate")

    def evaluate(self) -> Tensor:
        """The rows as a matrix, in float32 for 16-bit tables."""
        return ops.fold(self.operands, self.operand_ids, self.program)

    def gather(self) -> Tensor:
        """The rows as a matrix that must not be written to: it may be a table itself, in its own dtype."""
        return self.evaluate()


class Rows(Expression):
    """``table[ids]``, or the whole table where ``ids`` is None. A single row broadcasts.

    Tables are real and flat: a matrix is one row, and complex numbers are interleaved.
    """

    __slots__ = ("ids", "table")

    def __init__(self, table: Tensor, ids: Tensor | None = None) -> None:
        super().__init__("row", [table], [ids])
        self.table, self.ids = table, ids

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def row_ids(self) -> Tensor:
        return torch.arange(self.table.shape[0], device=self.table.device) if self.ids is None else self.ids

    def flat(self) -> "Rows":
        return self if self.ids is None or self.ids.ndim == 1 else Rows(self.table, self.ids.flatten())

    def gather(self) -> Tensor:
        return ops.gather(self.table, self.ids)


def concat(first: Expression, *others: Expression) -> Expression:
    program, operands, ids = first.program, first.operands, first.operand_ids
    for other in others:
        if not isinstance(other, Expression):
            raise TypeError(
                f"rows combine with other rows, got a {type(other).__name__}; wrap a tensor in Rows"
            )
        program, operands, ids = (
            f"{program} {other.program}",
            operands + other.operands,
            ids + other.operand_ids,
        )
    return Expression(program, operands, ids)


def relation_matmul(x: Rows, matrices: Rows, slices: int = 1, transpose: bool = False) -> Rows:
    """``x M`` for each of a relation's ``slices`` matrices, or ``M x`` with ``transpose``."""
    return Rows(ops.relation_matmul(x.table, matrices.table, x.ids, matrices.ids, slices, transpose))


def linear(x: Rows, weight: Tensor) -> Rows:
    """``x weight^T``."""
    if weight.shape[-1] != x.width:
        raise ValueError(f"rows must have the width {weight.shape[-1]} of their layer, got {x.width}")
    return Rows(ops.linear(x.table, x.ids, weight))


def vector(x: Tensor) -> Rows:
    """A parameter as one row, which broadcasts."""
    return Rows(x.reshape(1, -1))


def constant(value: float, width: int, like: Rows) -> Rows:
    return Rows(like.table.new_full((1, width), value, dtype=COMPUTE_DTYPES.get(like.table.dtype)))


def zeros(size: int, like: Rows) -> Rows:
    """Candidates at the origin, for a query that holds the whole triple."""
    table = constant(0.0, like.width, like).table
    return Rows(table, table.new_zeros(1, dtype=torch.int64).expand(size))


def stack(first: Rows, second: Rows) -> Rows | None:
    """The rows of both, if they select from one table: then its gradient is made once."""
    if first.table is not second.table or first.ids is None or second.ids is None:
        return None
    return Rows(first.table, torch.cat([first.ids, second.ids]))


def unstack(both: Rows) -> tuple[Rows, Rows]:
    """Undo ``stack``. The rows stay in one table."""
    ids = both.row_ids().view(2, both.size // 2)
    return Rows(both.table, ids[0]), Rows(both.table, ids[1])


def split_rows(rows: Rows, pieces: Sequence[chunks.Piece], rows_each: int = 1) -> list[Rows]:
    """The flat rows of each chunk. Ids are cut along their first dimension."""
    if rows.ids is None:
        return [Rows(part) for part in chunks.split(rows.table, pieces, rows_each)]
    return [Rows(rows.table, rows.ids[piece].flatten()) for piece in pieces]


def some_rows(rows: Rows, piece: chunks.Piece) -> Rows:
    return Rows(rows.table[piece]) if rows.ids is None else Rows(rows.table, rows.ids[piece])
