// The paired kernel: B queries, each against its own K candidates. Rows go from their tables through the fold
// and the form without being written anywhere, and backward recomputes them.
#pragma once

#include "fold.h"
#include "forms/make_form.h"

namespace kge::KGE_TARGET {

struct PairWorker {
  explicit PairWorker(const PairedArgs& args)
      : fold(args.fold),
        candidates(args.candidates),
        ids(args.candidates[0].ids),
        form(make_form(args.form, fold.width, candidates.width)),
        rows(buffer.zeros(4, std::max(fold.width, candidates.width))) {}

  // Calls visit(query row, pair) for pairs pair_at(0), ..., which ascend, and done(b) after each query's
  // last.
  template <class At, class Visit, class Done>
  KGE_INLINE void walk(int64_t count, int64_t per_query, const At& pair_at, const Visit& visit,
                       const Done& done) {
    for (int64_t n = 0; n < count;) {
      const int64_t b = per_query == 1 ? pair_at(n) : pair_at(n) / per_query;
      if (per_query == 1 && n + kLookAhead < count) fold.prefetch(pair_at(n + kLookAhead));
      const T* query = fold.forward(b, rows[0]);
      for (; n < count && pair_at(n) < (b + 1) * per_query; ++n) {
        if (ids.data && n + kLookAhead < count) candidates.prefetch(ids[pair_at(n + kLookAhead)]);
        visit(query, pair_at(n));
      }
      done(b);
    }
  }

  KGE_INLINE const T* candidate(int64_t pair) const { return candidates.view(ids[pair], rows[1]); }

  Fold fold;
  const Candidates candidates;
  const Ids ids;
  const std::unique_ptr<Form> form;
  Buffer buffer;
  // The query, the candidate, and their gradients.
  const Matrix rows;
  std::vector<int64_t> owned;
};

inline int paired_workers(const PairedArgs& args, int64_t pairs) {
  return workers_for(pairs, kTrafficCost * pairs * pair_cost(args.form, Candidates(args.candidates).width));
}

inline void paired(const PairedArgs& args, const Table& out) {
  const int64_t pairs = out.rows * out.width;
  const int workers = paired_workers(args, pairs);
  T* scores = matrix(out).data;
  in_parallel(workers, [&](int worker) {
    PairWorker w(args);
    const Range own = share(pairs, worker, workers);
    w.walk(
        own.size(), out.width, [&](int64_t n) { return own.begin + n; },
        [&](const T* query, int64_t pair)
            KGE_LAMBDA { scores[pair] = w.form->score(query, w.candidate(pair)); },
        [](int64_t) {});
  });
}

// A pair belongs to the owner of its candidate, who adds straight into that table's gradient.
inline void paired_backward(const PairedArgs& args, const Table& grad) {
  const int64_t per_query = grad.width;
  const int workers = paired_workers(args, grad.rows * per_query);
  const bool by_candidate =
      workers > 1 && args.candidates[0].ids.data && Candidates(args.candidates).want_grad;
  const Operand& weights = args.form.weights;
  std::vector<Table> others{weights.grad};
  for (const Operand& part : args.candidates) others.push_back(part.grad);
  const bool once = per_query == 1 || (per_query > 1 && !by_candidate);
  OperandGradients operand_grads(args.fold.operands, others, grad.rows, once, workers);
  SharedGradient weight_grad(weights.grad, weights.table.rows, weights.table.width, workers);
  PerWorker<PairWorker> states(workers);
  const T* g = matrix(grad).data;

  for (int64_t first = 0; first < grad.rows; first += operand_grads.chunk) {
    const int64_t queries = std::min(operand_grads.chunk, grad.rows - first), start = first * per_query;
    in_parallel(workers, [&](int worker) {
      PairWorker& w = states.get(worker, args);
      w.form->set_weight_gradient(weight_grad.copy(worker));
      T *dq = w.rows[2], *de = w.rows[3];
      const auto visit = [&](const T* query, int64_t pair) KGE_LAMBDA {
        const Candidates& candidates = w.candidates;
        w.form->backward(query, w.candidate(pair), g[pair], dq,
                         candidates.grad_in_place ? candidates.grad()[w.ids[pair]] : de);
        if (candidates.want_grad && !candidates.grad_in_place) {
          candidates.add_to_grad(w.ids[pair], de);
          zero_row(de, candidates.width);
        }
      };
      const auto done = [&](int64_t b) KGE_LAMBDA {
        w.fold.backward(dq, operand_grads.stage(worker, b));
        zero_row(dq, w.fold.width);
      };
      if (by_candidate) {
        const auto id = [&](int64_t i) { return w.ids[start + i]; };
        const int64_t count = select_owned(w.owned, queries * per_query, worker, workers, id);
        w.walk(count, per_query, [&](int64_t n) { return start + w.owned[n]; }, visit, done);
      } else {
        const Range own = share(queries, worker, workers);
        w.walk(
            own.size() * per_query, per_query, [&](int64_t n) { return start + own.begin * per_query + n; },
            visit, done);
      }
    });
    operand_grads.add_staged();
  }
  weight_grad.add_up();
}

}  // namespace kge::KGE_TARGET
