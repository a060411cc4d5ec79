// L2 distances as matrix products: |q - e|^2 = |q|^2 + |e|^2 - 2 <q, e>.
#pragma once

#include "expansion.h"

namespace kge::KGE_TARGET {

// For a vector of candidates: does the close pairs' backward directly, and returns the others' weights w,
// such that the gradient of a pair's difference x is w x.
KGE_INLINE Vec far_weights(Form& direct, L2 norm, const Tile& tile, const TileGradients& grads, int64_t i,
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
  Euclidean(L2 norm, int64_t d) : Elementwise({norm}, d), rough_(d) {}

  // In the order in which `stream` sums.
  void prepare(const Block& block) override {
    T* squares = square_buffer_.reserve(block.padded());
    for (int64_t c = 0; c < block.count; c += kPanel) {
      Vec sums[kTileVectors] = {};
      for (const T *line = block.line(c, 0), *end = line + reals_ * kPanel; line < end; line += kPanel)
        unroll<kTileVectors>([&](auto n)
                                 KGE_LAMBDA { sums[n] = add_square(sums[n], load(line + n * kLanes)); });
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA { store(squares + c + n * kLanes, sums[n]); });
    }
    squares_ = squares;
  }

  // These sums may round otherwise, and so move a pair between two ways to the same gradient.
  bool prepare_backward(const Block& block) override {
    squares_ = candidate_dots(block, reals_, 0, square_buffer_);
    return true;
  }

  void score_tile(const Tile& tile) override {
    tile.block.panels ? dot_tile(tile.queries, tile.count, reals_, tile.block, tile.scores) : stream(tile);
    for (int64_t i = 0; i < tile.count; ++i)
      score_expanded(*this, term_, tile, i, Expander(tile, i, reals_, squares_));
  }

  bool streams() const override { return true; }

  Estimated estimated() const override { return estimated_by(rough_, term_); }
  void prepare_estimates(const Block& block) override { rough_.prepare(block); }

  void estimate_tile(const Tile& tile, T* margins) override {
    rough_.dots(tile, tile.scores, margins);
    for (int64_t i = 0; i < tile.count; ++i) {
      const Expander expand(tile, i, reals_, squares_);
      margins[i] = 2 * margins[i] + rounding(0) * (expand.own[0] + rough_.length * rough_.length);
      estimate_expanded(tile, i, margins[i], expand);
    }
  }

  // dq = sum of w (q - e) and de = sum of w (e - q): two products, and each row times its total weight.
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    T* of_candidates = totals_.zeros(1, block.padded()).data;
    for (int64_t i = 0; i < tile.count; ++i) {
      const Vec own = dot(tile.queries[i], tile.queries[i], reals_);
      Vec of_query{};
      for (int64_t c = 0; c < block.count; c += kLanes) {
        const Vec weights = far_weights(*this, term_, tile, grads, i, c, own + load(squares_ + c));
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
  void stream(const Tile& tile) {
    const T* q = tile.queries[0];
    T* squares = square_buffer_.reserve(tile.block.padded());
    for (int64_t c = 0; c < tile.block.count; c += kLanes) {
      Vec sum{}, square{};
      stream_lines(tile.block, c, reals_, [&](int64_t j, Vec e) KGE_LAMBDA {
        sum = fma(splat(q[j]), e, sum);
        square = add_square(square, e);
      });
      store(tile.scores[0] + c, sum);
      store(squares + c, square);
    }
    squares_ = squares;
  }

  RoughSums<Line> rough_;
  Buffer square_buffer_, totals_;
  const T* squares_ = nullptr;
};

// |q - s e|^2 = |q|^2 + <|s|^2, |e|^2> - 2 <q conj(s), e>: half the multiply-adds of the complex product.
class ScaledComplexEuclidean final : public Distance<Complex, true, L2> {
 public:
  ScaledComplexEuclidean(L2 norm, int64_t reals) : Elementwise({norm}, reals) {}

  void prepare(const Block& block) override {
    moduli_ = {block.first, block.count, reals_ / 2, {}, moduli_buffer_.reserve(block.padded() * reals_ / 2)};
    for (int64_t c = 0; c < block.padded(); c += kLanes) {
      for (int64_t j = 0; j < reals_ / 2; ++j) {
        store(moduli_.line(c, j),
              add_square(Vec{}, Complex{load(block.line(c, 2 * j)), load(block.line(c, 2 * j + 1))}));
      }
    }
  }

  void score_tile(const Tile& tile) override {
    const Factors x = factors(tile);
    dot_tile(x.turned, tile.count, reals_, tile.block, tile.scores);
    dot_tile(x.scales, tile.count, reals_ / 2, moduli_, x.sizes);
    for (int64_t i = 0; i < tile.count; ++i)
      score_expanded(*this, term_, tile, i, Expander(tile, i, reals_, x.sizes[i]));
  }

  Estimated estimated() const override {
    return rough_.offers() == Estimated::kNothing ? Estimated::kNothing : estimated_by(rough_sizes_, term_);
  }

  void prepare_estimates(const Block& block) override {
    rough_.prepare(block);
    rough_sizes_.prepare(moduli_);
  }

  void estimate_tile(const Tile& tile, T* margins) override {
    const Factors x = factors(tile);
    T of_sizes[kRoughRows];
    rough_.dots({x.turned, tile.count, tile.block, {}}, tile.scores, margins);
    rough_sizes_.dots({x.scales, tile.count, moduli_, {}}, x.sizes, of_sizes);
    for (int64_t i = 0; i < tile.count; ++i) {
      const Expander expand(tile, i, reals_, x.sizes[i]);
      // A size also moves the limit of closeness, by an eighth as much.
      margins[i] = 2 * margins[i] + T{1.125} * of_sizes[i] + rounding(0) * expand.own[0];
      estimate_expanded(tile, i, margins[i], expand);
    }
  }

 private:
  // q conj(s) and |s|^2 of a tile's queries, and room for the products with the latter.
  struct Factors {
    Matrix turned, scales, sizes;
  };
  Factors factors(const Tile& tile) {
    const Factors x{turned_.reserve(tile.count, reals_),
                    scales_.reserve(tile.count, round_up(reals_ / 2, kLanes)),
                    sizes_.reserve(tile.count, tile.block.padded())};
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *s = q + reals_;
      along<Complex>(reals_, [&](auto at) KGE_LAMBDA {
        at.store(x.turned[i], at.load(q) * conj(at.load(s)));
        const Vec squares = add_square(Vec{}, at.load(s));
        store(x.scales[i] + at.at / 2, shuffle<InRowOrder>(squares, squares));
      });
    }
    return x;
  }

  // Undoes the order in which Lanes loads complex numbers.
  struct InRowOrder {
    static constexpr int from(int j) { return j < kLanes / 2 ? 2 * j : 2 * j - kLanes + 1; }
  };

  RoughSums<Line> rough_{reals_}, rough_sizes_{reals_ / 2};
  Block moduli_;
  Buffer moduli_buffer_, turned_, scales_, sizes_;
};

}  // namespace kge::KGE_TARGET
