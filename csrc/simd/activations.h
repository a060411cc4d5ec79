// The fused activations. slope(x, y) is the derivative at x, where the value is y.
#pragma once

#include <stdexcept>

#include "../kernels.h"
#include "functions.h"

namespace kge::KGE_TARGET {

struct Identity {
  KGE_INLINE Vec operator()(Vec x) const { return x; }
  KGE_INLINE Vec slope(Vec, Vec) const { return splat(1); }
};

struct Tanh {
  KGE_INLINE Vec operator()(Vec x) const { return tanh(x); }
  KGE_INLINE Vec slope(Vec, Vec y) const { return fma(-y, y, splat(1)); }
};

struct Relu {
  KGE_INLINE Vec operator()(Vec x) const { return max(Vec{}, x); }
  KGE_INLINE Vec slope(Vec x, Vec) const { return x <= 0 ? Vec{} : splat(1); }
};

struct LeakyRelu {
  T leak;
  KGE_INLINE Vec operator()(Vec x) const { return x > 0 ? x : leak * x; }
  KGE_INLINE Vec slope(Vec x, Vec) const { return x > 0 ? splat(1) : splat(leak); }
};

struct Sigmoid {
  KGE_INLINE Vec operator()(Vec x) const { return sigmoid(x); }
  KGE_INLINE Vec slope(Vec, Vec y) const { return fma(-y, y, y); }
};

struct Gelu {
  KGE_INLINE Vec operator()(Vec x) const { return x * normal_cdf(x); }
  KGE_INLINE Vec slope(Vec x, Vec) const {
    constexpr T kDensityAtZero = 0.3989422804014327;
    return fma(x * kDensityAtZero, exp(T{-0.5} * x * x), normal_cdf(x));
  }
};

template <class F>
auto with_activation(const FormSpec& spec, const F& f) {
  if (spec.variant == "identity") return f(Identity{});
  if (spec.variant == "tanh") return f(Tanh{});
  if (spec.variant == "relu") return f(Relu{});
  if (spec.variant == "leaky_relu") return f(LeakyRelu{static_cast<T>(spec.parameter)});
  if (spec.variant == "sigmoid") return f(Sigmoid{});
  if (spec.variant == "gelu") return f(Gelu{});
  throw std::invalid_argument("unknown activation " + spec.variant);
}

}  // namespace kge::KGE_TARGET
