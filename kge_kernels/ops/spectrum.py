"""``spectrum``: the Fourier transform of real rows on the CPU, for rows of a few hundred values at most.

A row of width d gives ``d // 2 + 1`` interleaved complex numbers, in an order that depends on d alone. They
are scaled so that ``Re sum(a b conj(c))`` of three spectra is ``<a convolved with b, c>`` of their rows.
"""

from typing import Any

from torch import Tensor

from .. import cpu
from .checks import batch_size, check_tables, dense_rows
from .fold import fold_backward
from .library import define, differentiable, no_second_derivative


def _empty(x: Tensor, ids: Tensor | None, width: int) -> Tensor:
    dtype, device = check_tables(x=[x])
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"spectrum takes CPU tensors, got some on {device}")
    return x.new_empty((batch_size("ids", [x], [ids], device), width), dtype=dtype)


def _allocate_backward(grad: Tensor, width: int) -> Tensor:
    if width < 1 or grad.shape[-1] != width // 2 * 2 + 2:
        raise ValueError(f"grad of shape {tuple(grad.shape)} is not that of spectra of the width {width}")
    return _empty(grad, None, width)


def _backward(args: tuple[Any, ...], _: Any, grads: tuple[Tensor, ...], slots: list[int]) -> list[Tensor]:
    x, ids = args
    rows = spectrum_backward(grads[0], x.shape[1])
    return [rows] if ids is None else fold_backward(rows, [x], [ids], "row", slots)


spectrum = define(
    "spectrum(Tensor x, Tensor? ids) -> Tensor",
    lambda x, ids: _empty(x, ids, x.shape[-1] // 2 * 2 + 2),
    lambda out, x, ids: cpu.spectrum(out, dense_rows(x), ids, False),
)
spectrum_backward = define(
    "spectrum_backward(Tensor grad, SymInt width) -> Tensor",
    _allocate_backward,
    lambda out, grad, _: cpu.spectrum(out, dense_rows(grad), None, True),
)
differentiable(spectrum, 1, _backward)
differentiable(spectrum_backward, 1, no_second_derivative)
