// TorusE's -norm(q - e), where each coordinate goes the shorter way around a circle of length 1.
#pragma once

#include "distance.h"

namespace kge::KGE_TARGET {

template <class Norm>
struct TorusTerm : DistanceTerm<Vec, false, Norm> {
  using Row = std::array<Vec, 1>;
  static constexpr int kRows = !Norm::kCheap ? 1 : kRegisters / 8;

  static KGE_INLINE Vec difference(const Row& q, const Row& e) {
    const Vec x = q[0] - e[0];
    return x - round(x);
  }

  KGE_INLINE Vec add(Vec sum, const Row& q, const Row& e) const { return Norm::add(sum, difference(q, e)); }

  KGE_INLINE void backward(const Row& q, const Row& e, Vec weight, Vec score, Row& dq, Row& de) const {
    spread(q, e, Norm::slope(difference(q, e), weight, score), dq, de);
  }

  // Halfway around, the two ways' gradients cancel.
  static KGE_INLINE void spread(const Row& q, const Row& e, Vec dx, Row& dq, Row& de) {
    DistanceTerm<Vec, false, Norm>::spread(q, e, abs(difference(q, e)) == T{0.5} ? Vec{} : dx, dq, de);
  }
};

}  // namespace kge::KGE_TARGET
