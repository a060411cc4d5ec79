from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..ops.library import runs_in_cpp
from ..query.distinct import distinct
from ..query.layers import check_widths
from ..query.query import Dot
from ..query.rows import Expression, Rows, stack, unstack, widen
from ..query.score_ops import define_score_op
from .interaction import Interaction

#: Up to this width, the C++ kernels sum their d^2 terms sooner than torch's FFTs run.
_DIRECT_WIDTH = 384


class HolEInteraction(Interaction):
    """``<r, h star t>`` with circular correlation (Nickel et al., 2016): ComplEx on the vectors' spectra."""

    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        check_widths(h.width, r)
        if _is_direct(h):
            return Dot(h.then("convolve", r))
        return Dot(_signal(_spectrum(h).complex_multiply(_spectrum(r)), h.width))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        check_widths(t.width, r)
        if _is_direct(t):
            return Dot(r.then("correlate", t))
        return Dot(_signal(_spectrum(t).complex_multiply(_spectrum(r).conjugate()), t.width))

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        """By Parseval's theorem no transform goes back, so each distinct entity needs only one."""
        check_widths(h[0].width, r[0], t[0])
        both = stack(h[0], t[0])
        if both is None:
            heads, tails = _spectrum(h[0]), _spectrum(t[0])
        else:
            used, ids = distinct(both)
            heads, tails = unstack(Rows(_spectrum(used).table, ids))
        used, ids = distinct(r[0])
        relations = _spectrum(used).table
        if _is_direct(used):
            return Dot(heads.complex_multiply(Rows(relations, ids))).paired([tails])
        # A frequency stands for its mirror image too, except for those that are their own.
        frequencies = torch.arange(relations.shape[1], device=relations.device) // 2
        copies = 2 - (2 * frequencies % used.width == 0).to(relations.dtype)
        return Dot(heads.complex_multiply(Rows(relations * (copies / used.width), ids))).paired([tails])


def _is_direct(rows: Rows) -> bool:
    return runs_in_cpp(rows.table) and rows.width <= _DIRECT_WIDTH


def _spectrum(rows: Rows) -> Rows:
    if _is_direct(rows):
        return Rows(ops.spectrum(rows.table, rows.flat().ids))
    x = widen(rows.gather())
    if not x.shape[0]:
        return Rows(x[:, :1].expand(0, x.shape[1] // 2 * 2 + 2))
    return Rows(torch.view_as_real(torch.fft.rfft(x)).flatten(1))


def _signal(spectrum: Expression, width: int) -> Rows:
    x = spectrum.evaluate()
    if not x.shape[0]:
        return Rows(x[:, :width])
    return Rows(torch.fft.irfft(torch.view_as_complex(x.unflatten(1, (-1, 2))), width))


define_score_op("hole", HolEInteraction)
