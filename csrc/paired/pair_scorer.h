// One query row against one gathered candidate, forward and backward.
#pragma once

#include "../forms/make_form.h"

namespace kge::KGE_TARGET {

// Each thread has its own.
class PairScorer {
 public:
  PairScorer(const PairedArgs& args, int64_t query_width, Matrix weight_grad = {})
      : candidates_(args.candidates),
        form_(make_pair_form(args.form, query_width, candidates_.width, weight_grad)),
        interrupts_(pair_cost(args.form, query_width)),
        rows_(buffer_.zeros(2, candidates_.width)) {}

  KGE_INLINE T score(const T* query, int64_t id) {
    interrupts_.count(1);
    return form_->score(query, hold(id));
  }

  // Adds to dq and, by the time of `release`, to the gradient of the candidate's tables.
  KGE_INLINE void backward(const T* query, int64_t id, T g, T* dq) {
    interrupts_.count(1);
    const T* e = hold(id);
    form_->backward(query, e, g, dq, candidates_.grad_in_place ? candidates_.grad()[id] : rows_[1]);
  }

  // The same for a run, which needs only its pairs and queries filled in.
  KGE_INLINE void backward(PairRun run) {
    const int64_t id = run.pairs[0].candidate;
    interrupts_.count(run.count);
    run.e = hold(id);
    run.de = candidates_.grad_in_place ? candidates_.grad()[id] : rows_[1];
    form_->backward_run(run);
  }

  void release() {
    if (held_ >= 0 && candidates_.want_grad && !candidates_.grad_in_place) {
      candidates_.add_to_grad(held_, rows_[1]);
      zero_row(rows_[1], candidates_.width);
    }
    held_ = -1;
  }

  KGE_INLINE void prefetch(int64_t id) const {
    candidates_.prefetch(id);
    candidates_.prefetch_grad(id);
  }

 private:
  // A candidate that has to be joined or converted stays, with its gradient, while the same id repeats.
  KGE_INLINE const T* hold(int64_t id) {
    if (candidates_.in_place) return candidates_.values()[id];
    if (id != held_) {
      release();
      candidates_.read(rows_[0], held_ = id);
    }
    return rows_[0];
  }

  const Candidates candidates_;
  const std::unique_ptr<PairForm> form_;
  int64_t held_ = -1;
  InterruptCheck interrupts_;
  Buffer buffer_;
  // The held candidate and its gradient.
  const Matrix rows_;
};

}  // namespace kge::KGE_TARGET
