// A hidden layer whose input is a sum: sum over j of w_j act(q_j + e_j). A query is (q, w).
#pragma once

#include "../activations.h"
#include "elementwise.h"
#include "rough.h"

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

template <class Activation>
class Hidden final : public Elementwise<HiddenTerm<Activation>> {
 public:
  Hidden(Activation act, int64_t d) : Elementwise<HiddenTerm<Activation>>({act}, d) {}
};

template <>
class Hidden<Relu> final : public Elementwise<HiddenTerm<Relu>> {
 public:
  Hidden(Relu act, int64_t d) : Elementwise({act}, d), rough_(d) {}

  Estimated estimated() const override { return rough_.offers(); }
  void prepare_estimates(const Block& block) override { rough_.prepare(block); }

  // relu(q + e) = relu(q) + max(-q, e) - max(-q, 0)
  void estimate_tile(const Tile& tile, T* margins) override {
    rough_.start_tile(tile.count);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *w = q + reals_;
      Vec at_zero{}, size{};
      along(reals_, [&](auto at) KGE_LAMBDA {
        const Vec active = term_.act(at.load(q));
        at_zero = fma(at.load(w), active, at_zero);
        size = fma(abs(at.load(w)), active, size);
      });
      margins[i] = 2 * rounding(reals_) * lane_sum(size)[0] +
                   rough_.set_row(
                       i, 1, lane_sum(at_zero)[0], [&](auto at) KGE_LAMBDA { return at.load(w); },
                       [&](auto at) KGE_LAMBDA { return -at.load(q); });
    }
    rough_.tile(tile.block, tile.scores);
  }

 private:
  RoughSums<Ramp> rough_;
};

}  // namespace kge::KGE_TARGET
