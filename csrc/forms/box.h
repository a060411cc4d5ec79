// BoxE's -norm of the distances from the point q + e, or its tanh, to a box. A query is (q, low, high).
// With w = high - low + 1, a distance grows by 1 / w from the centre to the box's edge, and by w beyond it.
#pragma once

#include "distance.h"

namespace kge::KGE_TARGET {

template <class Norm>
struct BoxTerm : DistanceTerm<Vec, false, Norm> {
  using Query = std::array<Vec, 3>;
  using Candidate = std::array<Vec, 1>;
  static constexpr int kQueryParts = 3, kRows = 1;
  // Not a template parameter: the branch is always predicted, and spares the build half of these kernels.
  bool squashed;

  struct Place {
    Vec point, from_centre, outside, steep, gentle;
  };

  KGE_INLINE Place locate(const Query& q, const Candidate& e) const {
    const Vec sum = q[0] + e[0], point = squashed ? tanh(sum) : sum, steep = (q[2] - q[1]) + 1;
    const Vec outside = max(Vec{}, max(point - q[2], q[1] - point));
    return {point, point - T{0.5} * (q[1] + q[2]), outside, steep, 1 / steep};
  }

  KGE_INLINE Vec difference(const Query& q, const Candidate& e) const {
    const Place x = locate(q, e);
    return fma(x.outside, x.steep - x.gentle, abs(x.from_centre) * x.gentle);
  }

  KGE_INLINE Vec add(Vec sum, const Query& q, const Candidate& e) const {
    return Norm::add(sum, difference(q, e));
  }

  KGE_INLINE void backward(const Query& q, const Candidate& e, Vec weight, Vec score, Query& dq,
                           Candidate& de) const {
    spread(q, e, Norm::slope(difference(q, e), weight, score), dq, de);
  }

  KGE_INLINE void spread(const Query& q, const Candidate& e, Vec dx, Query& dq, Candidate& de) const {
    const Place x = locate(q, e);
    const Vec square = x.gentle * x.gentle;
    const Vec on_point = direction(x.from_centre, dx * (x.outside > 0 ? x.steep : x.gentle));
    const Vec on_width =
        dx * (x.outside > 0 ? fma(splat(0.5), square - x.steep, x.outside) : -abs(x.from_centre) * square);
    const Vec on_sum = squashed ? on_point * fma(-x.point, x.point, splat(1)) : on_point;
    dq[0] += on_sum;
    dq[1] += fma(splat(-0.5), on_point, -on_width);
    dq[2] += fma(splat(-0.5), on_point, on_width);
    de[0] += on_sum;
  }
};

}  // namespace kge::KGE_TARGET
