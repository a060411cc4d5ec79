"""The interactions that have no weights of their own. Batch dimensions come first and broadcast."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .forms import (
    around_circle,
    at_least_eps,
    clamp_norm,
    dynamic,
    hamilton,
    hyperplane,
    negative_norm,
    to_box,
)

Parts = Sequence[Tensor]


def vector_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.unsqueeze(-1) * matrix).sum(-2)


def matrix_vector(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix * x.unsqueeze(-2)).sum(-1)


def distmult(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (h * r * t).sum(-1)


def complex_(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (h * r * t.conj()).sum(-1).real


def simple(h: Parts, r: Parts, t: Parts) -> Tensor:
    return (distmult(h[0], r[0], t[0]) + distmult(t[1], r[1], h[1])) / 2


def hole(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    correlation = torch.stack([(h * t.roll(-k, -1)).sum(-1) for k in range(h.shape[-1])], -1)
    return (r * correlation).sum(-1)


def rescal(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (vector_matrix(h, r) * t).sum(-1)


def ntn(h: Tensor, r: Parts, t: Tensor, activation: Callable[[Tensor], Tensor] = torch.tanh) -> Tensor:
    w, vh, vt, b, u = r
    bilinear = rescal(h.unsqueeze(-2), w, t.unsqueeze(-2))
    return (u * activation(bilinear + matrix_vector(vh, h) + matrix_vector(vt, t) + b)).sum(-1)


def um(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = True) -> Tensor:
    return negative_norm(h - t, p, power_norm)


def transe(h: Tensor, r: Tensor, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    return negative_norm(h + r - t, p, power_norm)


def rotate(h: Tensor, r: Tensor, t: Tensor, p: float = 2, power_norm: bool = False) -> Tensor:
    return negative_norm(h * r - t, p, power_norm)


def pairre(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    r_h, r_t = r
    return negative_norm(h * r_h - t * r_t, p, power_norm)


def normalized_pairre(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    return pairre(functional.normalize(h, dim=-1), r, functional.normalize(t, dim=-1), p, power_norm)


def se(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    m_h, m_t = r
    return negative_norm(matrix_vector(m_h, h) - matrix_vector(m_t, t), p, power_norm)


def transh(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    w, d = r
    return transe(hyperplane(h, w), d, hyperplane(t, w), p, power_norm)


def transr(
    h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = True, max_projection_norm: float = 1.0
) -> Tensor:
    translation, matrix = r
    h, t = (clamp_norm(vector_matrix(e, matrix), p, max_projection_norm) for e in (h, t))
    return transe(h, translation, t, p, power_norm)


def transd(h: Parts, r: Parts, t: Parts, p: float = 2, power_norm: bool = True) -> Tensor:
    translation, r_p = r
    head, tail = (clamp_norm(dynamic(e, e_p, r_p), 2, 1) for e, e_p in (h, t))
    return transe(head, translation, tail, p, power_norm)


def kg2e_kl(h: Parts, r: Parts, t: Parts, exact: bool = True) -> Tensor:
    """``-KL(N(h - t) || N(r))``. Each is (mean, diagonal variance)."""
    mean, variance, r_variance = h[0] - t[0] - r[0], h[1] + t[1], at_least_eps(r[1])
    terms = (variance + mean**2) / r_variance + r_variance.log() - at_least_eps(variance).log()
    return -(terms - 1).sum(-1) / 2 if exact else -terms.sum(-1)


def kg2e_likelihood(h: Parts, r: Parts, t: Parts, exact: bool = True) -> Tensor:
    """The logarithm of the density of ``N(h - t - r)`` at zero."""
    mean, variance = h[0] - t[0] - r[0], at_least_eps(h[1] + t[1] + r[1])
    terms = mean**2 / variance + variance.log()
    return -(terms + math.log(2 * math.pi)).sum(-1) / 2 if exact else -terms.sum(-1)


def cp(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return distmult(h, r, t).sum(-1)


def autosf(h: Parts, r: Parts, t: Parts, coefficients: Sequence[tuple[int, int, int, int]]) -> Tensor:
    return torch.stack([sign * distmult(h[i], r[j], t[k]) for i, j, k, sign in coefficients]).sum(0)


def distma(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (h * r + r * t + h * t).sum(-1)


def transf(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return ((h + r) * t + h * (t - r)).sum(-1)


def quate(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return -(hamilton(h, r) * t).sum((-2, -1))


def mure(h: Parts, r: Parts, t: Parts, p: float, power_norm: bool = False) -> Tensor:
    (head, head_bias), (shift, scale), (tail, tail_bias) = h, r, t
    return transe(scale * head, shift, tail, p, power_norm) + head_bias + tail_bias


def lineare(h: Tensor, r: Parts, t: Tensor, p: float, power_norm: bool = False) -> Tensor:
    r_h, r_m, r_t = r
    return transe(h * r_h, r_m, t * r_t, p, power_norm)


def triplere(
    h: Tensor, r: Parts, t: Tensor, u: float | None = 1.0, p: float = 1, power_norm: bool = False
) -> Tensor:
    r_h, r_m, r_t = r
    return lineare(h, (r_h + (u or 0), r_m, r_t + (u or 0)), t, p, power_norm)


def toruse(h: Tensor, r: Tensor, t: Tensor, p: float = 2, power_norm: bool = False) -> Tensor:
    return negative_norm(around_circle(h + r - t), p, power_norm)


def boxe(
    h: Parts, r: Parts, t: Parts, tanh_map: bool = True, p: float = 2, power_norm: bool = False
) -> Tensor:
    def score(point: Tensor, centre: Tensor, shape: Tensor, size: Tensor) -> Tensor:
        geometric_mean = at_least_eps(shape.abs()).log().mean(-1, keepdim=True).exp()
        width = (functional.elu(size) + 1) * shape.abs() / at_least_eps(geometric_mean)
        places = point, centre - width / 2, centre + width / 2
        return negative_norm(to_box(*[x.tanh() if tanh_map else x for x in places]), p, power_norm)

    (head, head_bump), (tail, tail_bump) = h, t
    return score(head + tail_bump, *r[:3]) + score(tail + head_bump, *r[3:])


def direction_average(h: Parts, r: Parts, t: Parts, *weights: object, base: Callable[..., Tensor]) -> Tensor:
    return (base(h[0], r[0], t[0], *weights) + base(t[1], r[1], h[1], *weights)) / 2
