// L2 distances as matrix products: |q - e|^2 = |q|^2 + |e|^2 - 2 <q, e>.
#pragma once

#include "expansion.h"

namespace kge::KGE_TARGET {

// For a vector of candidates: does the close pairs' backward directly, and returns the others' weights w,
// such that the gradient of a pair's difference x is w x.
KGE_INLINE Vec far_weights(PairForm& direct, L2 norm, const Tile& tile, const TileGradients& grads, int64_t i,
                           int64_t c, Vec size) {
  const Vec scores = load(tile.scores[i] + c);
  Vec weights = norm.weight(load(grads.scores[i] + c), scores);
  const Expansion expansion{norm.power ? -scores : scores * scores, size};
  for_candidates(expansion.close_lanes(), c, tile.block.count, [&](int64_t k) {
    direct.backward(tile.queries[i], tile.block.rows[k], grads.scores[i][k], grads.queries[i],
                    grads.candidates[k]);
    weights = first_lanes(k - c + 1) & ~first_lanes(k - c) ? Vec{} : weights;
  });
  return first_lanes(tile.block.count - c) ? weights : Vec{};
}

// Query i's Expansions, from the dots that stand in place of its scores and the candidates' squared lengths.
struct Expander {
  KGE_INLINE Expander(const Tile& tile, int64_t i, int64_t d, const T* squares)
      : own(dot(tile.queries[i], tile.queries[i], d)), dots(tile.scores[i]), squares(squares) {}

  KGE_INLINE Expansion operator()(int64_t c) const {
    const Vec size = own + load(squares + c);
    return {fma(splat(-2), load(dots + c), size), size};
  }

  const Vec own;
  const T *dots, *squares;
};

class Euclidean final : public Distance<Vec, false, L2> {
 public:
  Euclidean(L2 norm, int64_t d) : Elementwise({norm}, d) {}

  TileTraits traits() const override { return {.streams = true, .backward_reads_scores = true}; }

  void score_tile(const Tile& tile) override {
    if (!tile.block.panels) {
      stream(tile);
    } else {
      if (watch_.is_new(tile.block)) sum_squares(tile.block);
      dot_tile(tile.queries, tile.count, reals_, tile.block, tile.scores);
    }
    for (int64_t i = 0; i < tile.count; ++i)
      score_expanded(*this, term_, tile, i, Expander(tile, i, reals_, squares_));
  }

  // dq = sum of w (q - e) and de = sum of w (e - q): two products, and each row times its total weight.
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    // These may round otherwise than the scores' squares, and so move a pair between two ways to one
    // gradient.
    const T* squares = candidate_dots(block, reals_, 0, row_squares_);
    T* of_candidates = totals_.zeros(1, block.padded()).data;
    for (int64_t i = 0; i < tile.count; ++i) {
      const Vec own = dot(tile.queries[i], tile.queries[i], reals_);
      Vec of_query{};
      for (int64_t c = 0; c < block.count; c += kLanes) {
        const Vec weights = far_weights(*this, term_, tile, grads, i, c, own + load(squares + c));
        of_query += weights;
        store(of_candidates + c, load(of_candidates + c) + weights);
        store(grads.scores[i] + c, -weights);
      }
      add_scaled(grads.queries[i], lane_sum(of_query), tile.queries[i], reals_);
    }
    dot_tile_backward(tile, grads, 0, reals_, grads.scores);
    for (int64_t c = 0; grads.want_candidates && c < block.count; ++c) {
      add_scaled(grads.candidates[c], splat(of_candidates[c]), block.rows[c], reals_);
    }
  }

