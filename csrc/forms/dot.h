// <q, e>, and scores that are given.
#pragma once

#include "products.h"
#include "runs.h"

namespace kge::KGE_TARGET {

class Dot final : public Form {
 public:
  explicit Dot(int64_t d) : d_(d) {}

  T score(const T* q, const T* e) override { return dot(q, e, d_)[0]; }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    along(d_, [&](auto at) KGE_LAMBDA {
      at.store(dq, fma(splat(g), at.load(e), at.load(dq)));
      at.store(de, fma(splat(g), at.load(q), at.load(de)));
    });
  }

  void backward_run(const PairRun& run) override {
    spread_run<Vec, 1, 1>(run, d_, [pairs = run.pairs](int64_t n) KGE_LAMBDA {
      return [g = splat(pairs[n].g)](const auto& q, const auto& e, auto& dq, auto& de) KGE_LAMBDA {
        dq[0] = fma(g, e[0], dq[0]);
        de[0] = fma(g, q[0], de[0]);
      };
    });
  }

  void score_tile(const Tile& tile) override {
    if (tile.block.panels) return dot_tile(tile.queries, tile.count, d_, tile.block, tile.scores);
    const T* q = tile.queries[0];
    for (int64_t c = 0; c < tile.block.count; c += kLanes) {
      Vec sum{};
      stream_lines(tile.block, c, d_, [&](int64_t j, Vec e) KGE_LAMBDA { sum = fma(splat(q[j]), e, sum); });
      store(tile.scores[0] + c, sum);
    }
  }

  TileTraits traits() const override { return {.reads_rows = false, .streams = true}; }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    dot_tile_backward(tile, grads, 0, d_, grads.scores);
  }

 private:
  const int64_t d_;
};

// A query holds its scores of all candidates, which have no rows.
class Given final : public TileForm {
 public:
  void score_tile(const Tile& tile) override {
    for (int64_t i = 0; i < tile.count; ++i) {
      copy_row(tile.scores[i], tile.queries[i] + tile.block.first, tile.block.count);
    }
  }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    for (int64_t i = 0; i < tile.count; ++i) {
      add_row(grads.queries[i] + tile.block.first, grads.scores[i], tile.block.count);
    }
  }
};

}  // namespace kge::KGE_TARGET
