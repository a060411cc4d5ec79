"""KL divergence and expected likelihood of diagonal Gaussians, times ``F.parameter``.

The query is a mean, a variance and r: the relation's precision for KL, and its variance for the likelihood.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..formula import Columns, Formula, Pairs, total
from ..internals import INTERPRETED
from ..steps import at_least_eps

#: The interpreter has no libdevice.
_HARDWARE_LOG = tl.constexpr(not INTERPRETED)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """One instruction in place of twenty. It errs by 2^-22, absolutely near 1 and relatively elsewhere."""
    return libdevice.fast_logf(x) if _HARDWARE_LOG and x.dtype == tl.float32 else tl.log(x)


@triton.jit
def _kl_term(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    gap, variance, r = x.q[0] - x.e[0], x.q[1] + x.e[1], x.q[2]
    term = tl.fma(r, tl.fma(gap, gap, variance), -_log(r * at_least_eps(variance)[0]))
    return tl.where(x.at < F.e_width, term, 0.0)


@triton.jit
def _kl(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return F.parameter * total(pairs, known, _kl_term, F)


@triton.jit
def _kl_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad, gap, variance, r = F.parameter * coefficients[0], x.q[0] - x.e[0], x.q[1] + x.e[1], x.q[2]
    clamped, passes = at_least_eps(variance)
    mean_grad, variance_grad = 2 * grad * r * gap, grad * (r - tl.where(passes, 1 / clamped, 0.0))
    return (mean_grad, variance_grad, grad * (tl.fma(gap, gap, variance) - 1 / r)), (
        -mean_grad,
        variance_grad,
    )


@triton.jit
def _likelihood_term(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    gap, variance = x.q[0] - x.e[0], at_least_eps(x.q[1] + x.e[1] + x.q[2])[0]
    return tl.where(x.at < F.e_width, gap * gap / variance + _log(variance), 0.0)


@triton.jit
def _likelihood(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return F.parameter * total(pairs, known, _likelihood_term, F)


@triton.jit
def _likelihood_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    variance, passes = at_least_eps(x.q[1] + x.e[1] + x.q[2])
    grad, gap = F.parameter * coefficients[0] / variance, x.q[0] - x.e[0]
    mean_grad, variance_grad = 2 * grad * gap, tl.where(passes, grad * (1 - gap * gap / variance), 0.0)
    return (mean_grad, variance_grad, variance_grad), (-mean_grad, variance_grad)


KL = Formula(_kl, _kl_gradient, parts=(3, 2), work="heavy")
LIKELIHOOD = Formula(_likelihood, _likelihood_gradient, parts=(3, 2), work="heavy")
