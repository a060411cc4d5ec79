"""``fold``, and the plan by which ``paired`` runs a fold program too.

A program becomes a tree of elementwise nodes, which a kernel evaluates as it reads. A step that needs a whole
row is a *stage*: a launch of its own, whose result is one more operand.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions import folds
from .checks import prepare
from .formula import Columns, Formula, Pairs, Scoring, Side, read_parts
from .launch import Tile, blocks, choose_tile, launch
from .pairs import batch_of, differentiate_pairs
from .rows import Node, concatenate, select
from .steps import COPY, ELEMENTWISE_STEPS, WHOLE_ROW_STEPS
from .tables import Table, operands, sums_of, widths, with_gradients


class Stage(NamedTuple):
    #: Positions among the program's operands, after which come the results of the stages.
    inputs: list[int]
    forward: Scoring
    backward: Scoring


class Planner:
    """Turns parsed expressions into nodes, and collects the stages that those need."""

    def __init__(self, operand_widths: Sequence[int], dtype: torch.dtype, tile: Tile) -> None:
        self.widths, self.dtype, self.tile = operand_widths, dtype, tile
        self.stages: list[Stage] = []

    def _operand(self, position: int, width: int, inputs: list[int]) -> Node:
        inputs.append(position)
        return Node(width, operand=len(inputs) - 1)

    def _stage(
        self, formula: Formula, arguments: list[Node], inputs: list[int], p: float = 0.0, limit: float = 0.0
    ) -> int:
        """Returns the position of the stage's result."""
        tile, result = self.tile, Node(arguments[-1].width, operand=0)
        forward = Scoring(formula, Side(tuple(arguments)), Side(), self.dtype, tile, parameter=p, limit=limit)
        self.stages.append(Stage(inputs, forward, dataclasses.replace(forward, candidate=Side((result,)))))
        return len(self.widths) + len(self.stages) - 1

    def node(self, expression: folds.Node, inputs: list[int]) -> Node:
        """Appends the positions of the tables that the node reads to ``inputs``."""
        width = folds.node_width(expression, self.widths)
        if expression.step == "row":
            return self._operand(expression.operand, width, inputs)
        if expression.step in ELEMENTWISE_STEPS:
            first, *rest = [self.node(argument, inputs) for argument in expression.arguments]
            return Node(width, -1, 0, ELEMENTWISE_STEPS[expression.step], first, rest[0] if rest else None)
        if expression.step == "dropout":
            keys, x = [self.node(argument, inputs) for argument in expression.arguments]
            mask = Node(width, first=keys, rate=expression.scalars[0])
            return Node(width, -1, 0, ELEMENTWISE_STEPS["multiply"], mask, x)
        formula, scalars = WHOLE_ROW_STEPS[expression.step]
        own: list[int] = []
        arguments = [self.node(argument, own) for argument in expression.arguments]
        return self._operand(
            self._stage(formula, arguments, own, *scalars, *expression.scalars), width, inputs
        )

    def row(self, expressions: Sequence[folds.Node], inputs: list[int], cuts: Sequence[int] = ()) -> Node:
        """The concatenation, for a kernel whose tiles start at ``cuts`` and even distances from them."""
        nodes, start = [], 0
        for expression in expressions:
            stop = start + folds.node_width(expression, self.widths)
            starts = [
                max([0, *(cut for cut in cuts if cut <= start)]),
                *(c for c in cuts if start < c < stop),
            ]
            if any((column - start) % 2 for column in starts) and _is_complex(expression):
                # A tile would part a real from its imaginary.
                own: list[int] = []
                position = self._stage(COPY, [self.node(expression, own)], own)
                nodes.append(self._operand(position, stop - start, inputs))
            else:
                nodes.append(self.node(expression, inputs))
            start = stop
        return concatenate(nodes)

    def whole(self, expressions: Sequence[folds.Node]) -> list[Stage]:
        """Stages of which the last makes the concatenation."""
        inputs: list[int] = []
        row = self.row(expressions, inputs)
        if row.operand < 0 or not self.stages:
            self._stage(COPY, [row], inputs)
        return self.stages


def _is_complex(expression: folds.Node) -> bool:
    step = ELEMENTWISE_STEPS.get("multiply" if expression.step == "dropout" else expression.step)
    return step is not None and (step.complex or any(map(_is_complex, expression.arguments)))


@triton.jit(do_not_specialize=["count"])
def fold_kernel(out: tl.tensor, arguments: tl.tuple, count: tl.tensor, F: tl.constexpr) -> None:
    ARGUMENTS: tl.constexpr = F.query
    WIDTH: tl.constexpr = ARGUMENTS.part(-1).width
    b = tl.program_id(0).to(tl.int64) * F.tile.rows + tl.arange(0, F.tile.rows)[:, None]
    rows = select(arguments, b, b < count, True)
    known = F.formula.measure(Pairs(rows, None, b < count, None, None, None, None), F)
    for start in range(0, WIDTH, F.tile.columns):
        at = start + tl.arange(0, F.tile.columns)[None, :]
        values = F.formula.value(Columns(read_parts(rows, at, ARGUMENTS, 1, None), (), at, None), known, F)
        tl.store(out + b * WIDTH + at, values, (b < count) & (at < WIDTH))


def _run(stage: Stage, tables: Sequence[Table], out: Tensor) -> None:
    count, tile = out.shape[0], stage.forward.tile
    arguments = operands([tables[i] for i in stage.inputs])
    launch(
        fold_kernel, blocks(count, tile.rows), tile, out, out, arguments, count, stage.forward, asserts=True
    )


def run_stages(stages: Sequence[Stage], tables: Sequence[Table], like: Tensor) -> list[Table]:
    """The tables and then the stages' results, which have as many rows as ``like``."""
    tables = list(tables)
    for stage in stages:
        out = like.new_empty(like.shape[0], stage.backward.e_width)
        _run(stage, tables, out)
        trained = any(tables[i].grad is not None for i in stage.inputs)
        tables.append(Table(out, grad=torch.empty_like(out) if trained else None, blank=True))
    return tables


def differentiate_stages(stages: Sequence[Stage], tables: Sequence[Table]) -> None:
    """``tables`` end in the stages' results. Send the gradients of those back to the operands."""
    for stage, result in zip(reversed(stages), reversed(tables), strict=False):
        if result.grad is not None:
            inputs, batch = [tables[i] for i in stage.inputs], batch_of(result.grad.shape[0], 1, None)
            differentiate_pairs(None, inputs, [Table(result.grad)], None, batch, stage.backward)


@functools.lru_cache(maxsize=1024)
def _plan(program: str, operand_widths: tuple[int, ...], dtype: torch.dtype, tile: Tile) -> list[Stage]:
    return Planner(operand_widths, dtype, tile).whole(folds.parse(program)[0])


def fold(out: Tensor, rows: list[Tensor], ids: list[Tensor | None], program: str) -> None:
    tables = list(map(Table, rows, ids))
    *stages, last = _plan(program, widths(tables), out.dtype, choose_tile("triples", out))
    _run(last, run_stages(stages, tables, out), out)


def fold_backward(
    grads: list[Tensor],
    slots: list[int],
    grad: Tensor,
    rows: list[Tensor],
    ids: list[Tensor | None],
    program: str,
) -> None:
    tables = with_gradients(list(map(Table, rows, ids)), grads, slots)
    prepare(grad, zeroed=sums_of(tables))
    stages = _plan(program, widths(tables), grad.dtype, choose_tile("triples", grad))
    differentiate_stages(stages, [*run_stages(stages[:-1], tables, grad), Table(grad, grad=grad)])
