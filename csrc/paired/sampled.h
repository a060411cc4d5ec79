// The paired kernel where each query has many sampled candidates. The queries are folded up front, so that
// the pairs can run in a better order than the given one:
//  - sorted by candidate, for forms that wait for memory. A chunk of queries stays in the second-level cache
//    while the table passes by once, in order.
//  - as one tile for each query, for forms that wait for arithmetic.
#pragma once

#include <numeric>

#include "../fold/fold.h"
#include "../sweep/sweep.h"
#include "pair_scorer.h"

namespace kge::KGE_TARGET {

inline int paired_workers(const PairedArgs& args, int64_t pairs) {
  return workers_for(pairs, kTrafficCost * pairs * pair_cost(args.form, Candidates(args.candidates).width));
}

class Sampled {
 public:
  static bool suits(const PairedArgs& args, const Table& scores, int workers, bool backward) {
    const Operand& table = args.candidates[0];
    if (!table.ids.data || scores.rows < workers || scores.width > kChunkPairs) return false;
    if (prefers_tiles(args.form)) return scores.width >= workers * kPanel / 2;
    // Sorting pays where rows are used again. Narrow rows that stay in the cache repay it in backward only.
    const int64_t cached = kCachedBytes / (table.table.width * sizeof(T));
    return scores.width >= 8 && (backward || table.table.width >= kWideRow || table.table.rows > cached) &&
           std::min(scores.rows, cached) * scores.width >= 2 * table.table.rows &&
           table.table.rows <= kChunkPairs;
  }

  // `scores` is the result, or its gradient.
  Sampled(const PairedArgs& args, const Table& scores, int workers)
      : args_(args),
        ids_(args.candidates[0].ids),
        scores_(matrix(scores)),
        count_(scores.width),
        workers_(workers),
        queries_(folded(args.fold, scores.rows, query_buffer_)) {}

  void forward() const {
    in_parallel(workers_, [&](int worker) {
      const Range own = share(queries_.rows, worker, workers_);
      prefers_tiles(args_.form) ? score_tiles(own) : score_sorted(own);
    });
  }

  // A pair belongs to the owner of its candidate.
  void backward() const {
    const Operand& weights = args_.form.weights;
    std::vector<Table> started;
    if (prefers_tiles(args_.form)) {
      started = zero_gradients(args_.candidates, {weights});
    } else {
      for (const Operand& part : args_.candidates) started.push_back(part.grad);
    }
    Buffer buffer;
    const Table query_grads =
        as_table(buffer.zeros(queries_.rows, queries_.width), queries_.rows, queries_.width);
    SharedGradient weight_grad(weights, workers_);
    // All workers but the first have a copy of the queries' gradients, for a chunk of them at a time.
    const int64_t bytes = query_grads.rows * query_grads.stride * sizeof(T);
    const int chunks = std::clamp<int64_t>(ceil_div(bytes, bytes_per_worker(workers_)), 1, queries_.rows);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Range rows = share(queries_.rows, chunk, chunks);
      const Table totals = as_table(matrix(query_grads).from_row(rows.begin), rows.size(), query_grads.width);
      SharedGradient copies(totals, rows.size(), totals.width, workers_);
      in_parallel(workers_, [&](int worker) {
        const Matrix dq = worker ? copies.copy(worker) : matrix(totals), dw = weight_grad.copy(worker);
        prefers_tiles(args_.form) ? backward_tiles(worker, rows, dq, dw) : backward_sorted(worker, rows, dq);
      });
      copies.add_up();
    }
    weight_grad.add_up();
    add_fold_gradients(args_.fold, query_grads, started);
  }

 private:
  static constexpr int64_t kCachedBytes = 850 << 10, kWideRow = 128, kLongRun = 16, kFewPairs = 1 << 14;

  // A chunk's pairs are counted in 32 bits.
  static constexpr int64_t kChunkPairs = 1 << 24;

