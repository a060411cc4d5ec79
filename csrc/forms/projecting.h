// A form around another, which scores the candidates as each query's relation projects them. It holds the
// block as one relation sees it, so a relation's queries should be neighbours; by_relation.h sees to that.
#pragma once

#include "projection.h"

namespace kge::KGE_TARGET {

class Projecting final : public Form {
 public:
  Projecting(std::unique_ptr<Form> inner, const FormSpec& form, const ProjectionSpec& spec,
             int64_t query_width, int64_t candidate_width)
      : inner_(std::move(inner)),
        projection_(form, spec, candidate_width),
        query_width_(query_width),
        width_(spec.width),
        want_weights_(form.weights.grad.data != nullptr) {}

  T score(const T*, const T*) override { throw std::logic_error("projected pairs have their own kernel"); }
  void backward(const T* q, const T* e, T, T*, T*) override { score(q, e); }

  void prepare(const Block&) override { held_ = -1; }
  bool needs_rows() const override { return false; }

  void score_tile(const Tile& tile) override {
    for_relations(tile, [&](int64_t relation, int64_t, const Tile& part) {
      hold(tile.block, relation);
      inner_->score_tile(part);
      tile.block.upcoming = image_.upcoming;
    });
  }

  Estimated estimated() const override { return inner_->estimated(); }

  void estimate_tile(const Tile& tile, T* margins) override {
    for_relations(tile, [&](int64_t relation, int64_t first, const Tile& part) {
      hold(tile.block, relation);
      if (!std::exchange(has_estimates_, true)) inner_->prepare_estimates(image_);
      inner_->estimate_tile(part, margins + first);
      tile.block.upcoming = image_.upcoming;
    });
  }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    const bool wanted = grads.want_candidates || want_weights_;
    held_ = -1;
    for_relations(tile, [&](int64_t relation, int64_t first, Tile part) {
      projection_.select(relation);
      image_ = {block.first, block.count, width_, projection_.project_rows(block.rows, block.count)};
      if (inner_->needs_scores()) {
        image_.panels = panel_buffer_.reserve(block.padded() * width_);
        pack(image_.rows, block.count, width_, image_.panels, width_);
        inner_->prepare(image_);
        part.scores = score_buffer_.reserve(part.count, block.padded() + kLanes);
        inner_->score_tile(part);
      }
      const Matrix g = Projection::spread_rows(grad_buffer_, block.count, width_);
      zero_row(g.data, block.count * g.stride);
      inner_->backward_tile(
          part, {grads.scores.from_row(first), grads.queries.from_row(first), g, grads.want_queries, wanted});
      if (!wanted) return;
      projection_.backward(g, {grads.want_candidates ? grads.candidates : Matrix{},
                               want_weights_ ? weight_grad_[relation] : nullptr, weight_grad_});
    });
  }

  void set_weight_gradient(Matrix grad) override { weight_grad_ = grad; }

  // The block as the last query's relation sees it.
  const Block& image() const { return image_; }

 private:
  // Calls f(relation, first query, tile of the image) for each run of one relation.
  template <class F>
  KGE_INLINE void for_relations(const Tile& tile, const F& f) {
    for (int64_t first = 0, end = 0; first < tile.count; first = end) {
      const int64_t relation = relation_of(tile.queries[first], query_width_);
      while (end < tile.count && relation_of(tile.queries[end], query_width_) == relation) ++end;
      f(relation, first,
        Tile{tile.queries.from_row(first), end - first, image_, tile.scores.from_row(first)});
    }
  }

  void hold(const Block& block, int64_t relation) {
    if (std::exchange(held_, relation) != relation) project(block, relation);
    image_.upcoming = block.upcoming;
  }

  void project(const Block& block, int64_t relation) {
    projection_.select(relation);
    image_ = {block.first, block.count, width_, row_buffer_.reserve(block.padded(), width_),
              panel_buffer_.reserve(block.padded() * width_)};
    image_.unwritten = ~uint64_t{0};
    projection_.project_panels(block, image_);
    inner_->prepare(image_);
    has_estimates_ = false;
  }

  const std::unique_ptr<Form> inner_;
  Projection projection_;
  const int64_t query_width_, width_;
  const bool want_weights_;
  // The relation whose view of the block is in the image's panels.
  int64_t held_ = -1;
  bool has_estimates_ = false;
  Block image_;
  Matrix weight_grad_;
  Buffer panel_buffer_, row_buffer_, score_buffer_, grad_buffer_;
};

}  // namespace kge::KGE_TARGET
