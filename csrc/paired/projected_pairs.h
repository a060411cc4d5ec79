// The paired kernel for forms that project their candidates. The pairs are sorted by relation, and each
// worker takes a stretch of them. It gathers a batch of one relation's candidates, projects them in one
// product, and scores them while they are in the cache. So a relation's gradient mostly has one worker.
#pragma once

#include "../fold/fold.h"
#include "../forms/make_form.h"
#include "../forms/relation_order.h"

namespace kge::KGE_TARGET {

class ProjectedPairs {
 public:
  static bool suits(const PairedArgs& args) { return ProjectionSpec::of(args.form, 0).has_value(); }

  // `scores` is the result, or its gradient.
  ProjectedPairs(const PairedArgs& args, const Table& scores)
      : args_(args),
        ids_(args.candidates[0].ids),
        scores_(matrix(scores).data),
        each_(scores.width),
        pairs_(scores.rows * scores.width),
        queries_(folded(args.fold, scores.rows, query_buffer_)),
        spec_(*ProjectionSpec::of(args.form, queries_.width + 1)),
        relations_(queries_.rows, args.form),
        workers_(count_workers()) {}

  void forward() const {
    in_parallel(workers_, [&](int worker) {
      Worker w(*this, worker);
      for_batches(w, w.stretch, [&](Matrix projected) {
        for (int64_t n = 0; n < w.batch.count; ++n) {
          scores_[w.batch.pairs[n]] = w.form->score(matrix(queries_)[w.batch.queries[n]], projected[n]);
        }
      });
    });
  }

  void backward() const {
    const Operand& weights = args_.form.weights;
    std::vector<Table> started = zero_gradients({}, {weights});
    Buffer buffer;
    Gradients grads{{args_.candidates, started, pairs_, true, workers_},
                    {{{nullptr, spec_.shared_rows(), weights.table.width}, {}, weights.grad}, workers_},
                    as_table(buffer.zeros(queries_.rows, queries_.width), queries_.rows, queries_.width)};
    PerWorker<Worker> states(workers_);
    grads.candidates.in_chunks([&](int worker, Range chunk) {
      Worker& w = states.get(worker, *this, worker);
      // A worker's part of a chunk continues its own stretch.
      const auto progress = [&](int64_t pair) {
        return w.stretch.begin +
               static_cast<int64_t>(static_cast<__int128>(w.stretch.size()) * pair / pairs_);
      };
      for_batches(w, {progress(chunk.begin), progress(chunk.end)},
                  [&](Matrix projected) { add_batch(w, projected, grads); });
    });
    grads.shared_rows.add_up();
    for (int worker = 0; pairs_ && worker < workers_; ++worker) {
      const Worker& w = states.get(worker, *this, worker);
      add_row(matrix(grads.queries)[w.first_query], w.first_query_grad, queries_.width);
      if (weights.grad.data) add_row(matrix(weights.grad)[w.first_row], w.first_row_grad, weights.grad.width);
    }
    for (const Operand& part : args_.candidates) started.push_back(part.grad);
    add_fold_gradients(args_.fold, grads.queries, started);
  }

 private:
  static constexpr int64_t kBatch = 16 * kTileRows;

  struct Gradients {
    OperandGradients candidates;
    SharedGradient shared_rows;
    Table queries;
  };

  // Pairs of one relation, which is a row of the weights.
  struct Batch {
    int64_t count = 0, row = 0, pairs[kBatch] = {}, queries[kBatch] = {};
  };

  struct Worker {
    Worker(const ProjectedPairs& all, int number)
        : number(number),
          stretch(share(all.pairs_, number, all.workers_)),
          candidates(all.args_.candidates),
          form(make_pair_form(all.spec_.inner_form(all.args_.form), all.queries_.width, all.spec_.width)),
          projection(all.args_.form, candidates.width, all.spec_),
          first_query_grad(query_buffer.zeros(1, all.queries_.width).data),
          first_row_grad(row_buffer.zeros(1, all.args_.form.weights.grad.width).data) {
      all.start(stretch, batch);
      first_query = batch.queries[0];
      first_row = batch.row;
    }

