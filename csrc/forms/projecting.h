// A form around another, which scores the candidates as each query's relation projects them. It holds the
// block as one relation sees it, so a relation's queries should be neighbours; SortedSweep sees to that.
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
    for_relations(tile, [&](int64_t, const Tile& part) { inner_->score_tile(part); });
  }

  Estimated estimated() const override { return inner_->estimated(); }

  void estimate_tile(const Tile& tile, T* margins) override {
    for_relations(tile, [&](int64_t first, const Tile& part) {
      if (!std::exchange(has_estimates_, true)) inner_->prepare_estimates(image_);
      inner_->estimate_tile(part, margins + first);
    });
  }

  bool needs_scores() const override { return inner_->needs_scores(); }
  bool needs_own_scoring() const override { return inner_->needs_own_scoring(); }
  bool prepare_backward(const Block&) override { return true; }

  // The tile's queries have one relation.
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const int64_t relation = relation_of(tile.queries[0], query_width_), count = tile.block.count;
    const bool wanted = grads.want_candidates || want_weights_;
    hold(tile.block, relation);
    if (!prepared_ && inner_->needs_scores() && !inner_->prepare_backward(image_)) prepare_inner();
    const Matrix g = grad_buffer_.reserve(count, spread(width_));
    zero_row(g.data, count * g.stride);
    inner_->backward_tile({tile.queries, tile.count, image_, tile.scores},
                          {grads.scores, grads.queries, g, grads.want_queries, wanted});
    if (!wanted) return;
    projection_.backward(g, {grads.want_candidates ? grads.candidates : Matrix{},
                             want_weights_ ? weight_grad_[relation] : nullptr, weight_grad_});
  }

  void set_weight_gradient(Matrix grad) override { weight_grad_ = grad; }

  // The block as the last query's relation sees it.
  const Block& image() const { return image_; }

 private:
  // Calls f(first query, tile of the prepared image) for each run of one relation.
  template <class F>
  KGE_INLINE void for_relations(const Tile& tile, const F& f) {
    for (int64_t first = 0, end = 0; first < tile.count; first = end) {
      const int64_t relation = relation_of(tile.queries[first], query_width_);
      while (end < tile.count && relation_of(tile.queries[end], query_width_) == relation) ++end;
      hold(tile.block, relation);
      if (!prepared_) prepare_inner();
      f(first, Tile{tile.queries.from_row(first), end - first, image_, tile.scores.from_row(first)});
    }
  }

  // The backward pass needs the image as rows, and may not call `prepare` for a new block.
  void hold(const Block& block, int64_t relation) {
    if (std::exchange(held_, relation) == relation && image_.first == block.first) return;
    projection_.select(relation);
    prepared_ = has_estimates_ = false;
    image_ = {block.first, block.count, width_, {}, panel_buffer_.reserve(block.padded() * width_)};
    if (in_backward()) {
      image_.rows = projection_.project_rows(block.rows, block.count);
    } else {
      projection_.project_panels(block, image_);
      image_.rows = row_buffer_.reserve(block.padded(), width_);
      image_.unwritten = ~uint64_t{0};
    }
  }

  void prepare_inner() {
    if (in_backward()) pack(image_.rows, image_.count, width_, image_.panels, width_);
    inner_->prepare(image_);
    prepared_ = true;
  }

  bool in_backward() const { return weight_grad_.data != nullptr; }

  const std::unique_ptr<Form> inner_;
  Projection projection_;
  const int64_t query_width_, width_;
  const bool want_weights_;
  // The relation whose view of the block is the image.
  int64_t held_ = -1;
  bool prepared_ = false, has_estimates_ = false;
  Block image_;
  Matrix weight_grad_;
  Buffer panel_buffer_, row_buffer_, grad_buffer_;
};

}  // namespace kge::KGE_TARGET
