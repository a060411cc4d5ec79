"""``spectrum``: the Fourier transform of real rows. The kernel makes short rows' by matrix products.

A row of width d gives ``d // 2 + 1`` interleaved complex numbers, in an order that depends on d and the back
end alone. They are scaled so that ``Re sum(a b conj(c))`` of three spectra is ``<a convolved with b, c>``.
"""

from typing import Any

from torch import Tensor

from .calls import add_gradients
from .checks import batch_size, check_tables, dense_rows, widen
from .fold import DIRECT_WIDTH, fold_backward, gather, rfft
from .library import backend, define, differentiable, no_second_derivative, traits


def _empty(x: Tensor, ids: Tensor | None, width: int) -> Tensor:
    dtype, device = check_tables(x=[x])
    return x.new_empty((batch_size("ids", [x], [ids], device), width), dtype=dtype)


def _allocate(x: Tensor, ids: Tensor | None) -> Tensor:
    return _empty(x, ids, x.shape[-1] // 2 * 2 + 2)


def _has_kernel(x: Tensor, width: int) -> bool:
    return "spectrum" not in traits(x).lacks and width <= DIRECT_WIDTH


def _by_fft(x: Tensor, ids: Tensor | None) -> Any:
    if _has_kernel(x, x.shape[-1]):
        return None
    width, scales = x.shape[-1], _allocate(x, ids).new_empty(x.shape[-1] // 2 * 2 + 2)
    # A frequency stands for its mirror image too, except for those that are their own.
    scales.fill_(1)[2 : (width + 1) // 2 * 2].fill_(2)
    return rfft(widen(gather(x, ids))) * scales.div_(width).pow_(1 / 3)


def _allocate_backward(grad: Tensor, width: int) -> Tensor:
    if width < 1 or grad.shape[-1] != width // 2 * 2 + 2:
        raise ValueError(f"grad of shape {tuple(grad.shape)} is not that of spectra of the width {width}")
    return _empty(grad, None, width)


def _launch_backward(out: Tensor, grad: Tensor, width: int) -> None:
    if _has_kernel(grad, width):
        backend(out).spectrum(out, dense_rows(grad), None, True)
    else:
        add_gradients([out.zero_()], [out], lambda rows: (_by_fft(rows[0], None), grad))


def _backward(args: tuple[Any, ...], _: Any, grads: tuple[Tensor, ...], slots: list[int]) -> list[Tensor]:
    x, ids = args
    rows = spectrum_backward(grads[0], x.shape[1])
    return [rows] if ids is None else fold_backward(rows, [x], [ids], "row", slots)


spectrum = define(
    "spectrum(Tensor x, Tensor? ids) -> Tensor",
    _allocate,
    lambda out, x, ids: backend(out).spectrum(out, dense_rows(x), ids, False),
    _by_fft,
)
spectrum_backward = define(
    "spectrum_backward(Tensor grad, SymInt width) -> Tensor", _allocate_backward, _launch_backward
)
differentiable(spectrum, 1, _backward)
differentiable(spectrum_backward, 1, no_second_derivative)
