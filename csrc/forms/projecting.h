// A form around another, which scores the candidates as each query's relation projects them. It holds the
// block as one relation sees it, so a relation's queries should be neighbours; SortedSweep sees to that.
#pragma once

#include "projection.h"

namespace kge::KGE_TARGET {

class ProjectedBlock {
 public:
  // The backward pass needs it `as_rows`, and scores are faster without them.
  ProjectedBlock(const FormSpec& form, int64_t query_width, int64_t candidate_width, bool as_rows)
      : projection(form, candidate_width, *ProjectionSpec::of(form, query_width)),
        query_width_(query_width),
        as_rows_(as_rows) {}

  int64_t relation(const Tile& tile, int64_t i) const { return relation_of(tile.queries[i], query_width_); }

  void hold(const Block& given, int64_t relation) {
    if (!watch_.is_new(given) && relation == relation_) return;
    projection.select(relation_ = relation);
    block = {given.first, given.count, projection.spec.width, {}, nullptr, block.version + 1};
    if (as_rows_) {
      block.rows = projection.project_rows(given.rows, given.count);
    } else {
      block.panels = panels_.reserve(block.padded() * block.width);
      projection.project_panels(given, block);
      block.rows = rows_.reserve(block.padded(), block.width);
      block.unwritten = ~uint64_t{0};
    }
  }

  // Calls f(first query, tile of the projected block) for each run of one relation.
  template <class F>
  KGE_INLINE void for_relations(const Tile& tile, int64_t state_rows, const F& f) {
    for (int64_t first = 0, end = 0; first < tile.count; first = end) {
      while (end < tile.count && relation(tile, end) == relation(tile, first)) ++end;
      hold(tile.block, relation(tile, first));
      if (!block.panels) {
        block.panels = panels_.reserve(block.padded() * block.width);
        pack(block.rows, block.count, block.width, block.panels, block.width);
      }
      f(first, Tile{tile.queries.from_row(first), end - first, block, tile.scores.from_row(first),
                    tile.state.from_row(first * state_rows)});
    }
  }

  Projection projection;
  // As the last relation sees it.
  Block block;

 private:
  const int64_t query_width_;
  const bool as_rows_;
  int64_t relation_ = -1;
  BlockWatch watch_;
  Buffer panels_, rows_;
};

class Projecting final : public TileForm {
 public:
  // `weight_grad` is given for the backward pass, even where it is not wanted.
  Projecting(std::unique_ptr<TileForm> inner, const FormSpec& form, int64_t query_width,
             int64_t candidate_width, Matrix weight_grad)
      : inner_(std::move(inner)),
        projected_(form, query_width, candidate_width, weight_grad.data),
        weight_grad_(weight_grad),
        want_weights_(form.weights.grad.data != nullptr) {}

  TileTraits traits() const override {
    const TileTraits inner = inner_->traits();
    return {.reads_rows = false,
            .backward_reads_scores = inner.backward_reads_scores,
            .state_rows = inner.state_rows};
  }

  void score_tile(const Tile& tile) override {
    projected_.for_relations(tile, state_rows_, [&](int64_t, const Tile& part) { inner_->score_tile(part); });
  }

  // The tile's queries have one relation.
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const int64_t relation = projected_.relation(tile, 0);
    const bool wanted = grads.want_candidates || want_weights_;
    projected_.hold(tile.block, relation);
    const Matrix g = grad_buffer_.zeros(tile.block.count, spread(projected_.block.width));
    inner_->backward_tile({tile.queries, tile.count, projected_.block, tile.scores, tile.state},
                          {grads.scores, grads.queries, g, grads.want_queries, wanted});
    if (!wanted) return;
    projected_.projection.backward(g, {grads.want_candidates ? grads.candidates : Matrix{},
                                       want_weights_ ? weight_grad_[relation] : nullptr, weight_grad_});
  }

 private:
  const std::unique_ptr<TileForm> inner_;
  const int64_t state_rows_ = inner_->traits().state_rows;
  ProjectedBlock projected_;
  const Matrix weight_grad_;
  const bool want_weights_;
  Buffer grad_buffer_;
};

}  // namespace kge::KGE_TARGET
