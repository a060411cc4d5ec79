// -norm(q - e) and -norm(q - s e), over reals or complex moduli.
#pragma once

#include "../simd/norms.h"
#include "elementwise.h"

namespace kge::KGE_TARGET {

template <class Element, bool kScaled, class Norm>
struct DistanceTerm : Norm {
  using X = Element;
  using Sum = Vec;
  static constexpr int kQueryParts = kScaled ? 2 : 1, kCandidateParts = 1, kVectors = kTileVectors;
  static constexpr int kRows = !Norm::kCheap    ? 1
                               : kReals<X> == 1 ? (kRegisters == 32 ? 6 : 3)
                                                : kRegisters / 11;
  static constexpr bool kNeedsScores = !std::is_same_v<Norm, L1>;
  using Query = std::array<X, kQueryParts>;
  using Candidate = std::array<X, 1>;

  static KGE_INLINE X difference(const Query& q, const Candidate& e) {
    if constexpr (kScaled) return fma(q[1], -e[0], q[0]);
    return q[0] - e[0];
  }

  KGE_INLINE Vec add(Vec sum, const Query& q, const Candidate& e) const {
    // This difference is a multiply-add, which leaves the adders free for the sum.
    if constexpr (kScaled && kReals<X> == 1 && std::is_same_v<Norm, L1>) return sum + abs(difference(q, e));
    return Norm::add(sum, difference(q, e));
  }
  KGE_INLINE Vec total(Vec sum) const { return sum; }

  KGE_INLINE void backward(const Query& q, const Candidate& e, Vec weight, Vec score, Query& dq,
                           Candidate& de) const {
    spread(q, e, Norm::slope(difference(q, e), weight, score), dq, de);
  }

  // From the gradient of the difference to those of its parts.
  static KGE_INLINE void spread(const Query& q, const Candidate& e, X dx, Query& dq, Candidate& de) {
    dq[0] = dq[0] + dx;
    if constexpr (kScaled) {
      dq[1] = fma(-dx, conj(e[0]), dq[1]);
      de[0] = fma(-dx, conj(q[1]), de[0]);
    } else {
      de[0] = de[0] - dx;
    }
  }
};

template <class X, bool kScaled, class Norm>
using Distance = Elementwise<DistanceTerm<X, kScaled, Norm>>;

// The largest element's gradient is shared among its ties, which takes a whole pair to count.
template <class Term>
class LargestDistance final : public Elementwise<Term> {
  using X = typename Term::X;
  using Query = typename Term::Query;
  using Candidate = typename Term::Candidate;

 public:
  using Elementwise<Term>::Elementwise;

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    const auto query = [&](auto at, const T* row) KGE_LAMBDA { return this->template parts<Query>(at, row); };
    norm_backward<X>(
        Largest{}, this->reals_, splat(g),
        [&](auto at) KGE_LAMBDA { return this->term_.difference(query(at, q), {at.load(e)}); },
        [&](auto at, X dx) KGE_LAMBDA {
          Query query_grad = query(at, dq);
          Candidate candidate_grad{at.load(de)};
          this->term_.spread(query(at, q), {at.load(e)}, dx, query_grad, candidate_grad);
          this->put(at, dq, query_grad);
          this->put(at, de, candidate_grad);
        });
  }

  TileTraits traits() const override { return {}; }
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    Form::backward_tile(tile, grads);
  }
};

}  // namespace kge::KGE_TARGET
