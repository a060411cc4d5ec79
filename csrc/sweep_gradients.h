// The sweep's backward pass. Workers split the candidates as in the forward pass, and so own their gradients.
#pragma once

#include "sweep.h"

namespace kge::KGE_TARGET {

// Queries in a tile: deep enough for the product that sums over them, and still cache-sized.
constexpr int64_t kGradientQueries = 22 * kTileRows;

class SweepGradients {
 public:
  explicit SweepGradients(const SweepArgs& args)
      : args_(args),
        workers_(sweep_workers(args, args.count)),
        query_grad_(args.queries, workers_),
        weight_grad_(args.form.weights, workers_) {
    zero_gradients(args.candidates, {args.queries, args.form.weights});
  }

  // Adds the gradients of some queries. For each worker, make_source(its candidates) returns a function that
  // writes a query's score gradients for a block: source(query, block, scores, gradients). The scores exist
  // only with `needs_scores`; they are recomputed unless `kept` holds a padded row for each of these queries.
  template <class F>
  void add(Range queries, bool needs_scores, Matrix kept, const F& make_source) {
    const int tiles = static_cast<int>(ceil_div(queries.size(), kGradientQueries));
    const int64_t width = args_.queries.table.width;
    in_parallel(workers_, [&](int worker) {
      // The candidates' rows and gradients need room too.
      Sweeper sweeper(args_, kBlockBytes * 3 / 4);
      Form& form = *sweeper.form;
      const Candidates& candidates = sweeper.candidates;
      const Range range = share(args_.count, worker, workers_, kPanel);
      const bool rescores = kept.data ? form.needs_own_scoring() : needs_scores || form.needs_scores();
      form.set_weight_gradient(weight_grad_.copy(worker));
      auto source = make_source(range);
      Buffer score_grads, query_grads, candidate_grads;
      for (int64_t first = range.begin; tiles && first < range.end; first += sweeper.block_size) {
        const int64_t count = std::min(sweeper.block_size, range.end - first);
        sweeper.load_rows({}, first, count, rescores || form.needs_scores());
        const Matrix de = candidates.grad_in_place ? candidates.grad().from_row(first)
                                                   : candidate_grads.zeros(count, candidates.width);
        for (int n = 0; n < tiles; ++n) {
          const Range part = share(queries.size(), n, tiles, kTileRows);
          const int64_t b = queries.begin + part.begin;
          Tile tile = sweeper.tile(b, part.size());
          const Matrix g = score_grads.reserve(tile.count, tile.scores.stride);
          if (rescores) {
            form.score_tile(tile);
          } else if (kept.data) {
            tile.scores = kept.from_row(part.begin).from_column(first);
          }
          for (int64_t i = 0; i < tile.count; ++i) {
            if (kept.data && i + kLookAhead < tile.count) prefetch_row(tile.scores[i + kLookAhead], count);
            source(b + i, sweeper.block, tile.scores[i], g[i]);
            std::fill(g[i] + count, g[i] + sweeper.block.padded(), T{0});
          }
          if (args_.candidates.empty()) {
            // Given scores: a query's row is as long as the table, and its columns are this worker's alone.
            const Table& grad = args_.queries.grad;
            if (grad.data) form.backward_tile(tile, {g, matrix(grad).from_row(b), de, true, false});
            continue;
          }
          // Summing a block on its own keeps the rounding error from growing with N.
          const Matrix dq = query_grads.zeros(tile.count, width);
          form.backward_tile(tile, {g, dq, de, args_.queries.grad.data != nullptr, candidates.want_grad});
          for (int64_t i = 0; i < tile.count; ++i) add_row(query_grad_.copy(worker)[b + i], dq[i], width);
        }
        for (int64_t c = 0; c < count && !candidates.grad_in_place; ++c)
          candidates.add_to_grad(first + c, de[c]);
      }
    });
  }

  void finish() const {
    query_grad_.add_up();
    weight_grad_.add_up();
  }

 private:
  const SweepArgs& args_;
  const int workers_;
  SharedGradient query_grad_, weight_grad_;
};

// `grad` may have row numbers.
inline void add_score_gradients(const SweepArgs& args, Matrix grad) {
  const int64_t queries = args.queries.table.rows;
  SweepGradients grads(args);
  grads.add({0, queries}, false, {}, [&](Range) {
    return [&](int64_t b, const Block& block, const T*, T* g) {
      if (b + kLookAhead < queries) prefetch_row(grad[b + kLookAhead] + block.first, block.count);
      copy_row(g, grad[b] + block.first, block.count);
    };
  });
  grads.finish();
}

inline void sweep_backward(const SweepArgs& args, const Table& grad) {
  add_score_gradients(args, matrix(grad));
}

}  // namespace kge::KGE_TARGET
