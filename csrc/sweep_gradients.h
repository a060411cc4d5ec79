// The sweep's backward pass. Workers split the candidates as in the forward pass, and so own their gradients.
#pragma once

#include <span>

#include "sweep.h"

namespace kge::KGE_TARGET {

// Queries in a tile: deep enough for the product that sums over them, and still cache-sized.
constexpr int64_t kGradientQueries = 22 * kTileRows;

// The candidates' rows and gradients need room in the cache too.
constexpr int64_t kGradientBlockBytes = kBlockBytes * 3 / 4;

// Room for the tiles of some queries against all candidates, in the order in which each worker reads them. A
// spare vector follows each row. It is one allocation of the calling thread, whose pages malloc then reuses.
class KeptTiles {
 public:
  KeptTiles(const SweepArgs& args, int64_t queries, int workers) : queries_(queries) {
    const Sweeper sweeper(args, kGradientBlockBytes);
    block_size = sweeper.block_size;
    state_rows_ = sweeper.form->state_rows();
    int64_t blocks = 0;
    for (int worker = 0; worker < workers; ++worker) {
      const Range own = share(args.count, worker, workers, kPanel);
      shares_.push_back({own.begin, blocks});
      blocks += ceil_div(own.size(), block_size);
    }
    rows_ = buffer_.reserve(blocks * queries * (1 + state_rows_),
                            std::min(block_size, round_up(args.count, kPanel)) + kLanes);
  }

  // The tile with its scores and state in here, given the place of its first query.
  Tile hold(int worker, Tile tile, int64_t place) const {
    const int64_t block = shares_[worker].block + (tile.block.first - shares_[worker].candidate) / block_size;
    const Matrix rows = rows_.from_row(block * queries_ * (1 + state_rows_));
    tile.scores = rows.from_row(place);
    tile.state = rows.from_row(queries_ + place * state_rows_);
    return tile;
  }

  int64_t block_size;

 private:
  struct Start {
    int64_t candidate, block;
  };

  const int64_t queries_;
  int64_t state_rows_;
  std::vector<Start> shares_;
  Buffer buffer_;
  Matrix rows_;
};

class SweepGradients {
 public:
  explicit SweepGradients(const SortedSweep& sweep)
      : sweep_(sweep),
        args_(sweep.args),
        workers_(sweep_workers(args_, args_.count)),
        query_grad_(args_.queries, workers_) {
    zero_gradients({}, {args_.queries, args_.form.weights});
  }

  // Adds the gradients of the queries at some positions. For each worker, make_source(its candidates) returns
  // a function that writes a query's score gradients for a block: source(position, block, scores, gradients).
  // The scores exist only with `needs_scores`; they are recomputed unless they were `kept`.
  template <class F>
  void add(Range queries, bool needs_scores, const KeptTiles* kept, const F& make_source) {
    // Each worker has a copy of the weights' gradient, so relations' matrices come a few at a time.
    constexpr int64_t kCopiedElements = 1 << 20;
    const std::vector<Range> runs = runs_of_one_projection(args_, queries);
    Operand weights = args_.form.weights;
    const Ids rows = weights.ids;
    const size_t step = rows.data ? ceil_div(kCopiedElements, weights.table.width) : runs.size();
    std::vector<int64_t> slots(weights.table.rows);
    for (size_t n = 0; n < runs.size(); n += step) {
      const auto some = std::span(runs).subspan(n, std::min(step, runs.size() - n));
      const int64_t first = rows.data ? relation_at(args_, some[0].begin) : 0;
      if (rows.data) weights.table.rows = some.size();
      std::iota(slots.begin(), slots.end(), -first);
      SharedGradient weight_grad(weights, workers_);
      add_tiles(cut_into_tiles(some), queries.begin, needs_scores, kept, make_source, [&](int worker) {
        return Matrix{weight_grad.copy(worker).data,
                      weight_grad.copy(worker).stride,
                      {rows.data ? slots.data() : nullptr}};
      });
      weight_grad.add_up({rows.data + first});
    }
  }

