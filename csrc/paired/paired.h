// The paired kernel: B queries, each against its own K candidates. Rows go from their tables through the fold
// and the form without being written anywhere, and backward recomputes them.
#pragma once

#include "projected_pairs.h"
#include "sampled.h"

namespace kge::KGE_TARGET {

struct PairWalker {
  PairWalker(const PairedArgs& args, int64_t per_query, Matrix weight_grad = {})
      : fold(args.fold),
        scorer(args, fold.width, weight_grad),
        ids(args.candidates[0].ids),
        per_query(per_query),
        rows(buffer.zeros(2 * fold.few, fold.width)) {}

  // Takes the pairs first + positions[i], which ascend, a few queries at a time. Calls expect(query) well
  // ahead, visit(query's place among the few, its row, pair), and done(the few) after their last pair.
  template <class Expect, class Visit, class Done>
  KGE_INLINE void walk(int64_t first, Ids positions, int64_t count, const Expect& expect, const Visit& visit,
                       const Done& done) {
    const auto pair = [&](int64_t n) { return first + positions[std::min(n, count - 1)]; };
    const auto query_of = [&](int64_t n) { return per_query == 1 ? pair(n) : pair(n) / per_query; };
    const int64_t ahead = fold.few + kLookAhead / 2;
    for (int64_t n = 0; n < count;) {
      Few queries;
      int64_t ends[kMaxFew];
      for (int64_t end = n; end < count && queries.count < fold.few; ends[queries.count++] = end) {
        const int64_t b = queries.numbers[queries.count] = query_of(end);
        if (!positions.data) end = std::min(count, (b + 1) * per_query - first);
        while (end < count && pair(end) < (b + 1) * per_query) ++end;
      }
      const T* const* folded = fold.forward(queries, rows);
      for (int i = 0; i < queries.count; ++i) {
        const int64_t later = query_of(n + ahead);
        fold.prefetch(later);
        expect(later);
        for (; n < ends[i]; ++n) {
          prefetch_list(ids.data, pair(n));
          scorer.prefetch(ids[pair(n + kLookAhead)]);
          visit(i, folded[i], pair(n));
        }
      }
      done(queries);
    }
    scorer.release();
  }

  Fold fold;
  PairScorer scorer;
  const Ids ids;
  const int64_t per_query;
  Buffer buffer;
  // The queries, and then their gradients.
  const Matrix rows;
  std::vector<int64_t> owned;
};

inline void paired(const PairedArgs& args, const Table& out) {
  if (ProjectedPairs::suits(args)) return ProjectedPairs(args, out).forward();
  const int64_t pairs = out.rows * out.width;
  const int workers = paired_workers(args, pairs);
  if (Sampled::suits(args, out, workers, false)) return Sampled(args, out, workers).forward();
  T* scores = matrix(out).data;
  in_parallel(workers, [&](int worker) {
    PairWalker w(args, out.width);
    const Range own = share(pairs, worker, workers);
    w.walk(
        own.begin, {}, own.size(), [](int64_t) {},
        [&](int, const T* query, int64_t pair)
            KGE_LAMBDA { scores[pair] = w.scorer.score(query, w.ids[pair]); },
        [](const Few&) {});
  });
}

// A pair belongs to the owner of its candidate, who adds straight into that table's gradient.
inline void paired_backward(const PairedArgs& args, const Table& grad) {
  if (ProjectedPairs::suits(args)) return ProjectedPairs(args, grad).backward();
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
    PairWalker& w = walkers.get(worker, args, per_query, weight_grad.copy(worker));
    const Range own = share(chunk.size(), worker, workers);
    const int64_t first = (chunk.begin + (by_candidate ? 0 : own.begin)) * per_query;
    const int64_t count = by_candidate
                              ? select_owned(w.owned, w.ids, first, chunk.size() * per_query, worker, workers)
                              : own.size() * per_query;
    const Matrix dq = w.rows.from_row(w.fold.few);
    w.walk(
        first, {by_candidate ? w.owned.data() : nullptr}, count,
        [&](int64_t b) KGE_LAMBDA { operand_grads.prefetch(worker, b); },
        [&](int i, const T* query, int64_t pair) KGE_LAMBDA {
          prefetch_list(g, pair);
          w.scorer.backward(query, w.ids[pair], g[pair], dq[i]);
        },
        [&](const Few& queries) KGE_LAMBDA {
          operand_grads.add(worker, queries, [&](const auto* to) { w.fold.backward(queries.count, dq, to); });
          zero_row(dq[0], queries.count * dq.stride);
        });
  });
  weight_grad.add_up();
}

}  // namespace kge::KGE_TARGET
