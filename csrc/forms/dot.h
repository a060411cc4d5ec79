// <q, e>; biases around any form; and scores that are given.
#pragma once

#include "rough.h"
#include "runs.h"

namespace kge::KGE_TARGET {

class Dot final : public Form {
 public:
  explicit Dot(int64_t d) : d_(d), rough_(d) {}

  T score(const T* q, const T* e) override { return dot(q, e, d_)[0]; }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    along(d_, [&](auto at) KGE_LAMBDA {
      at.store(dq, fma(splat(g), at.load(e), at.load(dq)));
      at.store(de, fma(splat(g), at.load(q), at.load(de)));
    });
  }

  void backward_run(const Run& run) override {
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

  bool needs_rows() const override { return false; }
  bool streams() const override { return true; }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    dot_tile_backward(tile, grads, 0, d_, grads.scores);
  }

  Estimated estimated() const override { return rough_.offers(); }
  void prepare_estimates(const Block& block) override { rough_.prepare(block); }
  void estimate_tile(const Tile& tile, T* margins) override { rough_.dots(tile, tile.scores, margins); }

 private:
  const int64_t d_;
  RoughSums<Line> rough_;
};

// Adds the query's element at one column and the candidate's at another; -1 is none.
class Biased final : public Form {
 public:
  Biased(std::unique_ptr<Form> inner, int64_t query_column, int64_t candidate_column)
      : inner_(std::move(inner)), q_(query_column), e_(candidate_column) {}

  T score(const T* q, const T* e) override {
    return inner_->score(q, e) + (e_ < 0 ? 0 : e[e_]) + (q_ < 0 ? 0 : q[q_]);
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    inner_->backward(q, e, g, dq, de);
    if (q_ >= 0) dq[q_] += g;
    if (e_ >= 0) de[e_] += g;
  }

  void backward_run(const Run& run) override {
    inner_->backward_run(run);
    for (int64_t n = 0; n < run.count; ++n) {
      if (q_ >= 0) run.dq(n)[q_] += run.pairs[n].g;
      if (e_ >= 0) run.de[e_] += run.pairs[n].g;
    }
  }

  void prepare(const Block& block) override { inner_->prepare(block); }

  void score_tile(const Tile& tile) override {
    // The inner form's backward needs its own scores.
    plain_ = needs_scores() ? buffer_.reserve(tile.count, tile.block.padded()) : tile.scores;
    inner_->score_tile({tile.queries, tile.count, tile.block, plain_});
    add_biases(tile, plain_);
  }

  bool needs_rows() const override { return inner_->needs_rows(); }
  bool streams() const override { return e_ < 0 && inner_->streams(); }
  bool needs_own_scoring() const override { return inner_->needs_scores(); }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const int64_t count = tile.block.count;
    T* sums = sums_.zeros(1, count).data;
    for (int64_t i = 0; i < tile.count; ++i) {
      if (q_ >= 0) grads.queries[i][q_] += total(grads.scores[i], count);
      if (e_ >= 0) add_row(sums, grads.scores[i], count);
    }
    for (int64_t c = 0; e_ >= 0 && c < count; ++c) grads.candidates[c][e_] += sums[c];
    inner_->backward_tile({tile.queries, tile.count, tile.block, plain_}, grads);
  }

  Estimated estimated() const override {
    return inner_->estimated() == Estimated::kScore ? Estimated::kScore : Estimated::kNothing;
  }

  void prepare_estimates(const Block& block) override {
    inner_->prepare_estimates(block);
    Vec largest{};
    for (int64_t c = 0; e_ >= 0 && c < block.count; c += kLanes)
      largest = larger_magnitude(largest, abs(load(block.line(c, e_))));
    largest_ = largest_lane(largest);
  }

  void estimate_tile(const Tile& tile, T* margins) override {
    inner_->estimate_tile(tile, margins);
    add_biases(tile, tile.scores);
    for (int64_t i = 0; i < tile.count; ++i)
      margins[i] += 3 * kEpsilon * (largest_ + (q_ < 0 ? 0 : std::abs(tile.queries[i][q_])));
  }

  void set_weight_gradient(Matrix grad) override { inner_->set_weight_gradient(grad); }

 private:
  void add_biases(const Tile& tile, Matrix plain) const {
    const Block block = tile.block;
    const int64_t column = e_;
    for (int64_t i = 0; i < tile.count; ++i) {
      const T of_query = q_ < 0 ? 0 : tile.queries[i][q_], *from = plain[i];
      T* to = tile.scores[i];
      for (int64_t c = 0; c < block.count; c += kLanes) {
        const Vec of_candidates = column < 0 ? Vec{} : load(block.line(c, column));
        store(to + c, load(from + c) + of_candidates + of_query);
      }
    }
  }

  const std::unique_ptr<Form> inner_;
  const int64_t q_, e_;
  Buffer buffer_, sums_;
  Matrix plain_;
  T largest_ = 0;
};

// A query holds its scores of all candidates, which have no rows. Only sweeps take this form.
class Given final : public Form {
 public:
  T score(const T*, const T*) override { throw std::logic_error("given scores have no pairs"); }
  void backward(const T* q, const T* e, T, T*, T*) override { score(q, e); }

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
