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
    state_rows_ = sweeper.traits.state_rows;
    int64_t blocks = 0, widest = 0;
    for (int worker = 0; worker < workers; ++worker) {
      const Range own = share(args.count, worker, workers, kPanel);
      shares_.push_back({own.begin, blocks});
      blocks += ceil_div(own.size(), block_size);
      widest = std::max(widest, std::min(block_size, round_up(own.size(), kPanel)));
    }
    rows_ = buffer_.reserve(blocks * queries * (1 + state_rows_), widest + kLanes);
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
      : sweep_(sweep), args_(sweep.args), workers_(sweep_workers(args_, args_.count)) {
    zero_gradients({}, {args_.queries, args_.form.weights});
  }

  // Adds the gradients of the queries at some positions. For each worker, make_source(its part) returns a
  // function that writes a query's score gradients for a block: source(position, block, scores, gradients).
  // The scores exist only with `needs_scores`; they are recomputed unless they were `kept`.
  template <class F>
  void add(Range queries, bool needs_scores, const KeptTiles* kept, const F& make_source) {
    const std::vector<Range> tiles = cut_into_tiles(runs_of_one_projection(args_, queries));
    std::span<const Range> left = tiles;
    // Even without queries, a pass zeroes the candidates' gradients.
    do {
      const Pass pass = first_pass(left);
      run(pass, queries.begin, needs_scores, kept, make_source);
      left = left.subspan(pass.tiles.size());
    } while (!left.empty());
  }

 private:
  // The tiles of one pass over the candidates. Each worker has a copy of the gradients of their queries, and
  // of the rows of the weights that they use.
  struct Pass {
    std::span<const Range> tiles;
    std::vector<int64_t> queries, weight_rows;
    // Of each row of the weights in that copy.
    std::vector<int64_t> slots;
  };

  Pass first_pass(std::span<const Range> tiles) const {
    const Operand& weights = args_.form.weights;
    const auto projection = projection_of(args_);
    Pass pass;
    pass.slots.assign(weights.table.rows, -1);
    const auto use = [&](int64_t row) {
      if (pass.slots[row] >= 0) return;
      pass.slots[row] = pass.weight_rows.size();
      pass.weight_rows.push_back(weights.ids[row]);
    };
    const int64_t shared = projection ? projection->shared_rows() : weights.table.rows;
    for (int64_t row = 0; row < shared; ++row) use(row);
    size_t count = 0;
    for (; count < tiles.size(); ++count) {
      const int64_t elements = (tiles[count].end - tiles[0].begin) * args_.queries.table.width +
                               (pass.weight_rows.size() - shared) * weights.table.width;
      if (count && elements * int64_t{sizeof(T)} > bytes_per_worker(workers_)) break;
      if (projection) use(relation_at(args_, tiles[count].begin));
      for (int64_t b = tiles[count].begin; b < tiles[count].end; ++b)
        pass.queries.push_back(sweep_.number(b));
    }
    pass.tiles = tiles.first(count);
    return pass;
  }

  static std::vector<Range> cut_into_tiles(const std::vector<Range>& runs) {
    std::vector<Range> tiles;
    for (const Range run : runs) {
      for (int n = 0, parts = static_cast<int>(ceil_div(run.size(), kGradientQueries)); n < parts; ++n) {
        const Range part = share(run.size(), n, parts, kTileRows);
        tiles.push_back({run.begin + part.begin, run.begin + part.end});
      }
    }
    return tiles;
  }

  template <class F>
  void run(const Pass& pass, int64_t first_kept, bool needs_scores, const KeptTiles* kept,
           const F& make_source) {
    const int64_t width = args_.queries.table.width;
    const Range queries = pass.tiles.empty() ? Range{} : Range{pass.tiles[0].begin, pass.tiles.back().end};
    SharedGradient query_grad(args_.queries.grad, queries.size(), width, workers_),
        weight_grad(args_.form.weights.grad, pass.weight_rows.size(), args_.form.weights.table.width,
                    workers_);
    in_parallel(workers_, [&](int worker) {
      const Matrix dw = weight_grad.copy(worker);
      Sweeper sweeper(args_, kGradientBlockBytes, {dw.data, dw.stride, {pass.slots.data()}});
      TileForm& form = *sweeper.form;
      const Candidates& candidates = sweeper.candidates;
      const Range range = share(args_.count, worker, workers_, kPanel);
      const bool rescores = !kept && (needs_scores || sweeper.traits.backward_reads_results());
      auto source = make_source(SweepPart{queries, range});
      Buffer score_grads, query_grads, candidate_grads;
      for (int64_t first = range.begin; first < range.end; first += sweeper.block_size) {
        const int64_t count = std::min(sweeper.block_size, range.end - first);
        // Zeroing rows just before their first use saves a pass over them.
        for (const Operand& part : args_.candidates) {
          if (part.grad.data && !started_) zero_row(matrix(part.grad)[first], count * part.grad.width);
        }
        sweeper.load_rows({}, first, count, rescores);
        const Matrix de = candidates.grad_in_place ? candidates.grad().from_row(first)
                                                   : candidate_grads.zeros(count, candidates.width);
        for (const Range part : pass.tiles) {
          const int64_t b = part.begin;
          const Tile own = sweeper.tile(b, part.size()),
                     tile = kept ? kept->hold(worker, own, b - first_kept) : own;
          const Matrix g = score_grads.reserve(tile.count, own.scores.stride);
          if (rescores) form.score_tile(tile);
          for (int64_t i = 0; i < tile.count; ++i) {
            // The products read the rows in strips, which the hardware's prefetcher does not follow.
            const Range cold = b == queries.begin ? share(count, i, tile.count) : Range{};
            for (int64_t c = cold.begin; c < cold.end; ++c) candidates.prefetch(first + c);
            if (kept && i + kLookAhead < tile.count) prefetch_row(tile.scores[i + kLookAhead], count);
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
          const Matrix dq = query_grads.zeros(tile.count, width), totals = query_grad.copy(worker);
          form.backward_tile(tile, {g, dq, de, args_.queries.grad.data != nullptr, candidates.want_grad});
          for (int64_t i = 0; i < tile.count; ++i) add_row(totals[b + i - queries.begin], dq[i], width);
        }
        for (int64_t c = 0; c < count && !candidates.grad_in_place; ++c)
          candidates.add_to_grad(first + c, de[c]);
      }
    });
    query_grad.add_up({pass.queries.data()});
    weight_grad.add_up({pass.weight_rows.data()});
    started_ = true;
  }

  const SortedSweep& sweep_;
  const SweepArgs& args_;
  const int workers_;
  bool started_ = false;
};

inline void sweep_backward(const SweepArgs& args, const Table& score_grads) {
  const Matrix grad = matrix(score_grads);
  const int64_t queries = args.queries.table.rows;
  const SortedSweep sweep(args);
  SweepGradients grads(sweep);
  grads.add({0, queries}, false, nullptr, [&](SweepPart) {
    return [&](int64_t b, const Block& block, const T*, T* g) {
      if (b + kLookAhead < queries)
        prefetch_row(grad[sweep.number(b + kLookAhead)] + block.first, block.count);
      copy_row(g, grad[sweep.number(b)] + block.first, block.count);
    };
  });
}

}  // namespace kge::KGE_TARGET
