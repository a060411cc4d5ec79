// Distances from an expansion that is cheaper than the differences. It cancels where q is close to e, so
// those pairs are computed directly. Which pairs they are depends on the two rows alone, so equal rows still
// tie.
#pragma once

#include "distance.h"
#include "rough.h"

namespace kge::KGE_TARGET {

// A norm's sum, and the size of the terms that it was made from.
struct Expansion {
  Vec sum, size;

  // Elsewhere the cancellation costs at most three bits. NaN counts as close, and so does overflow.
  KGE_INLINE uint32_t close_lanes() const { return lanes_not_below(T{0.125} * size, sum); }
};

// Writes query i's scores from expand(c), the Expansion of a vector of candidates.
template <class Norm, class F>
KGE_INLINE void score_expanded(Form& direct, Norm norm, const Tile& tile, int64_t i, const F& expand) {
  T* scores = tile.scores[i];
  for (int64_t c = 0, count = tile.block.count; c < count; c += kLanes) {
    const Expansion expansion = expand(c);
    store(scores + c, norm.finish(expansion.sum));
    for_candidates(expansion.close_lanes(), c, count,
                   [&](int64_t k) { scores[k] = direct.score(tile.queries[i], tile.block.row(k)); });
  }
}

inline Estimated estimated_by(const RoughSums<Line>& dots, L2 norm) {
  return dots.offers(norm.power ? Estimated::kScore : Estimated::kSquare);
}

// The same for estimates, from Expansions whose sums are within the margin. Pairs that may be close have
// none.
template <class F>
KGE_INLINE void estimate_expanded(const Tile& tile, int64_t i, T margin, const F& expand) {
  T* estimates = tile.scores[i];
  for (int64_t c = 0, count = tile.block.count; c < count; c += kLanes) {
    const Expansion expansion = expand(c);
    const Vec least = fma(splat(0.125), expansion.size, splat(margin));
    store(estimates + c, expansion.sum > least ? -expansion.sum : splat(kNaN));
  }
}

}  // namespace kge::KGE_TARGET
