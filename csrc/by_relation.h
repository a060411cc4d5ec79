// The sweeps' entry points. Where the form projects its candidates, they run the ordinary kernels on a copy
// of the queries that is sorted by relation, and put the results back in the given order.
#pragma once

#include "losses.h"
#include "rank.h"
#include "relation_order.h"
#include "topk.h"

namespace kge::KGE_TARGET {

class RelationSweep {
 public:
  static bool suits(const SweepArgs& args) { return projection_of(args).has_value(); }

  explicit RelationSweep(const SweepArgs& given)
      : args(given),
        given_(given),
        relations_(given.queries.table, given.form.weights),
        shared_(projection_of(given)->shared_rows()) {
    Table& queries = args.queries.table;
    queries = like(queries, query_buffer_.reserve(queries.rows, queries.width));
    for (int64_t n = 0; n < queries.rows; ++n)
      copy_row(matrix(queries)[n], matrix(given.queries.table)[order()[n]], queries.width);
    renumber({0, std::ssize(relations_.rows)}, args.form.weights);
  }

  Ids order() const { return {relations_.order.data()}; }

  // Arrays with `width` elements for each query, from the given order and back to it.
  template <class X>
  std::vector<X> sorted(const X* given, int64_t width = 1) const {
    std::vector<X> result(given ? relations_.order.size() * width : 0);
    for (size_t n = 0; given && n < relations_.order.size(); ++n)
      std::copy_n(given + order()[n] * width, width, result.data() + n * width);
    return result;
  }
  template <class X>
  void restore(X* results, int64_t width = 1) const {
    const std::vector<X> copy(results, results + relations_.order.size() * width);
    for (size_t n = 0; n < relations_.order.size(); ++n)
      std::copy_n(copy.data() + n * width, width, results + order()[n] * width);
  }

  // The sets of the sorted queries from `first` on.
  Sets sets(Sets given, int64_t first = 0) {
    if (!given.spans) return given;
    if (spans_.empty()) spans_ = sorted(given.spans, 2);
    return {spans_.data() + 2 * first, given.members};
  }
  LossSpec loss(LossSpec given, int64_t first = 0) {
    given.positives = sets(given.positives, first);
    return given;
  }

  // Calls backward(arguments, first query, whether an earlier call has started the candidates' gradient) for
  // a few relations at a time, and adds up the gradients that it writes. Each worker has a copy of the
  // weights' gradient, which so stays small.
  template <class F>
  void in_pieces(const F& backward) {
    const Operand &queries = given_.queries, &weights = given_.form.weights;
    const int64_t relations = relations_.rows.size();
    const int64_t fitting = std::max<int64_t>(1, kPieceElements / weights.table.width);
    const int pieces = static_cast<int>(std::max<int64_t>(1, ceil_div(relations, fitting)));
    zero_gradients({}, {queries, weights});
    Buffer buffers[2];
    for (int i = 0; i < pieces; ++i) {
      const Range own = share(relations, i, pieces);
      const int64_t first = relations_.starts[own.begin];
      SweepArgs piece = args;
      piece.queries.table.data = matrix(args.queries.table)[first];
      piece.queries.table.rows = relations_.starts[own.end] - first;
      renumber(own, piece.form.weights);
      divert(piece.queries, buffers[0]);
      divert(piece.form.weights, buffers[1]);
      backward(piece, first, i > 0);
      add(piece.queries.grad, queries.grad, {order().data + first});
      add(piece.form.weights.grad, weights.grad, {rows_.data()}, shared_);
    }
  }

  SweepArgs args;

 private:
  static constexpr int64_t kPieceElements = 1 << 20;

  static Table like(const Table& table, Matrix rows) {
    return {rows.data, table.rows, table.width, rows.stride, KGE_DOUBLE ? Dtype::kFloat64 : Dtype::kFloat32};
  }

  // Leaves of the weights only the rows that these relations use, in the order of their queries.
  void renumber(Range relations, Operand& weights) {
    const Table& queries = args.queries.table;
    rows_.resize(shared_);
    std::iota(rows_.begin(), rows_.end(), 0);
    for (int64_t i = relations.begin; i < relations.end; ++i) {
      for (int64_t n = relations_.starts[i]; n < relations_.starts[i + 1]; ++n)
        matrix(queries)[n][queries.width - 1] = rows_.size();
      rows_.push_back(relations_.rows[i]);
    }
    weights.table.rows = rows_.size();
    weights.ids = {rows_.data()};
  }

