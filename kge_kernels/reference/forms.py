"""The forms and the fold steps in plain PyTorch. Rows are the last dimension; the others broadcast."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..definitions.folds import Node, parse
from ..definitions.forms import Form


def as_complex(x: Tensor) -> Tensor:
    """Complex rows are stored as reals, with the two parts interleaved."""
    return torch.complex(x[..., 0::2], x[..., 1::2])


def as_real(z: Tensor) -> Tensor:
    return torch.stack([z.real, z.imag], dim=-1).flatten(-2)


def at_least_eps(x: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(x.dtype).eps)


def negative_norm(x: Tensor, p: float, power: bool = False) -> Tensor:
    if power:
        return -(x.abs() ** p).sum(-1)
    return -torch.linalg.vector_norm(x, p, dim=-1)


def clamp_norm(x: Tensor, p: float, limit: float) -> Tensor:
    return x * (limit / torch.linalg.vector_norm(x, p, dim=-1, keepdim=True).clamp(min=limit))


def unit(x: Tensor) -> Tensor:
    """The rotation by each complex number's angle; zero does not rotate."""
    z = as_complex(x)
    z = torch.where(z == 0, 1, z)
    return as_real(z / z.abs())


def hyperplane(x: Tensor, w: Tensor) -> Tensor:
    """TransH's projection."""
    return x - (x * w).sum(-1, keepdim=True) * w


def dynamic(e: Tensor, e_p: Tensor, r_p: Tensor) -> Tensor:
    """TransD's projection ``(r_p e_p^T + I) e``, before its clamp."""
    resized = functional.pad(e, (0, r_p.shape[-1] - e.shape[-1]))
    return resized + (e * e_p).sum(-1, keepdim=True) * r_p


def circular(a: Tensor, b: Tensor, sign: int) -> Tensor:
    """``sum_j a_j b_(k + sign j)`` for each k, with indices modulo the width."""
    k = torch.arange(b.shape[-1], device=b.device)
    return (a.unsqueeze(-2) * b[..., (k.unsqueeze(1) + sign * k) % len(k)]).sum(-1)


def dropout(keys: Tensor, x: Tensor, rate: float) -> Tensor:
    """An element stays if a 32-bit hash of its position and its row's two keys reaches the rate."""
    low = 2**32 - 1
    first, second = (keys.detach().float().view(torch.int32).long() & low).split(1, -1)
    h = (torch.arange(x.shape[-1], device=x.device) * 0x9E3779B9 + first * 0x85EBCA6B) & low
    h = ((h ^ h >> 16) * 0x21F0AAAD + second * 0xC2B2AE35) & low
    h = ((h ^ h >> 15) * 0x735A2D97) & low
    return x * ((h ^ h >> 15) >= int(rate * 2**32)) / (1 - rate)


def dropped_product(keys: Tensor, matrix: Tensor, x: Tensor, rate: float) -> Tensor:
    return (x.unsqueeze(-1) * dropout(keys, matrix, rate).unflatten(-1, (x.shape[-1], -1))).sum(-2)


def hamilton(x: Tensor, y: Tensor) -> Tensor:
    """The product of quaternions, which are a last dimension of the parts 1, i, j and k."""
    (a, b, c, d), (e, f, g, h) = x.unbind(-1), y.unbind(-1)
    real, i = a * e - b * f - c * g - d * h, a * f + b * e + c * h - d * g
    j, k = a * g - b * h + c * e + d * f, a * h + b * g - c * f + d * e
    return torch.stack([real, i, j, k], dim=-1)


def around_circle(x: Tensor) -> Tensor:
    """The shorter way to 0 on a circle of length 1. Halfway around, the gradient is zero."""
    way = x - x.round()
    return torch.where(way.abs() == 0.5, way.detach(), way)


def to_box(point: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """BoxE's distance in each coordinate: it grows slowly inside a wide box, and quickly outside."""
    width, from_centre = high - low + 1, (point - (low + high) / 2).abs()
    outside = from_centre * width - (width - 1) * (width - 1 / width) / 2
    return torch.where((low <= point) & (point <= high), from_centre / width, outside)


STEPS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "complex_multiply": lambda a, b: as_real(as_complex(a) * as_complex(b)),
    "quaternion_multiply": lambda a, b: hamilton(*[x.unflatten(-1, (-1, 4)) for x in (a, b)]).flatten(-2),
    "conjugate": lambda a: as_real(as_complex(a).conj()),
    "unit": unit,
    "normalize": lambda x: functional.normalize(x, dim=-1),
    "clamp_norm": clamp_norm,
    "precision": lambda variance: 1 / at_least_eps(variance),
    "tanh": torch.tanh,
    "relu": torch.relu,
    "hyperplane": hyperplane,
    "dynamic": dynamic,
    "convolve": lambda a, b: circular(a, b, -1),
    "correlate": lambda a, b: circular(a, b, 1),
    "dropout": dropout,
    "dropped_product": dropped_product,
}


