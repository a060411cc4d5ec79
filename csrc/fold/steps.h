// The steps of a fold, each on whole rows: see kge_kernels/reference/forms.py for their formulas.
#pragma once

#include "../common/tables.h"
#include "../simd/activations.h"
#include "../simd/norms.h"
#include "circular.h"
#include "dropout.h"
#include "step_rows.h"

namespace kge::KGE_TARGET {

// StepRows for a few rows: argument i of row n is in[i][n].
struct FewRows {
  StepRows shape;
  const T* const* in[3];
  int count;
};

struct Step {
  const char* name;
  int arity;
  void (*forward)(const FewRows&, T* const* out);
  // Writes, not adds, the gradient of argument i to to[i][n].
  void (*backward)(const FewRows&, const T* const* grad, T* const* const* to);
};

// A step that treats each element on its own. Op::backward returns the arguments' gradients.
template <class X, class Op>
struct Unary {
  static void forward(const StepRows& rows, T* out) {
    const T* a = rows.in[0];
    along<X>(rows.width, [&](auto at) KGE_LAMBDA { at.store(out, Op::forward(at.load(a))); });
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const T* a = rows.in[0];
    T* da = to[0];
    along<X>(rows.width, [&](auto at) KGE_LAMBDA { at.store(da, Op::backward(at.load(a), at.load(grad))); });
  }
};

template <class X, class Op>
struct Binary {
  static void forward(const StepRows& rows, T* out) {
    const T *a = rows.in[0], *b = rows.in[1];
    along<X>(rows.width, [&](auto at) KGE_LAMBDA { at.store(out, Op::forward(at.load(a), at.load(b))); });
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const T *a = rows.in[0], *b = rows.in[1];
    T *da = to[0], *db = to[1];
    along<X>(rows.width, [&](auto at) KGE_LAMBDA {
      const auto grads = Op::backward(at.load(a), at.load(b), at.load(grad));
      at.store(da, grads.first);
      at.store(db, grads.second);
    });
  }
};

template <class X>
struct Two {
  X first, second;
};

struct Add {
  static KGE_INLINE Vec forward(Vec a, Vec b) { return a + b; }
  static KGE_INLINE Two<Vec> backward(Vec, Vec, Vec g) { return {g, g}; }
};

struct Subtract {
  static KGE_INLINE Vec forward(Vec a, Vec b) { return a - b; }
  static KGE_INLINE Two<Vec> backward(Vec, Vec, Vec g) { return {g, -g}; }
};

template <class X>
struct Multiply {
  static KGE_INLINE X forward(X a, X b) { return a * b; }
  static KGE_INLINE Two<X> backward(X a, X b, X g) { return {g * conj(b), g * conj(a)}; }
};

// Hamilton's product. A quaternion is two complex numbers, x + y j, which load into lanes kApart apart:
//   (x + y j) (u + v j) = (x u - y conj(v)) + (x v + y conj(u)) j
struct QuaternionMultiply {
  static constexpr int kApart = std::min(2, kLanes / 2);
  // x in both lanes.
  struct First {
    static constexpr int from(int j) { return j & ~kApart; }
  };
  // Of two vectors, the first one's y and then the second one's.
  struct Seconds {
    static constexpr int from(int j) { return (j | kApart) + (j & kApart ? kLanes : 0); }
  };
  // The first one's x and the second one's y.
  struct Blend {
    static constexpr int from(int j) { return j + (j & kApart ? kLanes : 0); }
  };
  template <class Pick>
  static KGE_INLINE Complex pick(Complex a, Complex b) {
    return {shuffle<Pick>(a.re, b.re), shuffle<Pick>(a.im, b.im)};
  }
  static KGE_INLINE Complex conjugate(Complex a) { return pick<Blend>(conj(a), -a); }