  // A kernel overwrites the gradients that it is given.
  static void divert(Operand& x, Buffer& buffer) {
    if (x.grad.data) x.grad = like(x.table, {buffer.reserve(x.table.rows * x.table.width), x.table.width});
  }

  // The row numbers are distinct, except that the first `repeated` may come again.
  static void add(const Table& from, const Table& to, Ids rows, int64_t repeated = 0) {
    if (!from.data) return;
    const auto add_rows = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) add_row(matrix(to)[rows[i]], matrix(from)[i], from.width);
    };
    add_rows(0, repeated);
    const int workers = workers_for(from.rows, kTrafficCost * from.rows * from.width);
    in_parallel(workers, [&](int worker) {
      const Range own = share(from.rows - repeated, worker, workers);
      add_rows(repeated + own.begin, repeated + own.end);
    });
  }

  const SweepArgs& given_;
  const RelationOrder relations_;
  const int64_t shared_;
  Buffer query_buffer_;
  std::vector<int64_t> rows_, spans_;
};

inline void sweep_by_relation(const SweepArgs& args, const Table& out) {
  if (!RelationSweep::suits(args)) return sweep(args, out);
  const RelationSweep sorted(args);
  store_scores(sorted.args, {matrix(out).data, out.stride, sorted.order()});
}

inline void sweep_backward_by_relation(const SweepArgs& args, const Table& grad) {
  if (!RelationSweep::suits(args)) return sweep_backward(args, grad);
  RelationSweep sorted(args);
  sorted.in_pieces([&](const SweepArgs& piece, int64_t first, bool started) {
    add_score_gradients(piece, {matrix(grad).data, grad.stride, {sorted.order().data + first}}, started);
  });
}

inline bool sweep_rank_by_relation(const SweepArgs& args, Ids targets, Sets excluded, int64_t competitors,
                                   int64_t* counts) {
  if (!RelationSweep::suits(args)) return sweep_rank(args, targets, excluded, competitors, counts);
  RelationSweep sorted(args);
  const bool any_nan = sweep_rank(sorted.args, {sorted.sorted(targets.data).data()}, sorted.sets(excluded),
                                  competitors, counts);
  sorted.restore(counts, 2);
  return any_nan;
}

inline bool sweep_topk_by_relation(const SweepArgs& args, Sets excluded, const void* floor,
                                   const Table& values, int64_t* ids) {
  if (!RelationSweep::suits(args)) return sweep_topk(args, excluded, floor, values, ids);
  RelationSweep sorted(args);
  const bool any_nan = sweep_topk(sorted.args, sorted.sets(excluded), floor, values, ids);
  sorted.restore(matrix(values).data, values.width);
  sorted.restore(ids, values.width);
  return any_nan;
}

inline void sweep_loss_by_relation(const SweepArgs& args, const LossSpec& loss, void* losses,
                                   void* normalizers) {
  if (!RelationSweep::suits(args)) return sweep_loss(args, loss, losses, normalizers);
  RelationSweep sorted(args);
  sweep_loss(sorted.args, sorted.loss(loss), losses, normalizers);
  sorted.restore(static_cast<T*>(losses));
  sorted.restore(static_cast<T*>(normalizers), 2);
}

inline void sweep_loss_backward_by_relation(const SweepArgs& args, const LossSpec& loss, const void* grad,
                                            const void* normalizers) {
  if (!RelationSweep::suits(args)) return sweep_loss_backward(args, loss, grad, normalizers);
  RelationSweep sorted(args);
  const std::vector<T> own_grad = sorted.sorted(static_cast<const T*>(grad)),
                       own_normalizers = sorted.sorted(static_cast<const T*>(normalizers), 2);
  sorted.in_pieces([&](const SweepArgs& piece, int64_t first, bool started) {
    sweep_loss_backward(piece, sorted.loss(loss, first), own_grad.data() + first,
                        own_normalizers.data() + 2 * first, started);
  });
}

inline void sweep_loss_gradients_by_relation(const SweepArgs& args, const LossSpec& loss, void* losses) {
  if (!RelationSweep::suits(args)) return sweep_loss_gradients(args, loss, losses);
  RelationSweep sorted(args);
  // On entry these are the losses' gradients.
  std::ranges::copy(sorted.sorted(static_cast<T*>(losses)), static_cast<T*>(losses));
  sorted.in_pieces([&](const SweepArgs& piece, int64_t first, bool started) {
    sweep_loss_gradients(piece, sorted.loss(loss, first), static_cast<T*>(losses) + first, started);
  });
  sorted.restore(static_cast<T*>(losses));
}

}  // namespace kge::KGE_TARGET
