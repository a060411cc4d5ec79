import torch

from .interaction import Interaction
from .query import Dot
from .rows import Expression, Rows, widen
from .score_ops import define_score_op


class HolEInteraction(Interaction):
    """``<r, h star t>`` with circular correlation (Nickel et al., 2016): ComplEx on the vectors' spectra."""

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return Dot(_signal(_spectrum(h).complex_multiply(_spectrum(r)), h.width))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        return Dot(_signal(_spectrum(t).complex_multiply(_spectrum(r).conjugate()), t.width))


def _spectrum(rows: Rows) -> Rows:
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
