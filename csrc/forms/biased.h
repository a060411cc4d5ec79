// Biases around any form: the last element of a query, of a candidate, or of both.
#pragma once

#include "form.h"

namespace kge::KGE_TARGET {

struct Biases {
  Biases(const FormSpec& spec, int64_t query_width, int64_t candidate_width)
      : q(spec.query_bias ? query_width - 1 : -1), e(spec.candidate_bias ? candidate_width - 1 : -1) {}

  bool any() const { return q >= 0 || e >= 0; }
  T of_query(const T* row) const { return q < 0 ? 0 : row[q]; }

  // The tile's scores = plain + biases
  void add(const Tile& tile, Matrix plain) const {
    const Block block = tile.block;
    const int64_t column = e;
    for (int64_t i = 0; i < tile.count; ++i) {
      const T own = of_query(tile.queries[i]), *from = plain[i];
      T* to = tile.scores[i];
      for (int64_t c = 0; c < block.count; c += kLanes)
        store(to + c, load(from + c) + (column < 0 ? Vec{} : load(block.line(c, column))) + own);
    }
  }

  // Their columns, or -1.
  const int64_t q, e;
};

class BiasedPairs final : public PairForm {
 public:
  BiasedPairs(std::unique_ptr<PairForm> inner, Biases biases) : inner_(std::move(inner)), biases_(biases) {}

  T score(const T* q, const T* e) override {
    return inner_->score(q, e) + (biases_.e < 0 ? 0 : e[biases_.e]) + biases_.of_query(q);
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    inner_->backward(q, e, g, dq, de);
    add_gradients(g, dq, de);
  }

  void backward_run(const PairRun& run) override {
    inner_->backward_run(run);
    for (int64_t n = 0; n < run.count; ++n) add_gradients(run.pairs[n].g, run.dq(n), run.de);
  }

 private:
  void add_gradients(T g, T* dq, T* de) const {
    if (biases_.q >= 0) dq[biases_.q] += g;
    if (biases_.e >= 0) de[biases_.e] += g;
  }

  const std::unique_ptr<PairForm> inner_;
  const Biases biases_;
};

class BiasedTiles final : public TileForm {
 public:
  BiasedTiles(std::unique_ptr<TileForm> inner, Biases biases) : inner_(std::move(inner)), biases_(biases) {}

  TileTraits traits() const override {
    return {.reads_rows = inner_traits_.reads_rows,
            .streams = inner_traits_.streams && biases_.e < 0,
            .state_rows = inner_traits_.state_rows + inner_traits_.backward_reads_scores};
  }

  void score_tile(const Tile& tile) override {
    const Tile plain = inner_tile(tile);
    inner_->score_tile(plain);
    biases_.add(tile, plain.scores);
  }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const int64_t count = tile.block.count;
    T* sums = sums_.zeros(1, count).data;
    for (int64_t i = 0; i < tile.count; ++i) {
      if (biases_.q >= 0) grads.queries[i][biases_.q] += total(grads.scores[i], count);
      if (biases_.e >= 0) add_row(sums, grads.scores[i], count);
    }
    for (int64_t c = 0; biases_.e >= 0 && c < count; ++c) grads.candidates[c][biases_.e] += sums[c];
    inner_->backward_tile(inner_tile(tile), grads);
  }

 private:
  // Where the inner form's backward reads its own scores, they are the last row of each query's state. No
  // such form has more than one row of its own, so those stay evenly spaced.
  Tile inner_tile(const Tile& tile) const {
    if (!inner_traits_.backward_reads_scores) return tile;
    const int64_t rows = inner_traits_.state_rows, stride = (rows + 1) * tile.state.stride;
    return {tile.queries, tile.count, tile.block, {tile.state[rows], stride}, {tile.state.data, stride}};
  }

  const std::unique_ptr<TileForm> inner_;
  const TileTraits inner_traits_ = inner_->traits();
  const Biases biases_;
  Buffer sums_;
};

}  // namespace kge::KGE_TARGET
