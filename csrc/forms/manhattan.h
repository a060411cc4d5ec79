// The L1 distance in two instructions an element, not three: |q - e| = 2 max(q, e) - q - e = q + e - 2 min(q,
// e). Even positions take the first identity and odd ones the second, so that an offset common to all
// elements cancels at once and never builds up in the sums.
#pragma once

#include "expansion.h"

namespace kge::KGE_TARGET {

// Two neighbouring positions travel as one complex number.
struct ExtremesTerm {
  using X = Complex;
  using Sum = Vec;
  using Query = std::array<Complex, 1>;
  static constexpr int kQueryParts = 1, kCandidateParts = 1, kRows = kRegisters == 32 ? 6 : 3, kVectors = 2;

  KGE_INLINE Vec add(Vec sum, const Query& q, const Query& e) const {
    // Processors differ in whether max and min run on their adders or their multipliers. Zen 5 has them on
    // the adders, so with AVX-512 both sums are multiply-adds; otherwise the sums take one unit each.
    const Vec high = max(q[0].re, e[0].re), low = min(q[0].im, e[0].im), span = fma(low, splat(-1), high);
    return kVectorBytes == 64 ? fma(span, splat(1), sum) : sum + span;
  }
  KGE_INLINE Vec total(Vec sum) const { return sum; }
  KGE_INLINE Vec finish(Vec sum) const { return sum; }
};

class Manhattan final : public Distance<Vec, false, L1> {
 public:
  explicit Manhattan(int64_t d) : Elementwise({}, d), even_(d / 2 * 2) {}

  TileTraits traits() const override { return {.streams = true}; }

  void score_tile(const Tile& tile) override {
    if (tile.block.panels && watch_.is_new(tile.block)) sum_candidates(tile.block);
    tile.block.panels ? score_terms(ExtremesTerm{}, even_, tile) : stream(tile);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *extremes = tile.scores[i], *alternating = candidates_[0],
              *sizes = candidates_[1];
      Totals own;
      along<Complex>(even_, [&](auto at) KGE_LAMBDA { own.add(at.load(q)); });
      own = {lane_sum(own.alternating), lane_sum(own.size)};
      score_expanded(*this, L1{}, tile, i, [&](int64_t c) KGE_LAMBDA {
        Vec sum = fma(splat(2), load(extremes + c), -(own.alternating + load(alternating + c)));
        if (even_ < reals_) sum += abs(q[even_] - load(candidates_[2] + c));
        return Expansion{sum, own.size + load(sizes + c)};
      });
    }
  }

 private:
  struct Totals {
    Vec alternating{}, size{};
    KGE_INLINE void add(Complex x) {
      alternating += x.re - x.im;
      size += abs(x.re) + abs(x.im);
    }
  };

  KGE_INLINE void keep(int64_t c, const Totals& totals, Vec last) const {
    store(candidates_[0] + c, totals.alternating);
    store(candidates_[1] + c, totals.size);
    store(candidates_[2] + c, last);
  }

  void sum_candidates(const Block& block) {
    candidates_ = buffer_.reserve(3, block.padded());
    for (int64_t c = 0; c < block.count; c += kPanel) {
      Totals totals[kTileVectors];
      const T* line = block.line(c, 0);
      for (int64_t j = 0; j < even_; j += 2, line += 2 * kPanel) {
        unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
          totals[n].add({load(line + n * kLanes), load(line + kPanel + n * kLanes)});
        });
      }
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        keep(c + n * kLanes, totals[n], even_ < reals_ ? load(line + n * kLanes) : Vec{});
      });
    }
  }

  void stream(const Tile& tile) {
    const T* q = tile.queries[0];
    candidates_ = buffer_.reserve(3, tile.block.padded());
    for (int64_t c = 0; c < tile.block.count; c += kLanes) {
      Totals totals;
      Vec sum{}, last{};
      stream_lines(tile.block, c, reals_, [&](int64_t j, Vec e) KGE_LAMBDA {
        if (j & 1) {
          sum = ExtremesTerm{}.add(sum, {Complex{splat(q[j - 1]), splat(q[j])}}, {Complex{last, e}});
          totals.add({last, e});
        }
        last = e;
      });
      store(tile.scores[0] + c, sum);
      keep(c, totals, last);
    }
  }

  const int64_t even_;
  BlockWatch watch_;
  Buffer buffer_;
  // Their alternating sums, sizes and odd last elements.
  Matrix candidates_;
};

}  // namespace kge::KGE_TARGET
