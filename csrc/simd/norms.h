// The p-norms, of real numbers or complex moduli.
//
// A score is finish(sum), minus the norm, where `add` builds each lane's sum and `merge` joins two lanes.
// Its gradient in an element x, times g, is slope(x, weight(g, score), score). That is zero where x is.
#pragma once

#include "functions.h"
#include "lanes.h"

namespace kge::KGE_TARGET {

// weight x / |x|
KGE_INLINE Vec direction(Vec x, Vec weight) { return abs(x) > 0 ? with_sign_of(x, weight) : x; }
KGE_INLINE Complex direction(Complex x, Vec weight) {
  const Vec modulus = abs(x);
  return (modulus == 0 ? Vec{} : weight / modulus) * x;
}

struct Summed {
  // Whether equal largest elements share the gradient.
  static constexpr bool kSharesTies = false;
  // Whether it takes a few instructions an element, so that loads would limit a small tile.
  static constexpr bool kCheap = true;
  static KGE_INLINE Vec merge(Vec a, Vec b) { return a + b; }
};

struct L1 : Summed {
  template <class X>
  KGE_INLINE Vec add(Vec sum, X x) const {
    // As a multiply-add, since some processors have separate adders, which the difference keeps busy.
    return fma(abs(x), splat(1), sum);
  }
  KGE_INLINE Vec finish(Vec sum) const { return -sum; }
  KGE_INLINE Vec weight(Vec g, Vec) const { return -g; }
  template <class X>
  KGE_INLINE X slope(X x, Vec weight, Vec) const {
    return direction(x, weight);
  }
};

struct L2 : Summed {
  bool power;

  template <class X>
  KGE_INLINE Vec add(Vec sum, X x) const {
    return add_square(sum, x);
  }
  KGE_INLINE Vec finish(Vec sum) const { return power ? -sum : -sqrt(sum); }
  KGE_INLINE Vec weight(Vec g, Vec score) const { return power ? -2 * g : score == 0 ? Vec{} : g / score; }
  template <class X>
  KGE_INLINE X slope(X x, Vec weight, Vec) const {
    return weight * x;
  }
};

struct Lp : Summed {
  static constexpr bool kCheap = false;
  T p;
  bool power;

  template <class X>
  KGE_INLINE Vec add(Vec sum, X x) const {
    return sum + raise(abs(x), p);
  }
  KGE_INLINE Vec finish(Vec sum) const { return power ? -sum : -raise(sum, 1 / p); }
  KGE_INLINE Vec weight(Vec g, Vec) const { return power ? -p * g : -g; }
  template <class X>
  KGE_INLINE X slope(X x, Vec weight, Vec score) const {
    const Vec size = abs(x);
    const Vec factor = raise(power ? size : size / -score, p - 1);
    return direction(x, select((size == 0) | (score == 0), Vec{}, weight * factor));
  }

 private:
  static __attribute__((noinline)) Vec raise(Vec x, T exponent) { return pow(x, exponent); }
};

struct Largest {
  static constexpr bool kSharesTies = true, kCheap = true;
  static KGE_INLINE Vec merge(Vec a, Vec b) { return larger_magnitude(a, b); }

  template <class X>
  KGE_INLINE Vec add(Vec sum, X x) const {
    return merge(sum, abs(abs(x)));
  }
  KGE_INLINE Vec finish(Vec sum) const { return -sum; }
  KGE_INLINE Vec weight(Vec g, Vec) const { return -g; }
  template <class X>
  KGE_INLINE X slope(X x, Vec weight, Vec score) const {
    return direction(x, abs(x) == -score ? weight : score != score ? score : Vec{});
  }
};

template <class F>
auto with_norm(double p, bool power, const F& f) {
  if (p == 1) return f(L1{});
  if (p == 2) return f(L2{{}, power});
  if (std::isinf(p)) return f(Largest{});
  return f(Lp{{}, static_cast<T>(p), power});
}

// The score of a row whose elements are element(lanes), in every lane.
template <class X, class Norm, class F>
KGE_INLINE Vec norm_score(const Norm& norm, int64_t reals, const F& element) {
  Vec sum{};
  along<X>(reals, [&](auto at) KGE_LAMBDA { sum = norm.add(sum, element(at)); });
  return norm.finish(across_lanes(sum, [](Vec a, Vec b) KGE_LAMBDA { return Norm::merge(a, b); }));
}

// Calls use(lanes, gradient) for the same elements.
template <class X, class Norm, class F, class Use>
KGE_INLINE void norm_backward(const Norm& norm, int64_t reals, Vec g, const F& element, const Use& use) {
  const Vec score = norm_score<X>(norm, reals, element);
  if constexpr (Norm::kSharesTies) {
    Vec ties{};
    along<X>(reals, [&](auto at) KGE_LAMBDA { ties += abs(element(at)) == -score ? splat(1) : Vec{}; });
    g /= lane_sum(ties);
  }
  const Vec weight = norm.weight(g, score);
  along<X>(reals, [&](auto at) KGE_LAMBDA { use(at, norm.slope(element(at), weight, score)); });
}

}  // namespace kge::KGE_TARGET