    const int number;
    const Range stretch;
    const Candidates candidates;
    const std::unique_ptr<PairForm> form;
    Projection projection;
    Batch batch, next;
    Buffer rows, projected_grads, candidate_grads, query_buffer, row_buffer;
    // The worker before may have the same, so their gradients wait until all are done.
    int64_t first_query, first_row;
    T *const first_query_grad, *const first_row_grad;
  };

  int count_workers() const {
    // A row of the gradient would have two owners, as a relation and as a candidate.
    const auto is_weights = [&](const Operand& x) { return contains({x.grad}, args_.form.weights.grad); };
    if (std::ranges::any_of(args_.candidates, is_weights)) return 1;
    const double pair = spec_.width * spec_.cost(Candidates(args_.candidates).width);
    return workers_for(pairs_, (pairs_ + kTrafficCost * relations_.rows.size()) * pair);
  }

  // The first pairs of a range of the sorted ones.
  void start(Range range, Batch& batch) const {
    batch.count = 0;
    if (range.size() == 0) return;
    int64_t position = range.begin / each_, column = range.begin % each_;
    const int64_t relation =
        std::ranges::upper_bound(relations_.starts, position) - relations_.starts.begin() - 1;
    const int64_t left = std::min(range.end, relations_.starts[relation + 1] * each_) - range.begin;
    batch.row = relations_.rows[relation];
    batch.count = std::min(left, round_up(ceil_div(left, ceil_div(left, kBatch)), kTileRows));
    for (int64_t n = 0; n < batch.count; ++n) {
      batch.queries[n] = relations_.order[position];
      batch.pairs[n] = batch.queries[n] * each_ + column;
      if (++column == each_) column = 0, ++position;
    }
  }

  // Calls f(projected candidates) for each batch.
  template <class F>
  KGE_INLINE void for_batches(Worker& w, Range range, const F& f) const {
    for (start(range, w.next); w.next.count;) {
      check_interrupt();
      w.batch = w.next;
      range.begin += w.batch.count;
      start(range, w.next);
      const Matrix rows = w.rows.reserve(w.batch.count, spread(w.candidates.width));
      for (int64_t n = 0; n < w.batch.count; ++n) w.candidates.read(rows[n], ids_[w.batch.pairs[n]]);
      w.projection.select(w.batch.row);
      const auto fetch = [&](int64_t n) KGE_LAMBDA {
        if (n < w.next.count) prefetch(args_.candidates[0].table, ids_[w.next.pairs[n]]);
        // Or the compiler drops the call, as one without effect.
        asm volatile("");
      };
      f(w.projection.project_rows(rows, w.batch.count, fetch));
    }
  }

  void add_batch(Worker& w, Matrix projected, Gradients& grads) const {
    const Batch& batch = w.batch;
    const Matrix g = w.projected_grads.zeros(batch.count, spread(spec_.width));
    for (int64_t n = 0; n < batch.count; ++n) {
      const int64_t b = batch.queries[n];
      T* dq = b == w.first_query ? w.first_query_grad : matrix(grads.queries)[b];
      w.form->backward(matrix(queries_)[b], projected[n], scores_[batch.pairs[n]], dq, g[n]);
    }
    const Table& weight_grad = args_.form.weights.grad;
    T* of_relation = !weight_grad.data          ? nullptr
                     : batch.row == w.first_row ? w.first_row_grad
                                                : matrix(weight_grad)[batch.row];
    const Matrix de =
        w.candidates.want_grad ? w.candidate_grads.zeros(batch.count, w.candidates.width) : Matrix{};
    w.projection.backward(g, {de, of_relation, grads.shared_rows.copy(w.number)},
                          [&](int64_t n) KGE_LAMBDA { grads.candidates.prefetch(w.number, batch.pairs[n]); });
    for (int64_t n = 0; de.data && n < batch.count; ++n) {
      grads.candidates.add(w.number, {{batch.pairs[n]}, 1}, [&](const auto* to) {
        const T* from = de[n];
        for (const Operand& part : args_.candidates) {
          if (part.grad.data) copy_row((*to)[0], from, part.table.width);
          ++to, from += part.table.width;
        }
      });
    }
  }

  const PairedArgs& args_;
  const Ids ids_;
  T* const scores_;
  const int64_t each_, pairs_;
  Buffer query_buffer_;
  const Table queries_;
  const ProjectionSpec spec_;
  const RelationOrder relations_;
  const int workers_;
};

}  // namespace kge::KGE_TARGET
