"""Folds: short postfix programs that make a query row from the rows of their operands.

``"row row add row"`` adds the first two operands and appends the third: ``row`` pushes the next operand,
a step replaces its arguments with its result, and what is left on the stack is concatenated. Scalars
follow a step after colons. ``reference/forms.py`` states each step in plain PyTorch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .forms import check_norm


class _Signature(NamedTuple):
    arity: int
    #: Whether the arguments' widths go together. The result is as wide as the last argument.
    fits: Callable[..., bool]
    scalars: int = 0


_STEPS = {
    "add": _Signature(2, lambda a, b: a == b),
    "subtract": _Signature(2, lambda a, b: a == b),
    "multiply": _Signature(2, lambda a, b: a == b),
    "complex_multiply": _Signature(2, lambda a, b: a == b and a % 2 == 0),
    "quaternion_multiply": _Signature(2, lambda a, b: a == b and a % 4 == 0),
    "conjugate": _Signature(1, lambda a: a % 2 == 0),
    "unit": _Signature(1, lambda a: a % 2 == 0),
    "normalize": _Signature(1, lambda a: True),
    "clamp_norm": _Signature(1, lambda a: True, scalars=2),
    "precision": _Signature(1, lambda a: True),
    "tanh": _Signature(1, lambda a: True),
    "relu": _Signature(1, lambda a: True),
    "hyperplane": _Signature(2, lambda x, w: x == w),
    "dynamic": _Signature(3, lambda e, e_p, r_p: e == e_p),
    "convolve": _Signature(2, lambda a, b: a == b),
    "correlate": _Signature(2, lambda a, b: a == b),
    "dropout": _Signature(2, lambda keys, x: keys == 2, scalars=1),
    "dropped_product": _Signature(3, lambda keys, matrix, x: keys == 2 and matrix == x * x, scalars=1),
}


class Node(NamedTuple):
    """A step and its arguments; or, with step ``row``, the operand at position ``operand``."""

    step: str
    arguments: tuple["Node", ...] = ()
    scalars: tuple[float, ...] = ()
    operand: int = -1


@functools.lru_cache(maxsize=256)
def parse(fold: str) -> tuple[tuple[Node, ...], int]:
    """Return the expressions that the program concatenates, and its number of operands."""
    stack: list[Node] = []
    operands = 0
    for token in fold.split(" "):
        if token == "row":
            stack.append(Node("row", operand=operands))
            operands += 1
            continue
        step, *texts = token.split(":")
        signature = _STEPS.get(step)
        if signature is None:
            raise ValueError(f"fold takes the steps row, {', '.join(_STEPS)}, got {token!r} in {fold!r}")
        if len(stack) < signature.arity or len(texts) != signature.scalars:
            raise ValueError(
                f"{step} takes {signature.arity} rows and {signature.scalars} scalars, in fold {fold!r}"
            )
        scalars = tuple(map(float, texts))
        if step == "clamp_norm":
            check_norm(scalars[0], power=False)
            if not 0 < scalars[1] < math.inf:
                raise ValueError(f"the limit of clamp_norm must be finite and positive, got {scalars[1]}")
        if step in ("dropout", "dropped_product") and not 0 <= scalars[0] < 1:
            raise ValueError(f"the rate of {step} must be at least 0 and below 1, got {scalars[0]}")
        stack[-signature.arity :] = [Node(step, tuple(stack[-signature.arity :]), scalars)]
    return tuple(stack), operands


def node_width(node: Node, widths: Sequence[int]) -> int:
    if node.step == "row":
        return widths[node.operand]
    arguments = [node_width(argument, widths) for argument in node.arguments]
    if not _STEPS[node.step].fits(*arguments):
        raise ValueError(f"{node.step} cannot take operands of widths {arguments}")
    return arguments[-1]


def fold_width(fold: str, widths: Sequence[int]) -> int:
    """Return the width of the query that ``fold`` makes, or raise if the operands do not fit it."""
    nodes, operands = parse(fold)
    if operands != len(widths):
        raise ValueError(f"fold {fold!r} takes {operands} operands, got {len(widths)}")
    return sum([node_width(node, widths) for node in nodes])