  // Calls visit(first query, pairs, count) for chunks of these queries, with the pairs whose ids lie in
  // `own`, sorted by id. A Pair is {id, query less the first, note(query)(column)}.
  template <class Pair, class Note, class Visit>
  KGE_INLINE void in_order_of_ids(Range queries, Range own, const Note& note, const Visit& visit) const {
    // Longer runs gain little, and their pairs would leave the cache while they are sorted.
    const int64_t enough = std::clamp(kLongRun * args_.candidates[0].table.rows, kFewPairs, kChunkPairs);
    const int64_t fitting =
        std::clamp<int64_t>(kCachedBytes / (queries_.stride * sizeof(T)), 1, ceil_div(enough, count_));
    const int chunks = static_cast<int>(ceil_div(queries.size(), fitting));
    const int64_t most = std::min(fitting, queries.size()), columns = count_;
    const uint32_t lowest = own.begin, ids_owned = own.size();
    // The columns that each query owns, and where those of the next start.
    const std::unique_ptr<uint32_t[]> owned(new uint32_t[most * columns + 1]);
    std::vector<uint32_t> ends(most), starts;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Range part = share(queries.size(), chunk, chunks);
      const int64_t first = queries.begin + part.begin;
      starts.assign(ids_owned + 1, 0);
      uint32_t count = 0;
      for (int64_t b = 0; b < part.size(); ends[b++] = count) {
        const int64_t* ids = ids_.data + (first + b) * columns;
        const uint32_t before = count;
        for (uint32_t column = 0; column < columns; ++column) {
          prefetch_list(ids, column);
          owned[count] = column;
          count += static_cast<uint32_t>(ids[column]) - lowest < ids_owned;
        }
        for (uint32_t n = before; n < count; ++n) ++starts[ids[owned[n]] - lowest + 1];
      }
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      const std::unique_ptr<Pair[]> sorted(new Pair[count]);
      for (uint32_t b = 0, n = 0; b < part.size(); ++b) {
        const int64_t* ids = ids_.data + (first + b) * columns;
        const auto notes = note(first + b);
        for (const uint32_t end = ends[b]; n < end; ++n) {
          const uint32_t column = owned[n], id = ids[column];
          sorted[starts[id - lowest]++] = {id, b, notes(column)};
        }
      }
      visit(first, sorted.get(), count);
    }
  }

  void score_sorted(Range own) const {
    struct Pair {
      uint32_t candidate, query, column;
    };
    PairScorer scorer(args_, queries_.width);
    const int64_t rows = args_.candidates[0].table.rows;
    in_order_of_ids<Pair>(
        own, {0, rows}, [](int64_t) { return [](uint32_t column) { return column; }; },
        [&](int64_t first, const Pair* pairs, int64_t count) KGE_LAMBDA {
          const Matrix queries = matrix(queries_).from_row(first), scores = scores_.from_row(first);
          for (int64_t n = 0; n < count; ++n) {
            const Pair pair = pairs[n];
            if (n && pair.candidate != pairs[n - 1].candidate)
              scorer.prefetch(std::min(pair.candidate + kLookAhead, rows - 1));
            scores[pair.query][pair.column] = scorer.score(queries[pair.query], pair.candidate);
          }
        });
  }

  // A range of ids that holds about this worker's share of the pairs, judging by a sample.
  Range ids_of(int worker) const {
    constexpr int64_t kSample = 1021;
    std::vector<int64_t> sample(kSample);
    for (int64_t i = 0; i < kSample; ++i) sample[i] = ids_[i * (queries_.rows * count_) / kSample];
    const auto bound = [&](int at) {
      if (at == 0 || at == workers_) return at ? args_.candidates[0].table.rows : 0;
      const auto place = sample.begin() + kSample * at / workers_;
      std::nth_element(sample.begin(), place, sample.end());
      return *place;
    };
    return {bound(worker), bound(worker + 1)};
  }

  void backward_sorted(int worker, Range rows, Matrix dq) const {
    PairScorer scorer(args_, queries_.width);
    const Matrix queries = matrix(queries_);
    const Range own = ids_of(worker);
    // Zeroing a gradient's rows just before their first use saves a pass over it.
    int64_t zeroed = rows.begin ? own.end : own.begin;
    const auto zero_to = [&](int64_t end) {
      for (const Operand& part : args_.candidates) {
        if (part.grad.data) zero_row(matrix(part.grad)[zeroed], (end - zeroed) * part.grad.width);
      }
      zeroed = end;
    };
    in_order_of_ids<PairRun::Pair>(
        rows, own,
        [&](int64_t b) {
          return [g = scores_[b]](int64_t column) {
            prefetch_list(g, column);
            return g[column];
          };
        },
        [&](int64_t first, const PairRun::Pair* pairs, int64_t count) KGE_LAMBDA {
          for (int64_t n = 0, end = 0; n < count; n = end) {
            const int64_t id = pairs[n].candidate;
            while (end < std::min(count, n + kMaxPairRun) && pairs[end].candidate == id) ++end;
            scorer.prefetch(std::min(id + kLookAhead, own.end - 1));
            if (id >= zeroed) zero_to(id + 1);
            scorer.backward(
                {pairs + n, end - n, queries[first], nullptr, dq[first - rows.begin], nullptr, dq.stride});
          }
        });
    scorer.release();
    zero_to(own.end);
  }

  SweepArgs as_sweep() const { return {{queries_, {}, {}}, args_.candidates, count_, args_.form}; }

  void score_tiles(Range own) const {
    const SweepArgs args = as_sweep();
    Sweeper sweeper(args);
    for (int64_t b = own.begin; b < own.end; ++b) {
      for (int64_t first = 0; first < count_; first += kPanel) {
        const int64_t pair = b * count_ + first, count = std::min<int64_t>(kPanel, count_ - first);
        for (int64_t n = pair; n < pair + count; ++n) sweeper.candidates.prefetch(ids_[n]);
        sweeper.load(ids_, pair, count, !sweeper.traits.takes_rows_alone);
        const Tile tile = sweeper.tile(b, 1);
        sweeper.form->score_tile(tile);
        copy_row(scores_[b] + first, tile.scores[0], tile.block.count);
      }
    }
  }

  void backward_tiles(int worker, Range rows, Matrix dq, Matrix weight_grad) const {
    const SweepArgs args = as_sweep();
    Sweeper sweeper(args, kBlockBytes, weight_grad);
    TileForm& form = *sweeper.form;
    const bool rescores = sweeper.traits.backward_reads_results(),
               rows_alone = sweeper.traits.takes_rows_alone;
    const Candidates& candidates = sweeper.candidates;
    std::vector<int64_t> columns, ids;
    Buffer candidate_grads;
    for (int64_t b = rows.begin; b < rows.end; ++b) {
      const int64_t owned = select_owned(columns, ids_, b * count_, count_, worker, workers_);
      ids.resize(owned);
      for (int64_t c = 0; c < owned; ++c) ids[c] = ids_[b * count_ + columns[c]];
      for (int part = 0, parts = ceil_div(owned, kPanel); part < parts; ++part) {
        const Range own = share(owned, part, parts);
        T g[kPanel] = {};
        for (int64_t c = 0; c < own.size(); ++c) g[c] = scores_[b][columns[own.begin + c]];
        sweeper.load_rows({ids.data()}, own.begin, own.size(), rescores && !rows_alone);
        const bool in_place = candidates.grad_in_place && rows_alone;
        const Matrix de =
            in_place ? Matrix{candidates.grad().data, candidates.grad().stride, {ids.data() + own.begin}}
                     : candidate_grads.zeros(own.size(), candidates.width);
        for (int64_t c = own.begin; c < own.end; ++c) candidates.prefetch_grad(ids[c]);
        const Tile tile = sweeper.tile(b, 1);
        if (rescores) form.score_tile(tile);
        form.backward_tile(tile, {{g, kPanel}, dq.from_row(b - rows.begin), de, true, candidates.want_grad});
        for (int64_t c = own.begin; !in_place && c < own.end; ++c)
          candidates.add_to_grad(ids[c], de[c - own.begin]);
      }
    }
  }

  const PairedArgs& args_;
  const Ids ids_;
  const Matrix scores_;
  const int64_t count_;
  const int workers_;
  Buffer query_buffer_;
  const Table queries_;
};

}  // namespace kge::KGE_TARGET
