"""Activations: each maps ``(x, slope)`` to its value and derivative; the compiler drops what is not used."""

import triton
import triton.language as tl


@triton.jit
def decay(x: tl.tensor) -> tl.tensor:
    """``exp(-|x|)``, accurate relative to itself. In float32 ``tl.exp`` errs by about |x| roundings."""
    size = tl.abs(x)
    if x.dtype == tl.float64:
        result = tl.exp(-size)
    else:
        # ln 2 comes in two parts, and the first is short enough to multiply exactly.
        halvings = tl.floor(tl.minimum(size, 128.0) * 1.4426950408889634)
        result = tl.exp((halvings * 0.69140625 - size) + halvings * 0.0017409305599453) * tl.exp2(-halvings)
    return result


@triton.jit
def identity(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    return x, tl.full(x.shape, 1, x.dtype)


@triton.jit
def tanh(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    # Near zero 1 - exp(-2|x|) cancels; there, five levels of Lambert's continued fraction are exact enough.
    size, square = tl.abs(x), x * x
    small = size < (0.125 if x.dtype == tl.float64 else 0.75)
    t = tl.exp(-2 * size) if x.dtype == tl.float64 else tl.exp2(size * -2.8853900817779268)
    above = tl.where(small, square * tl.fma(square, 14.0, 315.0), 2 * t)
    below = tl.where(small, tl.fma(square, tl.fma(square, 15.0, 420.0), 945.0), 1 + t)
    shortfall = above / below
    lead = tl.where(small, x, tl.where(x < 0, -1.0, 1.0))
    y = tl.fma(-lead, shortfall, lead)
    return y, 1 - y * y


@triton.jit
def relu(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL), (x > 0).to(x.dtype)


@triton.jit
def leaky_relu(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    slope = tl.where(x > 0, 1.0, tl.full(x.shape, SLOPE, x.dtype))
    return slope * x, slope


@triton.jit
def sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    t = decay(x)
    larger = 1 / (1 + t)
    return tl.where(x < 0, t * larger, larger), t * larger * larger


@triton.jit
def gelu(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tuple:
    probability = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    density = tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
    return x * probability, probability + x * density


ACTIVATIONS = {
    "identity": identity,
    "tanh": tanh,
    "relu": relu,
    "leaky_relu": leaky_relu,
    "sigmoid": sigmoid,
    "gelu": gelu,
}
