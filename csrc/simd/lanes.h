// Loops along a row of real or complex numbers, a vector at a time, with a masked last step.
#pragma once

#include "vectors.h"

namespace kge::KGE_TARGET {

struct Complex {
  Vec re, im;
};

// The arithmetic that formulas need of both Vec and Complex.
KGE_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
KGE_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
KGE_INLINE Complex operator-(Complex a) { return {-a.re, -a.im}; }
KGE_INLINE Complex operator*(Vec s, Complex a) { return {s * a.re, s * a.im}; }
KGE_INLINE Complex operator*(Complex a, Complex b) {
  return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};
}
KGE_INLINE Complex fma(Complex a, Complex b, Complex c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}
KGE_INLINE Vec conj(Vec a) { return a; }
KGE_INLINE Complex conj(Complex a) { return {a.re, -a.im}; }
KGE_INLINE Vec add_square(Vec sum, Vec a) { return fma(a, a, sum); }
KGE_INLINE Vec add_square(Vec sum, Complex a) { return fma(a.im, a.im, fma(a.re, a.re, sum)); }
KGE_INLINE Vec abs(Complex a) { return sqrt(fma(a.im, a.im, a.re * a.re)); }
KGE_INLINE Vec select(Mask m, Vec a, Vec b) { return m ? a : b; }

template <class X>
constexpr int kReals = sizeof(X) / sizeof(Vec);

// One step of a loop: the reals from `at` on that fill an X, or only `count` of them.
template <class X, bool kPartial>
struct Lanes {
  int64_t at;
  int count;

  KGE_INLINE X load(const T* row) const {
    if constexpr (kReals<X> == 1) {
      return vector(row, 0);
    } else {
      // This permutes the numbers among the lanes, in the same way for every row; store undoes it.
      Complex z{vector(row, 0), vector(row, kLanes)};
      exchange_runs<1>(z.re, z.im);
      return z;
    }
  }

  KGE_INLINE void store(T* row, X x) const {
    if constexpr (kReals<X> == 1) {
      put(row, 0, x);
    } else {
      exchange_runs<1>(x.re, x.im);
      put(row, 0, x.re);
      put(row, kLanes, x.im);
    }
  }

  KGE_INLINE void add(T* row, X x) const { store(row, load(row) + x); }

  // `inside` for the lanes that hold a real of the row, `outside` for the rest.
  template <class Sum>
  KGE_INLINE Sum keep(Sum inside, Sum outside) const {
    if constexpr (kPartial && kReals<X> == 1) return select(first_lanes(count), inside, outside);
    return inside;
  }

 private:
  KGE_INLINE int lanes_from(int offset) const { return std::clamp(count - offset, 0, kLanes); }
  KGE_INLINE Vec vector(const T* row, int offset) const {
    if constexpr (kPartial) return KGE_TARGET::load(row + at + offset, lanes_from(offset));
    return KGE_TARGET::load(row + at + offset);
  }
  KGE_INLINE void put(T* row, int offset, Vec v) const {
    if constexpr (kPartial) return KGE_TARGET::store(row + at + offset, v, lanes_from(offset));
    KGE_TARGET::store(row + at + offset, v);
  }
};

template <class X = Vec, class F>
KGE_INLINE void along(int64_t reals, const F& f) {
  constexpr int kStep = kLanes * kReals<X>;
  int64_t at = 0;
  for (; at + kStep <= reals; at += kStep) f(Lanes<X, false>{at, kStep});
  if (at < reals) f(Lanes<X, true>{at, static_cast<int>(reals - at)});
}

// The sum that add(sum, lanes) builds along a row, in every lane. Several sums hide the adder's latency.
template <class F>
KGE_INLINE Vec sum_along(int64_t reals, const F& add) {
  Vec sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= reals; at += 4 * kLanes) {
    unroll<4>([&](auto n) KGE_LAMBDA { sums[n] = add(sums[n], Lanes<Vec, false>{at + n * kLanes, kLanes}); });
  }
  for (; at + kLanes <= reals; at += kLanes) sums[0] = add(sums[0], Lanes<Vec, false>{at, kLanes});
  if (at < reals) sums[3] = add(sums[3], Lanes<Vec, true>{at, static_cast<int>(reals - at)});
  return lane_sum(sums[0] + (sums[3] + (sums[1] + sums[2])));
}

// <a, b>, in every lane.
KGE_INLINE Vec dot(const T* a, const T* b, int64_t n) {
  return sum_along(n, [&](Vec sum, auto at) KGE_LAMBDA { return fma(at.load(a), at.load(b), sum); });
}

KGE_INLINE T total(const T* a, int64_t n) {
  Vec sum{};
  along(n, [&](auto at) KGE_LAMBDA { sum += at.load(a); });
  return lane_sum(sum)[0];
}

KGE_INLINE void add_scaled(T* to, Vec scale, const T* from, int64_t n) {
  along(n, [&](auto at) KGE_LAMBDA { at.store(to, fma(scale, at.load(from), at.load(to))); });
}

KGE_INLINE void add_row(T* to, const T* from, int64_t n) {
  along(n, [&](auto at) KGE_LAMBDA { at.add(to, at.load(from)); });
}

KGE_INLINE void copy_row(T* to, const T* from, int64_t n) {
  along(n, [&](auto at) KGE_LAMBDA { at.store(to, at.load(from)); });
}

KGE_INLINE void zero_row(T* row, int64_t n) { std::memset(row, 0, n * sizeof(T)); }

}  // namespace kge::KGE_TARGET
