"""Rows of tables that are not gathered yet, and lazy arithmetic on them, which the kernels fuse."""

from torch import Tensor

from .. import ops


class Expression:
    """A batch of rows, as a fold program and its operands (see ``ops/folds.py``)."""

    __slots__ = ("operand_ids", "operands", "program")

    def __init__(self, program: str, operands: list[Tensor], operand_ids: list[Tensor | None]) -> None:
        self.program, self.operands, self.operand_ids = program, operands, operand_ids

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

    def gather(self) -> Tensor:
        """The rows as a matrix, without a copy where there are no ids."""
        return self.table if self.ids is None else ops.fold([self.table], [self.ids.flatten()], "row")


def concat(first: Expression, *others: Expression) -> Expression:
    program, operands, ids = first.program, first.operands, first.operand_ids
    for other in others:
        program, operands, ids = (
            f"{program} {other.program}",
            operands + other.operands,
            ids + other.operand_ids,
        )
    return Expression(program, operands, ids)


def relation_matmul(x: Rows, matrices: Rows, slices: int = 1, transpose: bool = False) -> Rows:
    """``x M`` for each of a relation's ``slices`` matrices, or ``M x`` with ``transpose``."""
    return Rows(ops.relation_matmul(x.table, matrices.table, x.ids, matrices.ids, slices, transpose))
