from collections.abc import Sequence

from torch import Tensor

from .. import ops
from ..query.distinct import distinct
from ..query.layers import check_widths
from ..query.query import Dot
from ..query.rows import Rows, stack, unstack
from ..query.score_ops import define_score_op
from .interaction import Interaction


class HolEInteraction(Interaction):
    """``<r, h star t>`` with circular correlation (Nickel et al., 2016): ComplEx on the vectors' spectra."""

    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        check_widths(h.width, r)
        return Dot(h.then("convolve", r))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        check_widths(t.width, r)
        return Dot(r.then("correlate", t))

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
        return Dot(heads.complex_multiply(Rows(_spectrum(used).table, ids))).paired([tails])


def _spectrum(rows: Rows) -> Rows:
    return Rows(ops.spectrum(rows.table, rows.flat().ids))


define_score_op("hole", HolEInteraction)
