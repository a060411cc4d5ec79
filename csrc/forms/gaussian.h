// KG2E's forms on diagonal Gaussians. A query is (mean, variance, r) and a candidate (mean, variance). With
// x the difference of the means and v the sum of the variances, the score is a factor times the sum of
//   KL divergence:        r (v + x^2) - log(r v), where r is the relation's precision
//   expected likelihood:  x^2 / (v + r) + log(v + r), where r is its variance.
#pragma once

#include "../functions.h"
#include "elementwise.h"

namespace kge::KGE_TARGET {

// A sum of logarithms is the logarithm of a product. Moving the product's exponent into an integer at each
// step keeps it in range, so a pair takes one logarithm in place of d.
struct LogSum {
  Vec plain{}, product = splat(1);
  Mask exponent{};

  KGE_INLINE LogSum add(Vec next_plain, Vec factor) const {
    const Mask bits = (Mask)(product * factor);
    return {next_plain, (Vec)((bits & kMantissaMask) | (Mask)splat(1)),
            exponent + (bits >> kMantissaBits) - kExponentBias};
  }
  KGE_INLINE Vec logarithm() const {
    return fma(__builtin_convertvector(exponent, Vec), splat(kLn2), log(product));
  }
};

KGE_INLINE LogSum select(Mask m, const LogSum& a, const LogSum& b) {
  return {m ? a.plain : b.plain, m ? a.product : b.product, m ? a.exponent : b.exponent};
}

template <bool kDivergence>
struct GaussianTerm {
  using X = Vec;
  using Sum = LogSum;
  using Query = std::array<Vec, 3>;
  using Candidate = std::array<Vec, 2>;
  static constexpr int kQueryParts = 3, kCandidateParts = 2, kRows = kRegisters == 32 ? 3 : 1, kVectors = 2;
  static constexpr bool kNeedsScores = false;
  T factor;

  KGE_INLINE LogSum add(const LogSum& sum, const Query& q, const Candidate& e) const {
    const Vec x = q[0] - e[0];
    if constexpr (kDivergence) {
      const Vec v = q[1] + e[1];
      return sum.add(fma(q[2], fma(x, x, v), sum.plain), q[2] * max(splat(kEpsilon), v));
    }
    const Vec v = max(splat(kEpsilon), (q[1] + q[2]) + e[1]);
    return sum.add(fma(x / v, x, sum.plain), v);
  }
  static KGE_INLINE Vec merge(Vec a, Vec b) { return a + b; }
  KGE_INLINE Vec total(const LogSum& sum) const {
    return kDivergence ? sum.plain - sum.logarithm() : sum.plain + sum.logarithm();
  }
  KGE_INLINE Vec finish(Vec sum) const { return factor * sum; }
  KGE_INLINE Vec weight(Vec g, Vec) const { return factor * g; }

  KGE_INLINE void backward(const Query& q, const Candidate& e, Vec g, Vec, Query& dq, Candidate& de) const {
    const Vec x = q[0] - e[0];
    Vec dx, dv;
    if constexpr (kDivergence) {
      const Vec v = q[1] + e[1];
      dx = g * (q[2] + q[2]) * x;
      dv = g * (v < kEpsilon ? q[2] : q[2] - 1 / v);
      dq[2] = fma(g, fma(x, x, v) - 1 / q[2], dq[2]);
    } else {
      const Vec v = (q[1] + q[2]) + e[1], inverse = 1 / max(splat(kEpsilon), v), ratio = x * inverse;
      dx = (g + g) * ratio;
      dv = v < kEpsilon ? Vec{} : g * fma(-ratio, ratio, inverse);
      dq[2] += dv;
    }
    dq[0] += dx;
    de[0] -= dx;
    dq[1] += dv;
    de[1] += dv;
  }
};

}  // namespace kge::KGE_TARGET
