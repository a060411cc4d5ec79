// ConvKB's form: sum over filters f and positions j of W_fj relu(a_f x_j + b_f y_j + bias_f + c_f e_j).
// A query is (x, y), and a row of the weights (W_f, a_f, b_f, c_f, bias_f).
#pragma once

#include "form.h"

namespace kge::KGE_TARGET {

class Filters final : public Form {
 public:
  Filters(const Table& weights, int64_t d)
      : filters_(weights.rows), d_(d), weights_(view_rows(weights, {}, 0, weights.rows, weight_buffer_)) {}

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
    const int64_t d = d_;
    for (int64_t f = 0; f < filters_; ++f) {
      const T* w = weights_[f];
      T* dw = weight_grad_[f];
      const Vec a = splat(w[d]), b = splat(w[d + 1]), c = splat(w[d + 2]), bias = splat(w[d + 3]);
      Vec da{}, db{}, dc{}, dbias{};
      along(d, [&](auto at) KGE_LAMBDA {
        const Vec x = at.load(q), y = at.load(q + d), z = at.load(e);
        const Vec input = fma(c, z, fma(b, y, fma(a, x, bias)));
        const Vec through = input <= 0 ? Vec{} : g * at.load(w);
        at.store(dw, fma(splat(g), max(Vec{}, input), at.load(dw)));
        at.store(dq, fma(through, a, at.load(dq)));
        at.store(dq + d, fma(through, b, at.load(dq + d)));
        at.store(de, fma(through, c, at.load(de)));
        da = fma(through, x, da), db = fma(through, y, db), dc = fma(through, z, dc), dbias += through;
      });
      dw[d] += lane_sum(da)[0], dw[d + 1] += lane_sum(db)[0];
      dw[d + 2] += lane_sum(dc)[0], dw[d + 3] += lane_sum(dbias)[0];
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
        for (int64_t j = 0; j < d_; ++j) {
          const T *line = tile.block.line(c, j), *w = weights_.data, *known = offsets.data + j;
          Vec sums[kTileVectors] = {};
          for (int64_t f = 0; f < filters_; ++f, w += weights_.stride, known += offsets.stride) {
            unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
              const Vec input = fma(splat(w[d_ + 2]), load(line + n * kLanes), splat(*known));
              sums[n] = fma(splat(w[j]), max(Vec{}, input), sums[n]);
            });
          }
          unroll<kTileVectors>([&](auto n) KGE_LAMBDA { totals[n] += sums[n]; });
        }
        unroll<kTileVectors>([&](auto n) KGE_LAMBDA { store(tile.scores[i] + c + n * kLanes, totals[n]); });
      }
    }
  }

  void set_weight_gradient(Matrix grad) override { weight_grad_ = grad; }

 private:
  KGE_INLINE Vec offset(const T* w, Vec x, Vec y) const {
    return fma(splat(w[d_ + 1]), y, fma(splat(w[d_]), x, splat(w[d_ + 3])));
  }

  const int64_t filters_, d_;
  Buffer weight_buffer_, offsets_;
  const Matrix weights_;
  Matrix weight_grad_;
};

}  // namespace kge::KGE_TARGET