  static KGE_INLINE Complex forward(Complex a, Complex b) {
    return fma(pick<Seconds>(-a, a), conj(pick<Partner<kApart>>(b, b)), pick<First>(a, a) * b);
  }
  static KGE_INLINE Two<Complex> backward(Complex a, Complex b, Complex g) {
    return {forward(g, conjugate(b)), forward(conjugate(a), g)};
  }
};

struct Conjugate {
  static KGE_INLINE Complex forward(Complex a) { return conj(a); }
  static KGE_INLINE Complex backward(Complex, Complex g) { return conj(g); }
};

struct Unit {
  struct Polar {
    Complex unit;
    Vec inverse_modulus;
  };
  // Scaling by a power of two first keeps the squares in range.
  static KGE_INLINE Polar polar(Complex a) {
    const Vec size = max(abs(a.re), abs(a.im));
    const Vec scale = size < T{0x1p-40} ? splat(0x1p80) : size > T{0x1p40} ? splat(0x1p-80) : splat(1);
    const Vec square = add_square(Vec{}, scale * a), inverse = square == 0 ? Vec{} : inverse_root(square);
    const Complex unit = inverse * (scale * a);
    return {{square == 0 ? splat(1) : unit.re, unit.im}, inverse * scale};
  }
  static KGE_INLINE Complex forward(Complex a) { return polar(a).unit; }
  // Only the part of g along the circle counts.
  static KGE_INLINE Complex backward(Complex a, Complex g) {
    const auto [unit, inverse] = polar(a);
    const Complex tangent{-unit.im, unit.re};
    return (fma(g.re, tangent.re, g.im * tangent.im) * inverse) * tangent;
  }
};

template <class Activation>
struct Activate {
  static KGE_INLINE Vec forward(Vec x) { return Activation()(x); }
  static KGE_INLINE Vec backward(Vec x, Vec g) { return g * Activation().slope(x, forward(x)); }
};

struct Precision {
  static KGE_INLINE Vec forward(Vec variance) { return 1 / max(splat(kEpsilon), variance); }
  static KGE_INLINE Vec backward(Vec variance, Vec g) {
    return variance < kEpsilon ? Vec{} : -g / variance / variance;
  }
};

// x size / max(norm(x), floor)
template <bool kClamp>
struct Rescale {
  template <class F>
  static KGE_INLINE void with_settings(const StepRows& rows, const F& f) {
    const auto element = [&](auto at) KGE_LAMBDA { return at.load(rows.in[0]); };
    const auto run = [&](auto norm) KGE_LAMBDA {
      const T length = -norm_score<Vec>(norm, rows.width, element)[0],
              floor = kClamp ? rows.scalars[1] : 1e-12;
      f(norm, element, length, floor, splat((kClamp ? floor : 1) / std::max(length, floor)));
    };
    if constexpr (kClamp) return with_norm(rows.scalars[0], false, run);
    run(L2{{}, false});
  }

  static void forward(const StepRows& rows, T* out) {
    with_settings(rows, [&](auto, auto element, T, T, Vec scale) KGE_LAMBDA {
      along(rows.width, [&](auto at) KGE_LAMBDA { at.store(out, scale * element(at)); });
    });
  }

  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    with_settings(rows, [&](auto norm, auto element, T length, T floor, Vec scale) KGE_LAMBDA {
      const Vec through_norm = length < floor ? Vec{} : scale * dot(grad, rows.in[0], rows.width) / length;
      norm_backward<Vec>(norm, rows.width, through_norm, element,
                         [&](auto at, Vec dx) KGE_LAMBDA { at.store(to[0], fma(scale, at.load(grad), dx)); });
    });
  }
};

// x - <x, w> w
struct Hyperplane {
  static void forward(const StepRows& rows, T* out) {
    const T *x = rows.in[0], *w = rows.in[1];
    const Vec height = dot(x, w, rows.width);
    along(rows.width, [&](auto at) KGE_LAMBDA { at.store(out, fma(-height, at.load(w), at.load(x))); });
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const T *x = rows.in[0], *w = rows.in[1];
    const Vec height = dot(x, w, rows.width), rise = dot(grad, w, rows.width);
    along(rows.width, [&](auto at) KGE_LAMBDA {
      at.store(to[0], fma(-rise, at.load(w), at.load(grad)));
      at.store(to[1], fma(-rise, at.load(x), -height * at.load(grad)));
    });
  }
};

