// KG2E's forms on diagonal Gaussians. A query is (mean, variance, r) and a candidate (mean, variance). With
// x the difference of the means and v the sum of the variances, the score is a factor times the sum of
//   KL divergence:        r (v + x^2) - log(r v), where r is the relation's precision
//   expected likelihood:  x^2 / (v + r) + log(v + r), where r is its variance.
#pragma once

#include "../simd/functions.h"
#include "elementwise.h"

namespace kge::KGE_TARGET {

// A sum of logarithms is the logarithm of a product. Tidying, which moves the product's exponent into an
// integer, keeps it in range, so a pair takes one logarithm in place of d.
struct LogSum {
  Vec plain{}, product = splat(1);
  Mask exponent{};

  KGE_INLINE LogSum tidied() const {
    const Mask bits = (Mask)product;
    return {plain, (Vec)((bits & kMantissaMask) | (Mask)splat(1)),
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

  template <bool kFloors = true>
  static KGE_INLINE LogSum add_untidily(const LogSum& sum, const Query& q, const Candidate& e) {
    const auto floored = [](Vec v) KGE_LAMBDA { return kFloors ? max(splat(kEpsilon), v) : v; };
    const Vec x = q[0] - e[0];
    if constexpr (kDivergence) {
      const Vec v = q[1] + e[1];
      return {fma(q[2], fma(x, x, v), sum.plain), sum.product * (q[2] * floored(v)), sum.exponent};
    }
    const Vec v = floored((q[1] + q[2]) + e[1]);
    return {fma(x / v, x, sum.plain), sum.product * v, sum.exponent};
  }
  KGE_INLINE LogSum add(const LogSum& sum, const Query& q, const Candidate& e) const {
    return add_untidily(sum, q, e).tidied();
  }
  static KGE_INLINE Vec merge(Vec a, Vec b) { return a + b; }
  KGE_INLINE Vec total(const LogSum& sum) const {
    return kDivergence ? sum.plain - sum.logarithm() : sum.plain + sum.logarithm();
  }
  KGE_INLINE Vec finish(Vec sum) const { return factor * sum; }
  KGE_INLINE Vec weight(Vec g, Vec) const { return factor * g; }

  KGE_INLINE void backward(const Query& q, const Candidate& e, Vec g, Vec, Query& dq, Candidate& de) const {
    const Vec x = q[0] - e[0], v = kDivergence ? q[1] + e[1] : (q[1] + q[2]) + e[1];
    // The gradients of x and v, as products.
    Vec dx[2], dv[2] = {g};
    if constexpr (kDivergence) {
      dx[0] = g * x, dx[1] = q[2] + q[2];
      dv[1] = v < kEpsilon ? q[2] : q[2] - 1 / v;
      dq[2] = fma(g, fma(x, x, v - 1 / q[2]), dq[2]);
    } else {
      const Vec inverse = 1 / max(splat(kEpsilon), v), ratio = x * inverse;
      dx[0] = g + g, dx[1] = ratio;
      dv[1] = v < kEpsilon ? Vec{} : fma(-ratio, ratio, inverse);
      dq[2] = fma(dv[0], dv[1], dq[2]);
    }
    dq[0] = fma(dx[0], dx[1], dq[0]);
    de[0] = fma(-dx[0], dx[1], de[0]);
    dq[1] = fma(dv[0], dv[1], dq[1]);
    de[1] = fma(dv[0], dv[1], de[1]);
  }
};

// Where no variance needs its floor and every factor lies between 2^-31 and 2^31, four can be multiplied
// before tidying. That is exact, so the scores are the same.
template <bool kDivergence>
class Gaussian final : public Elementwise<GaussianTerm<kDivergence>> {
  using Term = GaussianTerm<kDivergence>;

 public:
  Gaussian(T factor, int64_t d) : Elementwise<Term>({factor}, d) {}

  void score_tile(const Tile& tile) override {
    const int64_t d = this->reals_;
    if (watch_.is_new(tile.block)) {
      modest_ = true;
      for (int64_t c = 0; c < tile.block.count; c += kPanel)
        modest_ &= within(tile.block.line(c, d), d * kPanel, 0);
    }
    bool modest = modest_;
    for (int64_t i = 0; i < tile.count; ++i)
      modest &= within(tile.queries[i] + d, d, kLeast) &&
                within(tile.queries[i] + 2 * d, d, kDivergence ? 0x1p-8 : 0);
    modest ? score_terms(ModestTerm{this->term_}, d, tile) : score_terms(this->term_, d, tile);
  }

 private:
  static constexpr T kLeast = 0x1p-23;

  struct ModestTerm : Term {
    static constexpr int kTidyEvery = 4;
    static KGE_INLINE LogSum add(const LogSum& sum, const typename Term::Query& q,
                                 const typename Term::Candidate& e) {
      return Term::template add_untidily<false>(sum, q, e);
    }
  };

  static bool within(const T* x, int64_t count, T least) {
    return sum_along(count, [&](Vec outside, auto at) KGE_LAMBDA {
             return at.keep(select((at.load(x) >= least) & (at.load(x) <= 0x1p15f), outside, splat(1)),
                            outside);
           })[0] == 0;
  }

  BlockWatch watch_;
  bool modest_ = false;
};

}  // namespace kge::KGE_TARGET