def fold(program: str, rows: Sequence[Tensor]) -> Tensor:
    """The query that ``program`` makes of its operands' rows, which share their batch shape."""

    def evaluate(node: Node) -> Tensor:
        if node.step == "row":
            return rows[node.operand]
        return STEPS[node.step](*map(evaluate, node.arguments), *node.scalars)

    return torch.cat([evaluate(node) for node in parse(program)[0]], dim=-1)


def activate(form: Form, x: Tensor) -> Tensor:
    if form.variant == "identity":
        return x
    if form.variant == "leaky_relu":
        return functional.leaky_relu(x, form.parameter)
    return getattr(functional, form.variant)(x)


def difference(name: str, q: Tensor, e: Tensor) -> Tensor:
    """The vector whose norm a distance form takes."""
    if "complex" in name:
        q, e = as_complex(q), as_complex(e)
    if name in ("distance", "complex_distance"):
        return q - e
    if name == "torus_distance":
        return around_circle(q - e)
    if name.endswith("box_distance"):
        q, low, high = q.chunk(3, dim=-1)
        return to_box(q + e if name == "box_distance" else (q + e).tanh(), low, high)
    q, v = q.chunk(2, dim=-1)
    if name == "hyperplane_distance":
        return q - hyperplane(e, v)
    if name == "dynamic_distance":
        e, e_p = e.chunk(2, dim=-1)
        return q - clamp_norm(dynamic(e, e_p, v), 2, 1)
    return q - v * e


def slices(form: Form, q: Tensor, e: Tensor) -> Tensor:
    d = e.shape[-1]
    k = q.shape[-1] // (d + 2)
    q, b, u = q.split([k * d, k, k], dim=-1)
    return (u * activate(form, (q.unflatten(-1, (k, d)) * e.unsqueeze(-2)).sum(-1) + b)).sum(-1)


def hidden(form: Form, q: Tensor, e: Tensor) -> Tensor:
    q, w = q.chunk(2, dim=-1)
    return (w * activate(form, q + e)).sum(-1)


def gaussian(form: Form, q: Tensor, e: Tensor) -> Tensor:
    """The query's third part is the relation's precision for ``kl``, and its variance for ``likelihood``."""
    q_mean, q_variance, r = q.chunk(3, dim=-1)
    e_mean, e_variance = e.chunk(2, dim=-1)
    square, variance = (q_mean - e_mean) ** 2, q_variance + e_variance
    if form.variant == "kl":
        terms = r * (variance + square) - (r * at_least_eps(variance)).log()
    else:
        variance = at_least_eps(variance + r)
        terms = square / variance + variance.log()
    return form.parameter * terms.sum(-1)


def filters(q: Tensor, e: Tensor, weights: Tensor) -> Tensor:
    """A row of ``weights`` is one filter: its d output weights, its factors on x, y and e, and its bias."""
    x, y = q.unsqueeze(-2).chunk(2, dim=-1)
    output, on_x, on_y, on_e, bias = weights.split([e.shape[-1], 1, 1, 1, 1], dim=-1)
    return (output * (on_x * x + on_y * y + bias + on_e * e.unsqueeze(-2)).relu()).sum((-2, -1))


def projecting(form: Form, q: Tensor, e: Tensor, weights: Tensor, relation_ids: Tensor) -> Tensor:
    """Each query's row of ``weights`` is a flat matrix, or a shift."""
    (name, _, limit), row = form.name.partition(":"), weights[relation_ids]
    if name == "matrix_distance":
        e = torch.einsum("...kd,...d->...k", row.unflatten(-1, (-1, e.shape[-1])), e)
    elif name == "clamped_distance":
        e = torch.einsum("...d,...dk->...k", e, row.unflatten(-1, (e.shape[-1], -1)))
        e = clamp_norm(e, form.parameter, float(limit))
    else:
        e = activate(form, e + row)
    if name == "layer_hidden":
        e = e @ weights[: q.shape[-1] // 2].T
    return score(form._replace(name=name.split("_")[1]), q, e)


def score(form: Form, q: Tensor, e: Tensor, weights: Tensor | None = None) -> Tensor:
    if form.query_bias:
        return score(form._replace(query_bias=False), q[..., :-1], e, weights) + q[..., -1]
    if form.candidate_bias:
        return score(form._replace(candidate_bias=False), q, e[..., :-1], weights) + e[..., -1]
    if form.name.endswith("distance"):
        return negative_norm(difference(form.name, q, e), form.parameter, form.variant == "power")
    if weights is not None:
        return filters(q, e, weights)
    if form.name == "dot":
        return (q * e).sum(-1)
    return {"slices": slices, "hidden": hidden, "gaussian": gaussian}[form.name](form, q, e)
