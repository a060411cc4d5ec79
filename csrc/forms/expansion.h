// Distances from an expansion that is cheaper than the differences. It cancels where q is close to e, so
// those pairs are computed directly. Which pairs they are depends on the two rows alone, so equal rows still
// tie.
#pragma once

#include "distance.h"
#include "products.h"

namespace kge::KGE_TARGET {

// A norm's sum, and the size of the terms that it was made from.
struct Expansion {
  Vec sum, size;

  // Elsewhere the cancellation costs at most three bits. NaN counts as close, and so does overflow.
  KGE_INLINE uint32_t close_lanes() const { return lanes_not_below(T{0.125} * size, sum); }
};

// Writes query i's scores from expand(c), the Expansion of a vector of candidates.
template <class Norm, class F>
KGE_INLINE void score_expanded(PairForm& direct, Norm norm, const Tile& tile, int64_t i, const F& expand) {
  T* scores = tile.scores[i];
  for (int64_t c = 0, count = tile.block.count; c < count; c += kLanes) {
    const Expansion expansion = expand(c);
    store(scores + c, norm.finish(expansion.sum));
    for_candidates(expansion.close_lanes(), c, count,
                   [&](int64_t k) { scores[k] = direct.score(tile.queries[i], tile.block.row(k)); });
  }
}

}  // namespace kge::KGE_TARGET
