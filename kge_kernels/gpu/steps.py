"""The steps of a fold, as ``reference/forms.py`` states them.

Elementwise steps run inside whichever kernel reads the row. The others need sums over a whole row, and are
formulas: their arguments are the query's parts, and in backward the candidate is the result's gradient.
"""

import triton
import triton.language as tl

from . import activations, norms
from .formula import Columns, Formula, Pairs, total
from .rows import Step, join_complex, split_complex


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _derive_add(a: tl.tensor, b: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return grad, grad


@triton.jit
def _subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def _derive_subtract(a: tl.tensor, b: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return grad, -grad


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _derive_multiply(a: tl.tensor, b: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return grad * b, grad * a


@triton.jit
def complex_product(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def _complex_multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    real, imaginary = complex_product(split_complex(a), split_complex(b))
    return join_complex(real, imaginary)


@triton.jit
def _derive_complex_multiply(a: tl.tensor, b: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return _complex_multiply(grad, _conjugate(b)), _complex_multiply(grad, _conjugate(a))


@triton.jit
def _conjugate(a: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, a.shape[1])[None, :] % 2 == 0, a, -a)


@triton.jit
def _derive_conjugate(a: tl.tensor, grad: tl.tensor) -> tl.tensor:
    return _conjugate(grad)


@triton.jit
def _polar(a: tl.tensor) -> tl.tuple:
    """Cosine, sine and one over the modulus; 1, 0 and 0 for zero."""
    real, imaginary = split_complex(a)
    # Scaling first keeps the squares in range.
    scale = tl.maximum(tl.abs(real), tl.abs(imaginary), tl.PropagateNan.ALL)
    zero = scale == 0
    real, imaginary = tl.where(zero, 1.0, real / scale), tl.where(zero, 0.0, imaginary / scale)
    length = tl.sqrt(real * real + imaginary * imaginary)
    return real / length, imaginary / length, tl.where(zero, 0.0, 1 / (length * scale))


@triton.jit
def _unit(a: tl.tensor) -> tl.tensor:
    cosine, sine, _ = _polar(a)
    return join_complex(cosine, sine)


@triton.jit
def _derive_unit(a: tl.tensor, grad: tl.tensor) -> tl.tensor:
    cosine, sine, inverse = _polar(a)
    real, imaginary = split_complex(grad)
    along_circle = (imaginary * cosine - real * sine) * inverse
    return join_complex(-sine * along_circle, cosine * along_circle)


@triton.jit
def at_least_eps(x: tl.tensor) -> tl.tuple:
    """The clamped values, and where the clamp lets a gradient through."""
    EPS: tl.constexpr = 2.0**-52 if x.dtype == tl.float64 else 2.0**-23
    return tl.maximum(x, EPS, tl.PropagateNan.ALL), ~(x < EPS)


@triton.jit
def _precision(variance: tl.tensor) -> tl.tensor:
    return 1 / at_least_eps(variance)[0]


@triton.jit
def _derive_precision(variance: tl.tensor, grad: tl.tensor) -> tl.tensor:
    clamped, passes = at_least_eps(variance)
    return tl.where(passes, -grad / clamped / clamped, 0.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return activations.tanh(x, 0.0)[0]


@triton.jit
def _derive_tanh(x: tl.tensor, grad: tl.tensor) -> tl.tensor:
    return grad * activations.tanh(x, 0.0)[1]


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return activations.relu(x, 0.0)[0]


@triton.jit
def _derive_relu(x: tl.tensor, grad: tl.tensor) -> tl.tensor:
    return grad * activations.relu(x, 0.0)[1]


ELEMENTWISE_STEPS = {
    "add": Step(_add, _derive_add),
    "subtract": Step(_subtract, _derive_subtract),
    "multiply": Step(_multiply, _derive_multiply),
    "complex_multiply": Step(_complex_multiply, _derive_complex_multiply, complex=True),
    "conjugate": Step(_conjugate, _derive_conjugate, complex=True),
    "unit": Step(_unit, _derive_unit, complex=True),
    "precision": Step(_precision, _derive_precision),
    "tanh": Step(_tanh, _derive_tanh),
    "relu": Step(_relu, _derive_relu),
}


@triton.jit
def _row(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return x.q[0]


@triton.jit
def _row_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return x.e, x.e


#: The step that does nothing: it ends a fold whose last step is elementwise.
COPY = Formula(_row, _row_gradient)


@triton.jit
def _row_as_difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return x.q


@triton.jit
def _grad_times_last(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return x.e[0] * x.q[len(x.q) - 1]


@triton.jit
def clamp_factor(size: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(size <= LIMIT, 1.0, LIMIT / size)


@triton.jit
def _measure_clamp(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    size = norms.norm(pairs, (), F)
    return size, clamp_factor(size, F.limit)


@triton.jit
def _measure_normalize(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    size = norms.norm(pairs, (), F)
    return size, 1 / tl.where(size < F.limit, F.limit, size)


@triton.jit
def _rescale(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return x.q[0] * known[1]


@triton.jit
def _rescale_coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    size, factor = known
    on_norm = -total(pairs, (), _grad_times_last, F) * factor / size * norms.slope(pairs, (), size, F)
    return size, factor, tl.where(size < F.limit, 0.0, on_norm)


@triton.jit
def _rescale_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    size, factor, on_norm = coefficients
    return (factor * x.e[0] + on_norm * norms.direction(x.q, size, F)[0],), x.e


@triton.jit
def hyperplane(x: tl.tensor, w: tl.tensor, height: tl.tensor) -> tl.tensor:
    """TransH's projection, given ``height = <x, w>``."""
    return x - height * w


@triton.jit
def derive_hyperplane(
    x: tl.tensor, w: tl.tensor, height: tl.tensor, grad: tl.tensor, grad_height: tl.tensor
) -> tl.tuple:
    """``grad_height`` is ``<grad, w>``."""
    return grad - grad_height * w, -(grad_height * x + height * grad)


@triton.jit
def dynamic(e: tl.tensor, r_p: tl.tensor, weight: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """TransD's projection, given ``weight = <e, e_p>`` and which columns are inside ``r_p``."""
    return tl.where(inside, e + weight * r_p, 0.0)


@triton.jit
def derive_dynamic(
    e: tl.tensor, e_p: tl.tensor, weight: tl.tensor, grad: tl.tensor, grad_weight: tl.tensor
) -> tl.tuple:
    """The gradients of e, e_p and r_p. ``grad_weight`` is ``<grad, r_p>``."""
    return grad + grad_weight * e_p, grad_weight * e, weight * grad


@triton.jit
def _first_times_second(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return x.q[0] * x.q[1]


@triton.jit
def _measure_projection(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    return (total(pairs, (), _first_times_second, F),)


@triton.jit
def _projection_coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    return known[0], total(pairs, (), _grad_times_last, F)


@triton.jit
def _hyperplane(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return hyperplane(x.q[0], x.q[1], known[0])


@triton.jit
def _hyperplane_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return derive_hyperplane(x.q[0], x.q[1], coefficients[0], x.e[0], coefficients[1]), x.e


@triton.jit
def _dynamic(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return dynamic(x.q[0], x.q[2], known[0], x.at < F.query.part(2).width)


@triton.jit
def _dynamic_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return derive_dynamic(x.q[0], x.q[1], coefficients[0], x.e[0], coefficients[1]), x.e


@triton.jit
def _split_quaternions(x: tl.tensor) -> tl.tuple:
    even, odd = split_complex(x)
    real, j = split_complex(even)
    i, k = split_complex(odd)
    return real, i, j, k


@triton.jit
def _hamilton(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    a, b, c, d = x
    e, f, g, h = y
    real, i = a * e - b * f - c * g - d * h, a * f + b * e + c * h - d * g
    j, k = a * g - b * h + c * e + d * f, a * h + b * g - c * f + d * e
    return join_complex(join_complex(real, j), join_complex(i, k))


@triton.jit
def _quaternion_multiply(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return _hamilton(_split_quaternions(x.q[0]), _split_quaternions(x.q[1]))


@triton.jit
def _quaternion_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    a, b, grad = _split_quaternions(x.q[0]), _split_quaternions(x.q[1]), _split_quaternions(x.e[0])
    return (_hamilton(grad, (b[0], -b[1], -b[2], -b[3])), _hamilton((a[0], -a[1], -a[2], -a[3]), grad)), x.e


#: Each step's formula, and the p and the limit that it has unless the program gives them.
WHOLE_ROW_STEPS: dict[str, tuple[Formula, tuple[float, ...]]] = {
    "normalize": (
        Formula(
            _rescale,
            _rescale_gradient,
            _measure_normalize,
            _rescale_coefficients,
            difference=_row_as_difference,
        ),
        (2.0, 1e-12),
    ),
    "clamp_norm": (
        Formula(
            _rescale, _rescale_gradient, _measure_clamp, _rescale_coefficients, difference=_row_as_difference
        ),
        (),
    ),
    "hyperplane": (
        Formula(_hyperplane, _hyperplane_gradient, _measure_projection, _projection_coefficients),
        (0.0, 0.0),
    ),
    # It needs no sum, but tiles that start at a multiple of four columns, as those of a stage do.
    "quaternion_multiply": (Formula(_quaternion_multiply, _quaternion_gradient), (0.0, 0.0)),
    "dynamic": (
        Formula(_dynamic, _dynamic_gradient, _measure_projection, _projection_coefficients),
        (0.0, 0.0),
    ),
}
