// The paired kernel: B queries, each against its own K candidates. Rows go from their tables through the fold
// and the form without being written anywhere, and backward recomputes them.
#pragma once

#include "sampled.h"

namespace kge::KGE_TARGET {

struct PairWalker {
  PairWalker(const PairedArgs& args, int64_t per_query)
      : fold(args.fold),
        scorer(args, fold.width),
        ids(args.candidates[0].ids),
        per_query(per_query),
        rows(buffer.zeros(2, fold.width)) {}

  // Calls visit(query row, pair) for the pairs first + positions[i], which ascend, and done(b, a later query)
  // after each query's last.
  template <class Visit, class Done>
  KGE_INLINE void walk(int64_t first, Ids positions, int64_t count, const Visit& visit, const Done& done) {
    const auto pair = [&](int64_t n) { return first + positions[std::min(n, count - 1)]; };
    const auto query_of = [&](int64_t n) { return per_query == 1 ? pair(n) : pair(n) / per_query; };
    for (int64_t n = 0; n < count;) {
      const int64_t b = query_of(n), later = query_of(n + kLookAhead);
      fold.prefetch(later);
      const T* query = fold.forward(b, rows[0]);
      for (; n < count && pair(n) < (b + 1) * per_query; ++n) {
        prefetch_list(ids.data, pair(n));
        scorer.prefetch(ids[pair(n + kLookAhead)]);
        visit(query, pair(n));
      }
      done(b, later);
    }
    scorer.release();
  }

  Fold fold;
  PairScorer scorer;
  const Ids ids;
  const int64_t per_query;
  Buffer buffer;
  // The query and its gradient.
  const Matrix rows;
  std::vector<int64_t> owned;
};

inline void paired(const PairedArgs& args, const Table& out) {
  const int64_t pairs = out.rows * out.width;
  const int workers = paired_workers(args, pairs);
  if (Sampled::suits(args, out, workers, false)) return Sampled(args, out, workers).forward();
  T* scores = matrix(out).data;
  in_parallel(workers, [&](int worker) {
    PairWalker w(args, out.width);
    const Range own = share(pairs, worker, workers);
    w.walk(
        own.begin, {}, own.size(),
        [&](const T* query, int64_t pair) KGE_LAMBDA { scores[pair] = w.scorer.score(query, w.ids[pair]); },
        [](int64_t, int64_t) {});
  });
}

// A pair belongs to the owner of its candidate, who adds straight into that table's gradient.
inline void paired_backward(const PairedArgs& args, const Table& grad) {
  const int64_t per_query = grad.width;
  const int workers = paired_workers(args, grad.rows * per_query);
  if (Sampled::suits(args, grad, workers, true)) return Sampled(args, grad, workers).backward();
  const Operand& weights = args.form.weights;
  const std::vector<Table> started = zero_gradients(args.candidates, {weights});
  const auto is_started = [&](const Operand& x) { return contains(started, x.grad); };
  const std::vector<Operand>& operands = args.fold.operands;
  // Rows without ids need no owner, unless operands add to the same gradient.
  const bool by_candidate = workers > 1 && (args.candidates[0].ids.data
                                                ? Candidates(args.candidates).want_grad
                                                : std::any_of(operands.begin(), operands.end(), is_started));
  const bool once = per_query == 1 || (per_query > 1 && !by_candidate);
  OperandGradients operand_grads(operands, started, grad.rows, once, workers);
  SharedGradient weight_grad(weights, workers);
  PerWorker<PairWalker> walkers(workers);
  const T* g = matrix(grad).data;

  operand_grads.in_chunks([&](int worker, Range chunk) {
    PairWalker& w = walkers.get(worker, args, per_query);
    w.scorer.form->set_weight_gradient(weight_grad.copy(worker));
    const Range own = share(chunk.size(), worker, workers);
    const int64_t first = (chunk.begin + (by_candidate ? 0 : own.begin)) * per_query;
    const int64_t count = by_candidate
                              ? select_owned(w.owned, w.ids, first, chunk.size() * per_query, worker, workers)
                              : own.size() * per_query;
    T* dq = w.rows[1];
    w.walk(
        first, {by_candidate ? w.owned.data() : nullptr}, count,
        [&](const T* query, int64_t pair) KGE_LAMBDA {
          prefetch_list(g, pair);
          w.scorer.backward(query, w.ids[pair], g[pair], dq);
        },
        [&](int64_t b, int64_t later) KGE_LAMBDA {
          operand_grads.prefetch(worker, later);
          operand_grads.add(worker, b, [&](T* const* to) { w.fold.backward(dq, to); });
          zero_row(dq, w.fold.width);
        });
  });
  weight_grad.add_up();
}

}  // namespace kge::KGE_TARGET