 private:
  // In the order in which `stream` sums them.
  void sum_squares(const Block& block) {
    squares_ = square_buffer_.reserve(block.padded());
    for (int64_t c = 0; c < block.count; c += kPanel) {
      Vec sums[kTileVectors] = {};
      for (const T *line = block.line(c, 0), *end = line + reals_ * kPanel; line < end; line += kPanel)
        unroll<kTileVectors>([&](auto n)
                                 KGE_LAMBDA { sums[n] = add_square(sums[n], load(line + n * kLanes)); });
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA { store(squares_ + c + n * kLanes, sums[n]); });
    }
  }

  void stream(const Tile& tile) {
    const T* q = tile.queries[0];
    squares_ = square_buffer_.reserve(tile.block.padded());
    for (int64_t c = 0; c < tile.block.count; c += kLanes) {
      Vec sum{}, square{};
      stream_lines(tile.block, c, reals_, [&](int64_t j, Vec e) KGE_LAMBDA {
        sum = fma(splat(q[j]), e, sum);
        square = add_square(square, e);
      });
      store(tile.scores[0] + c, sum);
      store(squares_ + c, square);
    }
  }

  BlockWatch watch_;
  Buffer square_buffer_, row_squares_, totals_;
  T* squares_ = nullptr;
};

// |q - s e|^2 = |q|^2 + <|s|^2, |e|^2> - 2 <q conj(s), e>: half the multiply-adds of the complex product.
class ComplexScaling {
 public:
  explicit ComplexScaling(int64_t reals) : reals_(reals) {}

  // The two products: q conj(s) with e into the tile's scores, and |s|^2 with |e|^2.
  struct Products {
    Tile turned, sizes;
  };
  Products products(const Tile& tile) {
    if (watch_.is_new(tile.block)) square_moduli(tile.block);
    const Matrix turned = turned_.reserve(tile.count, reals_),
                 scales = scales_.reserve(tile.count, reals_ / 2);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *s = q + reals_;
      along<Complex>(reals_, [&](auto at) KGE_LAMBDA {
        at.store(turned[i], at.load(q) * conj(at.load(s)));
        const Vec squares = add_square(Vec{}, at.load(s));
        store(scales[i] + at.at / 2, shuffle<InRowOrder>(squares, squares));
      });
    }
    return {{turned, tile.count, tile.block, tile.scores},
            {scales, tile.count, moduli_, sizes_.reserve(tile.count, tile.block.padded())}};
  }

 private:
  void square_moduli(const Block& block) {
    moduli_ = {block.first,  block.count, reals_ / 2, {}, moduli_buffer_.reserve(block.padded() * reals_ / 2),
               block.version};
    for (int64_t c = 0; c < block.padded(); c += kLanes) {
      for (int64_t j = 0; j < reals_ / 2; ++j) {
        store(moduli_.line(c, j),
              add_square(Vec{}, Complex{load(block.line(c, 2 * j)), load(block.line(c, 2 * j + 1))}));
      }
    }
  }

  // Undoes the order in which Lanes loads complex numbers.
  struct InRowOrder {
    static constexpr int from(int j) { return j < kLanes / 2 ? 2 * j : 2 * j - kLanes + 1; }
  };

  const int64_t reals_;
  BlockWatch watch_;
  Block moduli_;
  Buffer moduli_buffer_, turned_, scales_, sizes_;
};

class ScaledComplexEuclidean final : public Distance<Complex, true, L2> {
 public:
  ScaledComplexEuclidean(L2 norm, int64_t reals) : Elementwise({norm}, reals), scaling_(reals) {}

  void score_tile(const Tile& tile) override {
    const ComplexScaling::Products x = scaling_.products(tile);
    dot_tile(x.turned.queries, tile.count, reals_, tile.block, tile.scores);
    dot_tile(x.sizes.queries, tile.count, reals_ / 2, x.sizes.block, x.sizes.scores);
    for (int64_t i = 0; i < tile.count; ++i)
      score_expanded(*this, term_, tile, i, Expander(tile, i, reals_, x.sizes.scores[i]));
  }

 private:
  ComplexScaling scaling_;
};

}  // namespace kge::KGE_TARGET