  void finish() const { query_grad_.add_up(); }

 private:
  static std::vector<Range> cut_into_tiles(std::span<const Range> runs) {
    std::vector<Range> tiles;
    for (const Range run : runs) {
      for (int n = 0, parts = static_cast<int>(ceil_div(run.size(), kGradientQueries)); n < parts; ++n) {
        const Range part = share(run.size(), n, parts, kTileRows);
        tiles.push_back({run.begin + part.begin, run.begin + part.end});
      }
    }
    return tiles;
  }

  template <class F, class G>
  void add_tiles(const std::vector<Range>& tiles, int64_t first_kept, bool needs_scores,
                 const KeptTiles* kept, const F& make_source, const G& weight_grad_of) {
    const int64_t width = args_.queries.table.width;
    in_parallel(workers_, [&](int worker) {
      Sweeper sweeper(args_, kGradientBlockBytes);
      Form& form = *sweeper.form;
      const Candidates& candidates = sweeper.candidates;
      const Range range = share(args_.count, worker, workers_, kPanel);
      const bool rescores = !kept && (needs_scores || form.needs_scores());
      form.set_weight_gradient(weight_grad_of(worker));
      auto source = make_source(range);
      Buffer score_grads, query_grads, candidate_grads;
      for (int64_t first = range.begin; first < range.end; first += sweeper.block_size) {
        const int64_t count = std::min(sweeper.block_size, range.end - first);
        // Zeroing rows just before their first use saves a pass over them.
        for (const Operand& part : args_.candidates) {
          if (part.grad.data && !started_) zero_row(matrix(part.grad)[first], count * part.grad.width);
        }
        sweeper.load_rows({}, first, count, rescores);
        if (kept && form.needs_scores() && !form.prepare_backward(sweeper.block))
          sweeper.load_rows({}, first, count, true);
        const Matrix de = candidates.grad_in_place ? candidates.grad().from_row(first)
                                                   : candidate_grads.zeros(count, candidates.width);
        for (const Range part : tiles) {
          const int64_t b = part.begin;
          const Tile own = sweeper.tile(b, part.size()),
                     tile = kept ? kept->hold(worker, own, b - first_kept) : own;
          const Matrix g = score_grads.reserve(tile.count, own.scores.stride);
          if (rescores) form.score_tile(tile);
          for (int64_t i = 0; i < tile.count; ++i) {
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
          const Matrix dq = query_grads.zeros(tile.count, width), totals = query_grad_.copy(worker);
          const Ahead next = kept ? memory_of(tile.scores.from_row(tile.count), tile.count) : Ahead{};
          form.backward_tile(tile,
                             {g, dq, de, args_.queries.grad.data != nullptr, candidates.want_grad, next});
          for (int64_t i = 0; i < tile.count; ++i) add_row(totals[sweep_.number(b + i)], dq[i], width);
        }
        for (int64_t c = 0; c < count && !candidates.grad_in_place; ++c)
          candidates.add_to_grad(first + c, de[c]);
      }
    });
    started_ = true;
  }

  const SortedSweep& sweep_;
  const SweepArgs& args_;
  const int workers_;
  SharedGradient query_grad_;
  bool started_ = false;
};

inline void sweep_backward(const SweepArgs& args, const Table& score_grads) {
  const Matrix grad = matrix(score_grads);
  const int64_t queries = args.queries.table.rows;
  const SortedSweep sweep(args);
  SweepGradients grads(sweep);
  grads.add({0, queries}, false, nullptr, [&](Range) {
    return [&](int64_t b, const Block& block, const T*, T* g) {
      if (b + kLookAhead < queries)
        prefetch_row(grad[sweep.number(b + kLookAhead)] + block.first, block.count);
      copy_row(g, grad[sweep.number(b)] + block.first, block.count);
    };
  });
  grads.finish();
}

}  // namespace kge::KGE_TARGET
