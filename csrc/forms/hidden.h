// A hidden layer whose input is a sum: sum over j of w_j act(q_j + e_j). A query is (q, w).
#pragma once

#include "../simd/activations.h"
#include "elementwise.h"

namespace kge::KGE_TARGET {

template <class Activation>
struct HiddenTerm {
  using X = Vec;
  using Sum = Vec;
  using Query = std::array<Vec, 2>;
  using Candidate = std::array<Vec, 1>;
  static constexpr int kQueryParts = 2, kCandidateParts = 1, kVectors = kTileVectors;
  static constexpr int kRows =
      std::is_same_v<Activation, Relu> || std::is_same_v<Activation, LeakyRelu> ? 3 : 1;
  static constexpr bool kNeedsScores = false;
  Activation act;

  KGE_INLINE Vec add(Vec sum, const Query& q, const Candidate& e) const {
    return fma(q[1], act(q[0] + e[0]), sum);
  }
  // Some processors take ReLU's maximum on their adders too.
  KGE_INLINE Vec add_otherwise(Vec sum, const Query& q, const Candidate& e) const {
    return fma(q[1], act(fma(q[0], splat(1), e[0])), sum);
  }
  static KGE_INLINE Vec merge(Vec a, Vec b) { return a + b; }
  KGE_INLINE Vec total(Vec sum) const { return sum; }
  KGE_INLINE Vec finish(Vec sum) const { return sum; }
  KGE_INLINE Vec weight(Vec g, Vec) const { return g; }

  KGE_INLINE void backward(const Query& q, const Candidate& e, Vec g, Vec, Query& dq, Candidate& de) const {
    const Vec x = q[0] + e[0], y = act(x);
    const Vec through = std::is_same_v<Activation, Relu> ? (x <= 0 ? Vec{} : g) : g * act.slope(x, y);
    dq[0] = fma(through, q[1], dq[0]);
    dq[1] = fma(g, y, dq[1]);
    de[0] = fma(through, q[1], de[0]);
  }
};

}  // namespace kge::KGE_TARGET
