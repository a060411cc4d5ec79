// One query row against one gathered candidate, forward and backward.
#pragma once

#include "forms/make_form.h"

namespace kge::KGE_TARGET {

// Each thread has its own.
class PairScorer {
 public:
  PairScorer(const PairedArgs& args, int64_t query_width)
      : candidates(args.candidates),
        form(make_form(args.form, query_width, candidates.width)),
        rows_(buffer_.zeros(2, candidates.width)) {}

  KGE_INLINE T score(const T* query, int64_t id) const {
    return form->score(query, candidates.view(id, rows_[0]));
  }

  // Adds to dq, and to the gradient of the candidate's tables.
  KGE_INLINE void backward(const T* query, int64_t id, T g, T* dq) const {
    T* de = candidates.grad_in_place ? candidates.grad()[id] : rows_[1];
    form->backward(query, candidates.view(id, rows_[0]), g, dq, de);
    if (candidates.want_grad && !candidates.grad_in_place) {
      candidates.add_to_grad(id, de);
      zero_row(de, candidates.width);
    }
  }

  KGE_INLINE void prefetch(int64_t id) const {
    candidates.prefetch(id);
    candidates.prefetch_grad(id);
  }

  const Candidates candidates;
  const std::unique_ptr<Form> form;

 private:
  Buffer buffer_;
  const Matrix rows_;
};

}  // namespace kge::KGE_TARGET
