"""``fold``: gather rows and combine them into queries. The program ``"row"`` is a plain gather."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..definitions.folds import Node, fold_width, node_width, parse
from ..reference.forms import STEPS
from .calls import Result, define_call
from .checks import batch_size, broadcast_ids, check_tables, dense_rows, widen
from .library import traits
from .tracing import has_values

#: Up to this width, a kernel sums a circular product's d^2 terms sooner than torch's FFTs run.
DIRECT_WIDTH = 384


class Fold(NamedTuple):
    operands: list[Tensor]
    ids: list[Tensor | None]
    program: str

    def width(self) -> int:
        return fold_width(self.program, [table.shape[1] for table in self.operands])

    def check(self) -> Result:
        dtype, device = check_tables(operands=self.operands)
        width = self.width()
        return (batch_size("ids", self.operands, self.ids, device), width), dtype

    def for_kernel(self, result: Tensor) -> "Fold":
        ids = broadcast_ids(self.operands, self.ids, result.shape[0])
        return Fold(list(map(dense_rows, self.operands)), ids, self.program)

    def lacks_steps(self) -> bool:
        nodes = _optional_steps(self.program)
        if nodes:
            self.check()
        return any([self._lacks(node) for node in nodes])

    def _lacks(self, node: Node) -> bool:
        if node.step in traits(self.operands[0]).lacks:
            return True
        widths = [table.shape[1] for table in self.operands]
        return node.step in ("convolve", "correlate") and node_width(node, widths) > DIRECT_WIDTH

    def lowered(self) -> "Fold":
        """The same rows, with the result of each step that has no kernel as an operand."""
        return _joined([self._lowered(node) for node in parse(self.program)[0]])

    def _lowered(self, node: Node) -> "Fold":
        if node.step == "row":
            return Fold([self.operands[node.operand]], [self.ids[node.operand]], "row")
        arguments = [self._lowered(argument) for argument in node.arguments]
        if not self._lacks(node):
            return _joined(arguments, ":".join([node.step, *map(str, node.scalars)]))
        return Fold([_PORTABLE_STEPS[node.step](*map(_evaluate, arguments), *node.scalars)], [None], "row")


def _joined(parts: list[Fold], *step: str) -> Fold:
    program = " ".join([*[part.program for part in parts], *step])
    return Fold(
        [x for part in parts for x in part.operands], [x for part in parts for x in part.ids], program
    )


def _evaluate(x: Fold) -> Tensor:
    return widen(gather(x.operands[0], x.ids[0])) if x.program == "row" else fold(*x)


@functools.lru_cache(maxsize=256)
def _optional_steps(program: str) -> list[Node]:
    """Those that a back end may lack."""

    def walk(nodes: tuple[Node, ...]) -> list[Node]:
        return [found for node in nodes for found in (node, *walk(node.arguments))]

    return [node for node in walk(parse(program)[0]) if node.step in _PORTABLE_STEPS]


def rfft(x: Tensor) -> Tensor:
    """The rows' Fourier transforms, with real and imaginary parts interleaved."""
    if not x.shape[0]:
        return x[:, :1].expand(0, x.shape[1] // 2 * 2 + 2)
    return torch.view_as_real(torch.fft.rfft(x)).flatten(1)


def _circular(program: str, a: Tensor, b: Tensor) -> Tensor:
    product = fold([rfft(a), rfft(b)], [None, None], program)
    if not product.shape[0]:
        return product[:, : a.shape[1]]
    return torch.fft.irfft(torch.view_as_complex(product.unflatten(1, (-1, 2))), a.shape[1])


_PORTABLE_STEPS: dict[str, Callable[..., Tensor]] = {
    "convolve": functools.partial(_circular, "row row complex_multiply"),
    "correlate": functools.partial(_circular, "row conjugate row complex_multiply"),
    "dropped_product": STEPS["dropped_product"],
}


def _in_stages(x: Fold) -> Tensor:
    return _evaluate(x.lowered())


#: Returns ``(B, width)``: row b is the fold of ``operands[i][ids[i][b]]``, or of row b where ids are None.
fold = define_call(
    "fold",
    "Tensor[] operands, Tensor?[] ids, str fold",
    Fold,
    1,
    lambda x: _in_stages if x.lacks_steps() else None,
)
fold_backward = torch.ops.kge_kernels.fold_backward.default


def gather(table: Tensor, ids: Tensor | None) -> Tensor:
    """``table[ids]`` as flat rows; or the table itself, in its own dtype, where ids are None."""
    if ids is None:
        return table
    # Compiled, index_select would wrap negative ids; and its backward sums in the table's dtype.
    if (
        traits(table).prefers_torch
        and has_values(table)
        and table.itemsize >= 4
        and ids.device == table.device
    ):
        return table.index_select(0, ids.flatten())
    return fold([table], [ids.flatten()], "row")
