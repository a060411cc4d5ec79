// Elementary functions of vectors. float32 has polynomials, good to a few units in the last place, that
// inline into the kernels' loops; float64 is there to check gradients, and calls the C library.
#pragma once

#include "vectors.h"

namespace kge::KGE_TARGET {

constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
constexpr Int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
constexpr Int kMantissaMask = (Int{1} << kMantissaBits) - 1;
constexpr T kLn2 = 0.6931471805599453;

#if KGE_DOUBLE

KGE_INLINE Vec exp(Vec x) {
  return each_lane(x, [](T v) { return std::exp(v); });
}
KGE_INLINE Vec log(Vec x) {
  return each_lane(x, [](T v) { return std::log(v); });
}
KGE_INLINE Vec pow(Vec x, T p) {
  return each_lane(x, [p](T v) { return std::pow(v, p); });
}
KGE_INLINE Vec tanh(Vec x) {
  return each_lane(x, [](T v) { return std::tanh(v); });
}
KGE_INLINE Vec normal_cdf(Vec x) {
  return each_lane(x, [](T v) { return 0.5 * std::erfc(-v * std::sqrt(0.5)); });
}

#else

template <class... Rest>
KGE_INLINE Vec polynomial(Vec x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// Adding this rounds to an integer n, and leaves n + 127 in the low bits.
constexpr T kRounder = 12582912.f + 127.f;
KGE_INLINE Vec power_of_two(Vec rounded) {
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  return (Vec)((Bits)rounded << kMantissaBits);
}

// (2^r - 1) / r, for |r| <= 1/2.
KGE_INLINE Vec growth(Vec r) {
  return polynomial(r, 0.693147188f, 0.240226498f, 0.0555035739f, 0.00961823758f, 0.00133907587f,
                    0.000154035127f);
}

// Results below the smallest normal number are zero, which spares the slow subnormal arithmetic.
KGE_INLINE Vec exp(Vec x) {
  const Vec bounded = min(splat(88.9f), max(splat(-88.f), x)),
            rounded = fma(bounded, splat(1.44269502f), splat(kRounder));
  // log(2) in two parts keeps the remainder exact for large x, even without a fused multiply-add.
  const Vec n = rounded - kRounder,
            r = 1.44269502f * fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  return fma(r, growth(r), splat(1)) * power_of_two(rounded);
}

// The addition theorem for x = n log(2) / 2 + r, where the first term's tanh is (2^n - 1) / (2^n + 1).
KGE_INLINE Vec tanh(Vec x) {
  x = min(splat(10), max(splat(-10), x));
  const Vec rounded = fma(x, splat(2 / kLn2), splat(kRounder)),
            r = fma(rounded - kRounder, splat(-kLn2 / 2), x);
  const Vec square = r * r, of_r = fma(r * square, polynomial(square, -0.333312673f, 0.131103662f), r);
  const Vec less = power_of_two(rounded) - 1, more = power_of_two(rounded) + 1;
  return fma(more, of_r, less) / fma(less, of_r, more);
}

// x = 2^n m with m near 1, for finite x > 0; log m = 2 artanh((m - 1) / (m + 1)).
struct Logarithm {
  Vec n, log_m;

  KGE_INLINE explicit Logarithm(Vec x) {
    const Mask root_half = (Mask)splat(0.70710678f), offset = ((Mask)x & INT32_MAX) - root_half;
    const Vec m = (Vec)((offset & kMantissaMask) + root_half), s = (m - 1) / (m + 1);
    n = __builtin_convertvector(offset >> kMantissaBits, Vec);
    log_m = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  }
};

// For x >= 0.
KGE_INLINE Vec log(Vec x) {
  const Logarithm parts(x);
  return x == 0 ? splat(-kInfinity) : x < kInfinity ? fma(parts.n, splat(kLn2), parts.log_m) : x;
}

// For x >= 0 and p != 0. The whole part of p n goes straight to the exponent, so the error does not grow with
// it.
KGE_INLINE Vec pow(Vec x, T p) {
  const Logarithm parts(x);
  const Vec rounded = min(splat(126), max(splat(-126), p * parts.n)) + kRounder;
  const Vec rest = fma(fma(splat(p), parts.n, kRounder - rounded), splat(kLn2), p * parts.log_m);
  const Vec power = exp(rest) * power_of_two(rounded);
  return x == 0 ? splat(p > 0 ? 0 : kInfinity) : x < kInfinity ? power : p > 0 ? x : 1 / x;
}

// The tail beyond |x| is exp(-x^2 / 2) times a polynomial, fitted in t = 1 / (1 + 0.3 |x|).
KGE_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1 / fma(abs(x), splat(0.3f), splat(1));
  const Vec tail = exp(-0.5f * x * x) * t *
                   polynomial(t, 0.123719809f, 0.0803481838f, 0.268923956f, -0.259559151f, 0.474904745f,
                              -0.220692707f, 0.0323551529f);
  return x < 0 ? tail : 1 - tail;
}

#endif

// A rational fit, within kFastTanhError of tanh.
constexpr T kFastTanhError = 1.2e-4;
KGE_INLINE Vec fast_tanh(Vec x) {
  x = min(splat(5), max(splat(-5), x));
  const Vec xx = x * x, above = fma(fma(splat(6.5490980e-4), xx, splat(0.10172193)), xx, splat(0.99981005));
  return x * above * fast_inverse(fma(fma(splat(0.012638830), xx, splat(0.43450264)), xx, splat(1)));
}

KGE_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

// log(1 + x), corrected for the rounding of the sum.
KGE_INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  return log(sum) + (x - (sum - 1)) / sum;
}

}  // namespace kge::KGE_TARGET
