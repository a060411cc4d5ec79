// ConvKB's form: sum over filters f and positions j of W_fj relu(a_f x_j + b_f y_j + bias_f + c_f e_j).
// A query is (x, y), and a row of the weights (W_f, a_f, b_f, c_f, bias_f).
#pragma once

#include "form.h"

namespace kge::KGE_TARGET {

class Filters final : public Form {
 public:
  Filters(const Table& weights, Matrix weight_grad, int64_t d)
      : filters_(weights.rows),
        d_(d),
        weights_(view_rows(weights, {}, 0, weights.rows, weight_buffer_)),
        weight_grad_(weight_grad) {}

  T score(const T* q, const T* e) override {
    constexpr int kChains = 4;
    Vec sum{};
    along(d_, [&](auto at) KGE_LAMBDA {
      const Vec x = at.load(q), y = at.load(q + d_), z = at.load(e);
      Vec sums[kChains] = {};
      const auto add = [&](int64_t f, Vec& to) KGE_LAMBDA {
        const T* w = weights_.data + f * weights_.stride;
        to = fma(at.load(w), max(Vec{}, fma(splat(w[d_ + 2]), z, offset(w, x, y))), to);
      };
      int64_t f = 0;
      for (; f + kChains <= filters_; f += kChains)
        unroll<kChains>([&](auto n) KGE_LAMBDA { add(f + n, sums[n]); });
      for (; f < filters_; ++f) add(f, sums[0]);
      sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    });
    return lane_sum(sum)[0];
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    backward_query(q, {const_cast<T*>(e)}, 1, &g, dq, {de});
  }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    // So few candidates and their gradients stay in the first-level cache for all filters.
    const int64_t step = 2 * kLanes;
    for (int64_t c = 0; c < tile.block.count; c += step) {
      for (int64_t i = 0; i < tile.count; ++i) {
        backward_query(tile.queries[i], tile.block.rows.from_row(c), std::min(step, tile.block.count - c),
                       grads.scores[i] + c, grads.queries[i], grads.candidates.from_row(c));
      }
    }
  }

  void score_tile(const Tile& tile) override {
    const Matrix offsets = offsets_.reserve(filters_, d_);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T* q = tile.queries[i];
      for (int64_t f = 0; f < filters_; ++f) {
        along(d_, [&](auto at)
                      KGE_LAMBDA { at.store(offsets[f], offset(weights_[f], at.load(q), at.load(q + d_))); });
      }
      for (int64_t c = 0; c < tile.block.count; c += kPanel) {
        Vec totals[kTileVectors] = {};
        for (int64_t j = 0; j < d_; j += kPositions) {
          with_constant<kPositions>(std::min<int64_t>(kPositions, d_ - j), [&](auto J) KGE_LAMBDA {
            add_positions<J>(totals, tile.block.line(c, j), offsets.from_column(j), j);
          });
        }
        unroll<kTileVectors>([&](auto n) KGE_LAMBDA { store(tile.scores[i] + c + n * kLanes, totals[n]); });
      }
    }
  }

 private:
  // Enough for four sums at once, which hide the latency of a multiply-add.
  static constexpr int kPositions = 4 / kTileVectors;

  // Adds the terms of all filters at J positions from `first` on, for a panel of candidates.
  template <int J>
  KGE_INLINE void add_positions(Vec (&totals)[kTileVectors], const T* lines, Matrix offsets,
                                int64_t first) const {
    constexpr int N = kTileVectors;
    const T *w = weights_.data, *known = offsets.data;
    Vec sums[J * N] = {};
    // One step is so short that its speed would depend on where its instructions lie.
#pragma GCC unroll 4
    for (int64_t f = 0; f < filters_; ++f, w += weights_.stride, known += offsets.stride) {
      unroll<J * N>([&](auto k) KGE_LAMBDA {
        const Vec input = fma(splat(w[d_ + 2]), load(lines + k * kLanes), splat(known[k / N]));
        sums[k] = fma(splat(w[first + k / N]), max(Vec{}, input), sums[k]);
      });
    }
    unroll<J * N>([&](auto k) KGE_LAMBDA { totals[k % N] += sums[k]; });
  }

  void backward_query(const T* q, Matrix e, int64_t count, const T* g, T* dq, Matrix de) {
    constexpr int kAtOnce = kRegisters / 8;
    // Summing the filters on their own keeps the rounding error from growing with their number.
    T* own_dq = query_grad_.zeros(1, 2 * d_).data;
    const Matrix own_de = candidate_grads_.zeros(count, d_);
    int64_t f = 0;
    for (; f + kAtOnce <= filters_; f += kAtOnce)
      backward_filters<kAtOnce>(f, q, e, count, g, own_dq, own_de);
    for (; f < filters_; ++f) backward_filters<1>(f, q, e, count, g, own_dq, own_de);
    add_row(dq, own_dq, 2 * d_);
    for (int64_t c = 0; c < count; ++c) add_row(de[c], own_de[c], d_);
  }

  // All gradients but the candidates' follow from two sums over the candidates at which a unit is active: of
  // g, and of g e.
  template <int N>
  void backward_filters(int64_t first, const T* q, Matrix e, int64_t count, const T* g, T* dq, Matrix de) {
    const int64_t d = d_;
    Vec scalar_grads[N][4] = {};
    along(d, [&](auto at) KGE_LAMBDA {
      const Vec x = at.load(q), y = at.load(q + d);
      Vec known[N], factor[N], slope[N], of_g[N] = {}, of_ge[N] = {};
      unroll<N>([&](auto n) KGE_LAMBDA {
        const T* w = weights_[first + n];
        known[n] = offset(w, x, y);
        factor[n] = splat(w[d + 2]);
        slope[n] = factor[n] * at.load(w);
      });
      for (int64_t c = 0; c < count; ++c) {
        const Vec z = at.load(e.data + c * e.stride), weight = splat(g[c]);
        Vec dz{};
        unroll<N>([&](auto n) KGE_LAMBDA {
          const Vec passed = fma(factor[n], z, known[n]) <= 0 ? Vec{} : weight;
          of_g[n] += passed;
          of_ge[n] = fma(passed, z, of_ge[n]);
          dz = fma(passed, slope[n], dz);
        });
        at.add(de.data + c * de.stride, dz);
      }
      Vec dx{}, dy{};
      unroll<N>([&](auto n) KGE_LAMBDA {
        const T* w = weights_[first + n];
        const Vec through = at.load(w) * of_g[n];
        at.add(weight_grad_[first + n], fma(known[n], of_g[n], factor[n] * of_ge[n]));
        dx = fma(through, splat(w[d]), dx);
        dy = fma(through, splat(w[d + 1]), dy);
        Vec* to = scalar_grads[n];
        to[0] = fma(through, x, to[0]);
        to[1] = fma(through, y, to[1]);
        to[2] = fma(at.load(w), of_ge[n], to[2]);
        to[3] += through;
      });
      at.add(dq, dx);
      at.add(dq + d, dy);
    });
    for (int n = 0; n < N; ++n) {
      for (int i = 0; i < 4; ++i) weight_grad_[first + n][d + i] += lane_sum(scalar_grads[n][i])[0];
    }
  }
  KGE_INLINE Vec offset(const T* w, Vec x, Vec y) const {
    return fma(splat(w[d_ + 1]), y, fma(splat(w[d_]), x, splat(w[d_ + 3])));
  }

  const int64_t filters_, d_;
  Buffer weight_buffer_, offsets_, query_grad_, candidate_grads_;
  const Matrix weights_, weight_grad_;
};

}  // namespace kge::KGE_TARGET
