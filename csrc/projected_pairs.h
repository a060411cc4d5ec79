// The paired kernel for forms that project their candidates. The pairs are sorted by relation, and each
// worker takes a stretch of them. It gathers a batch of one relation's candidates, projects them in one
// product, and scores them while they are in the cache. So a relation's gradient mostly has one worker.
#pragma once

#include "paired.h"
#include "relation_order.h"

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
        spec_(*ProjectionSpec::of(args.form, queries_.width)),
        relations_(queries_, args.form.weights),
        workers_(count_workers()) {}

  void forward() const {
    in_parallel(workers_, [&](int worker) {
      Worker w(*this);
      for_batches(w, share(pairs_, worker, workers_), [&](int64_t, int64_t count, Matrix image) {
        for (int64_t n = 0; n < count; ++n) {
          scores_[w.batch.pairs[n]] = w.form->score(matrix(queries_)[w.batch.queries[n]], image[n]);
        }
      });
    });
  }

  void backward() const {
    const Operand& weights = args_.form.weights;
    std::vector<Table> started = zero_gradients({}, {weights});
    OperandGradients candidate_grads(args_.candidates, started, pairs_, true, workers_);
    Buffer buffer;
    const Table query_grads = like_queries(buffer.zeros(queries_.rows, queries_.width));
    // What a worker may share with the one before: its first query, and its first relation.
    std::vector<Buffer> buffers(2 * workers_);
    std::vector<T*> first_queries(workers_), first_relations(workers_);
    SharedGradient shared_rows({{nullptr, spec_.shared_rows(), weights.table.width}, {}, weights.grad},
                               workers_);
    PerWorker<Worker> states(workers_);
    const auto first_query = [&](int worker) { return share(pairs_, worker, workers_).begin / each_; };

    candidate_grads.in_chunks([&](int worker, Range chunk) {
      Worker& w = states.get(worker, *this);
      const Range own = share(pairs_, worker, workers_);
      const int64_t query = relations_.order[first_query(worker)], row = row_at(first_query(worker));
      if (chunk.begin == 0) {
        first_queries[worker] = buffers[2 * worker].zeros(1, queries_.width).data;
        if (weights.grad.data)
          first_relations[worker] = buffers[2 * worker + 1].zeros(1, weights.grad.width).data;
      }
      // A worker's part of a chunk continues its own stretch.
      const auto progress = [&](int64_t pair) {
        return own.begin + static_cast<int64_t>(static_cast<__int128>(own.size()) * pair / pairs_);
      };
      for_batches(w, {progress(chunk.begin), progress(chunk.end)},
                  [&](int64_t relation, int64_t count, Matrix image) {
                    const Matrix g = Projection::spread_rows(w.image_grads, count, spec_.width);
                    for (int64_t n = 0; n < count; ++n) {
                      const int64_t b = w.batch.queries[n];
                      zero_row(g[n], spec_.width);
                      w.form->backward(matrix(queries_)[b], image[n], scores_[w.batch.pairs[n]],
                                       b == query ? first_queries[worker] : matrix(query_grads)[b], g[n]);
                    }
                    const Matrix de = w.candidates.want_grad
                                          ? w.candidate_grads.zeros(count, w.candidates.width)
                                          : Matrix{};
                    T* of_relation = !weights.grad.data ? nullptr
                                     : relation == row  ? first_relations[worker]
                                                        : matrix(weights.grad)[relation];
                    w.projection.backward(g, {de, of_relation, shared_rows.copy(worker)}, [&](int64_t n) {
                      candidate_grads.prefetch(worker, w.batch.pairs[n]);
                    });
                    for (int64_t n = 0; de.data && n < count; ++n) {
                      if (n + kLookAhead < count)
                        candidate_grads.prefetch(worker, w.batch.pairs[n + kLookAhead]);
                      candidate_grads.add(worker, {{w.batch.pairs[n]}, 1}, [&](const auto* to) {
                        const T* from = de[n];
                        for (const Operand& part : args_.candidates) {
                          if (part.grad.data) copy_row((*to)[0], from, part.table.width);
                          ++to, from += part.table.width;
                        }
                      });
                    }
                  });
    });

    shared_rows.add_up();
    for (int worker = 0; pairs_ && worker < workers_; ++worker) {
      add_row(matrix(query_grads)[relations_.order[first_query(worker)]], first_queries[worker],
              queries_.width);
      if (weights.grad.data)
        add_row(matrix(weights.grad)[row_at(first_query(worker))], first_relations[worker],
                weights.grad.width);
    }
    for (const Operand& part : args_.candidates) started.push_back(part.grad);
    add_fold_gradients(args_.fold, query_grads, started);
  }

 private:
  static constexpr int64_t kBatch = 16 * kTileRows;

  struct Batch {
    int64_t count = 0, row = 0, pairs[kBatch], queries[kBatch];
  };

  struct Worker {
    explicit Worker(const ProjectedPairs& all)
        : candidates(all.args_.candidates),
          form(make_form(all.spec_.inner_form(all.args_.form), all.queries_.width - 1, all.spec_.width)),
          projection(all.args_.form, all.spec_, candidates.width) {}

    const Candidates candidates;
    const std::unique_ptr<Form> form;
    Projection projection;
    Batch batch, next;
    Buffer rows, image_grads, candidate_grads;
  };

  static Table like_rows(Matrix m, int64_t rows, int64_t width) {
    return {m.data, rows, width, m.stride, KGE_DOUBLE ? Dtype::kFloat64 : Dtype::kFloat32};
  }
  Table like_queries(Matrix m) const { return like_rows(m, queries_.rows, queries_.width); }

  static Table folded(const FoldArgs& args, int64_t rows, Buffer& buffer) {
    const int64_t width = Fold(args).width;
    const Table queries = like_rows(buffer.reserve(rows, width), rows, width);
    fold(args, queries);
    return queries;
  }

  int count_workers() const {
    // A row of the gradient would have two owners, as a relation and as a candidate.
    const auto is_weights = [&](const Operand& x) { return contains({x.grad}, args_.form.weights.grad); };
    if (std::ranges::any_of(args_.candidates, is_weights)) return 1;
    const double pair = spec_.width * spec_.cost(Candidates(args_.candidates).width);
    return workers_for(pairs_, (pairs_ + kTrafficCost * relations_.rows.size()) * pair);
  }

  // The relation of the sorted query at this position, and its row of the weights.
  int64_t relation_at(int64_t position) const {
    return std::ranges::upper_bound(relations_.starts, position) - relations_.starts.begin() - 1;
  }
  int64_t row_at(int64_t position) const { return relations_.rows[relation_at(position)]; }

  // The first pairs of a range of the sorted ones.
  void start(Range range, Batch& batch) const {
    batch.count = 0;
    if (range.size() == 0) return;
    int64_t position = range.begin / each_, column = range.begin % each_;
    const int64_t relation = relation_at(position);
    const int64_t left = std::min(range.end, relations_.starts[relation + 1] * each_) - range.begin;
    batch.row = relations_.rows[relation];
    batch.count = std::min(left, round_up(ceil_div(left, ceil_div(left, kBatch)), kTileRows));
    for (int64_t n = 0; n < batch.count; ++n) {
      batch.queries[n] = relations_.order[position];
      batch.pairs[n] = batch.queries[n] * each_ + column;
      if (++column == each_) column = 0, ++position;
    }
  }

  // Calls f(row of the weights, count, projected candidates) for each batch.
  template <class F>
  KGE_INLINE void for_batches(Worker& w, Range range, const F& f) const {
    for (start(range, w.next); w.next.count;) {
      w.batch = w.next;
      range.begin += w.batch.count;
      start(range, w.next);
      const Matrix rows = Projection::spread_rows(w.rows, w.batch.count, w.candidates.width);
      for (int64_t n = 0; n < w.batch.count; ++n) w.candidates.read(rows[n], ids_[w.batch.pairs[n]]);
      w.projection.select(w.batch.row);
      const auto fetch = [&](int64_t n) KGE_LAMBDA {
        if (n < w.next.count) prefetch(args_.candidates[0].table, ids_[w.next.pairs[n]]);
      };
      f(w.batch.row, w.batch.count, w.projection.project_rows(rows, w.batch.count, fetch));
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

inline void paired_by_relation(const PairedArgs& args, const Table& out) {
  ProjectedPairs::suits(args) ? ProjectedPairs(args, out).forward() : paired(args, out);
}

inline void paired_backward_by_relation(const PairedArgs& args, const Table& grad) {
  ProjectedPairs::suits(args) ? ProjectedPairs(args, grad).backward() : paired_backward(args, grad);
}

}  // namespace kge::KGE_TARGET
