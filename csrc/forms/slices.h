// NTN's form: sum over k slices of u_k act(<q_k, e> + b_k). A query is (q_1 ... q_k, b, u).
#pragma once

#include "../simd/activations.h"
#include "products.h"

namespace kge::KGE_TARGET {

// The scores of the panel of candidates from c on, whose dots these are.
template <class F>
KGE_INLINE void sum_slices(const Tile& tile, int64_t k, int64_t d, int64_t c, Matrix dots, const F& act) {
  T* row = dots.data;
  for (int64_t i = 0; i < tile.count; ++i) {
    const T *b = tile.queries[i] + k * d, *u = b + k;
    Vec sums[kTileVectors] = {};
    for (int64_t s = 0; s < k; ++s, row += dots.stride) {
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        sums[n] = fma(splat(u[s]), act(load(row + n * kLanes) + b[s], row + n * kLanes), sums[n]);
      });
    }
    T* scores = tile.scores[i] + c;
    unroll<kTileVectors>([&](auto n) KGE_LAMBDA { store(scores + n * kLanes, sums[n]); });
  }
}

template <class Activation>
class Slices final : public Form {
 public:
  Slices(Activation activation, int64_t k, int64_t d)
      : act_(activation), k_(k), d_(d), b_(k * d), u_(b_ + k) {}

  T score(const T* q, const T* e) override {
    Vec sum{};
    along(k_, [&](auto at) KGE_LAMBDA { sum = fma(at.load(q + u_), act_(inputs(at, q, e)), sum); });
    return lane_sum(sum)[0];
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    along(k_, [&](auto at) KGE_LAMBDA {
      const Vec x = inputs(at, q, e), y = act_(x), dx = g * at.load(q + u_) * act_.slope(x, y);
      at.add(dq + u_, g * y);
      at.add(dq + b_, dx);
      in_groups(at.count, [&](int first, auto N) KGE_LAMBDA {
        const int64_t offset = (at.at + first) * d_, d = d_;
        Vec factors[N];
        unroll<N>([&](auto s) KGE_LAMBDA { factors[s] = splat(dx[first + s]); });
        along(d, [&](auto j) KGE_LAMBDA {
          const Vec element = j.load(e);
          Vec sum = j.load(de);
          unroll<N>([&](auto s) KGE_LAMBDA {
            sum = fma(factors[s], j.load(q + offset + s * d), sum);
            j.store(dq + offset + s * d, fma(factors[s], element, j.load(dq + offset + s * d)));
          });
          j.store(de, sum);
        });
      });
    });
  }

  void score_tile(const Tile& tile) override {
    const Block& block = tile.block;
    // Row i k + s holds slice s of query i. The product's rows are whichever there are more of.
    const Matrix dots = tile.state;
    if (!block.panels) {
      // Or the rest of the last panel would hold whatever was there.
      std::fill_n(dots.data, tile.count * k_ * dots.stride, T{0});
      for (int64_t i = 0; i < tile.count; ++i)
        dot_rows({tile.queries[i], d_}, k_, d_, block, dots.from_row(i * k_));
    } else if (tile.count < k_) {
      for (int64_t i = 0; i < tile.count; ++i)
        dot_tile({tile.queries[i], d_}, k_, d_, block, dots.from_row(i * k_));
    } else {
      for (int64_t s = 0; s < k_; ++s)
        dot_tile(tile.queries.from_column(s * d_), tile.count, d_, block, {dots[s], dots.stride * k_});
    }
    for (int64_t c = 0; c < block.count; c += kPanel) {
      sum_slices(tile, k_, d_, c, dots.from_column(c), [&](Vec x, T* kept) KGE_LAMBDA {
        const Vec y = act_(x);
        store(kept, kKeepsValues ? y : x);
        return y;
      });
    }
  }

  TileTraits traits() const override {
    return {.reads_rows = false, .takes_rows_alone = true, .state_rows = k_};
  }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    for (int64_t i = 0; i < tile.count; ++i) {
      const T* g = grads.scores[i];
      for (int64_t s = 0; s < k_; ++s) {
        const T u = tile.queries[i][u_ + s];
        T* dots = tile.state[i * k_ + s];
        Vec db{}, du{};
        for (int64_t c = 0; c < tile.block.count; c += kLanes) {
          const Vec x = load(dots + c), y = kKeepsValues ? x : act_(x),
                    dx = load(g + c) * u * act_.slope(x, y);
          du = fma(load(g + c), y, du);
          db += dx;
          store(dots + c, dx);
        }
        grads.queries[i][b_ + s] += lane_sum(db)[0];
        grads.queries[i][u_ + s] += lane_sum(du)[0];
      }
    }
    // With all slices as evenly spaced rows, the two products pass over the candidates once.
    const int64_t rows = tile.count * k_;
    TileGradients own = grads;
    Matrix slices{tile.queries[0], d_};
    own.queries = {grads.queries[0], d_};
    if (tile.count > 1) slices = slices_.reserve(rows, d_), own.queries = slice_grads_.zeros(rows, d_);
    for (int64_t n = 0; tile.count > 1 && n < rows; ++n)
      copy_row(slices[n], tile.queries[n / k_] + n % k_ * d_, d_);
    dot_tile_backward({slices, rows, tile.block, {}}, own, 0, d_, tile.state);
    for (int64_t n = 0; tile.count > 1 && n < rows; ++n)
      add_row(grads.queries[n / k_] + n % k_ * d_, own.queries[n], d_);
  }

 private:
  // score_tile leaves the activations in place of the dots where they tell the slope, and else their inputs.
  static constexpr bool kKeepsValues =
      std::is_same_v<Activation, Tanh> || std::is_same_v<Activation, Sigmoid>;

  // A few slices share each load of e.
  template <class F>
  static KGE_INLINE void in_groups(int count, const F& f) {
    int first = 0;
    constexpr int kGroup = std::min(4, kLanes);
    for (; first + kGroup <= count; first += kGroup) f(first, std::integral_constant<int, kGroup>());
    for (; first < count; ++first) f(first, std::integral_constant<int, 1>());
  }

  // <q_s, e> + b_s, with one slice in each lane.
  template <class At>
  KGE_INLINE Vec inputs(At at, const T* q, const T* e) const {
    Vec dots{};
    in_groups(at.count, [&](int first, auto N) KGE_LAMBDA {
      const T* rows = q + (at.at + first) * d_;
      Vec sums[N] = {};
      along(d_, [&](auto j) KGE_LAMBDA {
        unroll<N>([&](auto s) KGE_LAMBDA { sums[s] = fma(j.load(rows + s * d_), j.load(e), sums[s]); });
      });
      unroll<N>([&](auto s) KGE_LAMBDA { dots = first_lanes(first + s) ? dots : lane_sum(sums[s]); });
    });
    return dots + at.load(q + b_);
  }

  const Activation act_;
  const int64_t k_, d_, b_, u_;
  Buffer slices_, slice_grads_;
};

}  // namespace kge::KGE_TARGET