// e, cut or padded to the width of r_p, + <e, e_p> r_p
struct Dynamic {
  static void forward(const StepRows& rows, T* out) {
    const T *e = rows.in[0], *r_p = rows.in[2];
    const Vec amount = dot(e, rows.in[1], rows.first_width);
    along(rows.width, [&](auto at) KGE_LAMBDA { at.store(out, amount * at.load(r_p)); });
    add_row(out, e, std::min(rows.width, rows.first_width));
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const T *e = rows.in[0], *e_p = rows.in[1];
    const Vec amount = dot(e, e_p, rows.first_width), through = dot(grad, rows.in[2], rows.width);
    along(rows.first_width, [&](auto at) KGE_LAMBDA {
      at.store(to[0], through * at.load(e_p));
      at.store(to[1], through * at.load(e));
    });
    add_row(to[0], grad, std::min(rows.width, rows.first_width));
    along(rows.width, [&](auto at) KGE_LAMBDA { at.store(to[2], amount * at.load(grad)); });
  }
};

template <bool kConvolve>
struct Circular {
  static void forward(const StepRows& rows, T* out) {
    circular(rows.in[0], rows.in[1], rows.width, kConvolve, out);
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const T *a = rows.in[0], *b = rows.in[1];
    circular(kConvolve ? b : grad, kConvolve ? grad : b, rows.width, false, to[0]);
    circular(a, grad, rows.width, !kConvolve, to[1]);
  }
};

template <class S, int kArity>
struct RowByRow {
  static __attribute__((flatten)) void forward(const FewRows& few, T* const* out) {
    StepRows rows = few.shape;
    for (int n = 0, count = few.count; n < count; ++n) {
      unroll<kArity>([&](auto i) KGE_LAMBDA { rows.in[i] = few.in[i][n]; });
      S::forward(rows, out[n]);
    }
  }
  static __attribute__((flatten)) void backward(const FewRows& few, const T* const* grad,
                                                T* const* const* to) {
    StepRows rows = few.shape;
    for (int n = 0, count = few.count; n < count; ++n) {
      T* own[kArity];
      unroll<kArity>([&](auto i) KGE_LAMBDA { rows.in[i] = few.in[i][n], own[i] = to[i][n]; });
      S::backward(rows, grad[n], own);
    }
  }
};

template <class S, int kArity>
constexpr Step step(const char* name) {
  return {name, kArity, RowByRow<S, kArity>::forward, RowByRow<S, kArity>::backward};
}

constexpr Step kSteps[] = {
    step<Binary<Vec, Add>, 2>("add"),
    step<Binary<Vec, Subtract>, 2>("subtract"),
    step<Binary<Vec, Multiply<Vec>>, 2>("multiply"),
    step<Binary<Complex, Multiply<Complex>>, 2>("complex_multiply"),
    step<Binary<Complex, QuaternionMultiply>, 2>("quaternion_multiply"),
    step<Unary<Complex, Conjugate>, 1>("conjugate"),
    step<Unary<Complex, Unit>, 1>("unit"),
    step<Unary<Vec, Precision>, 1>("precision"),
    step<Unary<Vec, Activate<Tanh>>, 1>("tanh"),
    step<Unary<Vec, Activate<Relu>>, 1>("relu"),
    step<Rescale<false>, 1>("normalize"),
    step<Rescale<true>, 1>("clamp_norm"),
    step<Hyperplane, 2>("hyperplane"),
    step<Dynamic, 3>("dynamic"),
    step<Circular<true>, 2>("convolve"),
    step<Circular<false>, 2>("correlate"),
    step<Dropout, 2>("dropout"),
    step<DroppedProduct, 3>("dropped_product"),
};

}  // namespace kge::KGE_TARGET
