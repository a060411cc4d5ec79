// The paired kernel where each query has many sampled candidates. The queries are folded up front, so that
// the pairs can run in a better order than the given one:
//  - sorted by candidate, for forms that wait for memory. A chunk of queries stays in the second-level cache
//    while the table passes by once, in order.
//  - as one tile for each query, for forms that wait for arithmetic.
#pragma once

#include <numeric>

#include "fold.h"
#include "pairs.h"
#include "sweep.h"

namespace kge::KGE_TARGET {

inline int paired_workers(const PairedArgs& args, int64_t pairs) {
  return workers_for(pairs, kTrafficCost * pairs * pair_cost(args.form, Candidates(args.candidates).width));
}

class Sampled {
 public:
  static bool suits(const PairedArgs& args, const Table& scores, int workers) {
    const Operand& table = args.candidates[0];
    if (!table.ids.data || scores.rows < workers || scores.width > kChunkPairs) return false;
    if (prefers_tiles(args.form)) return scores.width >= workers * kPanel / 2;
    // Sorting pays where rows are used again, and would have left the cache by then.
    const int64_t cached = kCachedBytes / (table.table.width * sizeof(T));
    return scores.width >= 8 && table.table.rows > cached &&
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
        queries_(table(query_buffer_, scores.rows, Fold(args.fold).width)) {
    fold(args.fold, queries_);
  }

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
    const Table query_grads = table(buffer, queries_.rows, queries_.width);
    std::fill_n(matrix(query_grads).data, query_grads.rows * query_grads.stride, T{0});
    SharedGradient dq({queries_, {}, query_grads}, workers_);
    SharedGradient weight_grad(weights, workers_);
    in_parallel(workers_, [&](int worker) {
      const Matrix own = worker ? dq.copy(worker) : matrix(query_grads), dw = weight_grad.copy(worker);
      prefers_tiles(args_.form) ? backward_tiles(worker, own, dw) : backward_sorted(worker, own);
    });
    dq.add_up();
    weight_grad.add_up();
    add_fold_gradients(args_.fold, query_grads, started);
  }

 private:
  static constexpr int64_t kCachedBytes = 850 << 10;

  // A chunk's pairs are counted in 32 bits.
  static constexpr int64_t kChunkPairs = 1 << 24;

  class Stream {
   public:
    Stream(const Table& table, Range rows, int64_t steps)
        : start_(address(table, 0)),
          row_bytes_(address(table, 1) - start_),
          ahead_{address(table, rows.begin)},
          lines_(2 * rows.size() * row_bytes_ / kCacheLine / (steps + 1) + 1) {}

    KGE_INLINE void advance(int64_t row) {
      constexpr int64_t kRowsAhead = 24;
      ahead_ = {std::max(ahead_.begin, start_ + row * row_bytes_), start_ + (row + kRowsAhead) * row_bytes_};
      ahead_.fetch(lines_);
    }

   private:
    const char* start_;
    int64_t row_bytes_;
    Ahead ahead_;
    int64_t lines_;
  };

  static Table table(Buffer& buffer, int64_t rows, int64_t width) {
    const Matrix m = buffer.reserve(rows, width);
    return {m.data, rows, width, m.stride, KGE_DOUBLE ? Dtype::kFloat64 : Dtype::kFloat32};
  }

  // Calls visit(query, id, note(query, column)) for the pairs of these queries whose ids lie in `own`.
  template <class Note, class Visit>
  KGE_INLINE void in_order_of_ids(Range queries, Range own, const Note& note, const Visit& visit) const {
    struct Pair {
      // The query counts from the start of its chunk.
      uint32_t id, query;
      decltype(note(0, 0)) extra;
    };
    const int64_t fitting =
        std::clamp<int64_t>(kCachedBytes / (queries_.stride * sizeof(T)), 1, kChunkPairs / count_);
    const int chunks = static_cast<int>(ceil_div(queries.size(), fitting));
    const std::unique_ptr<Pair[]> sorted(new Pair[std::min(fitting, queries.size()) * count_ + 1]);
    std::vector<uint32_t> starts;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Range part = share(queries.size(), chunk, chunks);
      const int64_t first = queries.begin + part.begin, *ids = ids_.data + first * count_;
      const int64_t all = part.size() * count_;
      // A counting sort into runs of a few rows, or of one if rows are copied. Ids outside `own` come last,
      // and all take the same place.
      int shift = Candidates(args_.candidates).in_place ? 2 : 0;
      while (own.size() >> shift > all) ++shift;
      const uint64_t others = (own.size() >> shift) + 1, size = own.size();
      const auto run_of = [&](int64_t id) KGE_LAMBDA {
        const uint64_t at = id - own.begin, outside = -uint64_t{at >= size};
        return std::min((at | outside) >> shift, others);
      };
      starts.assign(others + 2, 0);
      for (int64_t i = 0; i < all; ++i) {
        prefetch_list(ids, i);
        ++starts[run_of(ids[i]) + 1];
      }
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      const uint32_t count = starts[others];
      for (uint32_t b = 0; b < part.size(); ++b) {
        for (int64_t column = 0; column < count_; ++column, ++ids) {
          sorted[std::min(starts[run_of(*ids)]++, count)] = {static_cast<uint32_t>(*ids), b,
                                                             note(first + b, column)};
        }
      }
      // The rows come in order, so every few pairs fetch their share of them, a little ahead of their use.
      constexpr uint32_t kPairsPerFetch = 4;
      std::vector<Stream> streams;
      for (const Operand& x : args_.candidates) {
        for (const Table& rows : {x.table, x.grad}) {
          if (rows.data && rows.stride <= 2 * rows.width)
            streams.emplace_back(rows, own, count / kPairsPerFetch);
        }
      }
      for (uint32_t n = 0; n < count; ++n) {
        for (size_t i = 0; n % kPairsPerFetch == 0 && i < streams.size(); ++i)
          streams[i].advance(sorted[n].id);
        visit(first + sorted[n].query, sorted[n].id, sorted[n].extra);
      }
    }
  }

  void score_sorted(Range own) const {
    PairScorer scorer(args_, queries_.width);
    const Matrix queries = matrix(queries_);
    in_order_of_ids(
        own, {0, args_.candidates[0].table.rows},
        [](int64_t, int64_t column) { return static_cast<uint32_t>(column); },
        [&](int64_t b, int64_t id, uint32_t column)
            KGE_LAMBDA { scores_[b][column] = scorer.score(queries[b], id); });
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

  void backward_sorted(int worker, Matrix dq) const {
    PairScorer scorer(args_, queries_.width);
    const Matrix queries = matrix(queries_);
    const Range own = ids_of(worker);
    // Zeroing a gradient's rows just before their first use saves a pass over it.
    int64_t zeroed = own.begin;
    const auto zero_to = [&](int64_t end) {
      for (const Operand& part : args_.candidates) {
        if (part.grad.data) zero_row(matrix(part.grad)[zeroed], (end - zeroed) * part.grad.width);
      }
      zeroed = end;
    };
    in_order_of_ids(
        {0, queries_.rows}, own,
        [&](int64_t b, int64_t column) {
          prefetch_list(scores_[b], column);
          return scores_[b][column];
        },
        [&](int64_t b, int64_t id, T g) KGE_LAMBDA {
          if (id >= zeroed) zero_to(std::min(own.end, id + 8));
          scorer.backward(queries[b], id, g, dq[b]);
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
        sweeper.load(ids_, b * count_ + first, std::min<int64_t>(kPanel, count_ - first));
        const int64_t next = b * count_ + first + sweeper.block.count;
        for (int64_t pair = next; pair < std::min(next + kPanel, own.end * count_); ++pair)
          sweeper.candidates.prefetch(ids_[pair]);
        const Tile tile = sweeper.tile(b, 1);
        sweeper.form->score_tile(tile);
        copy_row(scores_[b] + first, tile.scores[0], tile.block.count);
      }
    }
  }

  void backward_tiles(int worker, Matrix dq, Matrix weight_grad) const {
    const SweepArgs args = as_sweep();
    Sweeper sweeper(args);
    Form& form = *sweeper.form;
    const Candidates& candidates = sweeper.candidates;
    form.set_weight_gradient(weight_grad);
    std::vector<int64_t> columns;
    Buffer candidate_grads;
    for (int64_t b = 0; b < queries_.rows; ++b) {
      const int64_t owned = select_owned(columns, ids_, b * count_, count_, worker, workers_);
      for (int64_t first = 0; first < owned; first += kPanel) {
        const int64_t count = std::min<int64_t>(kPanel, owned - first);
        int64_t ids[kPanel];
        T g[kPanel] = {};
        for (int64_t c = 0; c < count; ++c) {
          ids[c] = ids_[b * count_ + columns[first + c]];
          g[c] = scores_[b][columns[first + c]];
        }
        sweeper.load_rows({ids}, 0, count, form.needs_scores());
        const Tile tile = sweeper.tile(b, 1);
        if (form.needs_scores()) form.score_tile(tile);
        const Matrix de = candidate_grads.zeros(count, candidates.width);
        form.backward_tile(tile, {{g, kPanel}, dq.from_row(b), de, true, candidates.want_grad});
        for (int64_t c = 0; c < count; ++c) {
          if (c + 2 * kLookAhead < count) candidates.prefetch_grad(ids[c + 2 * kLookAhead]);
          candidates.add_to_grad(ids[c], de[c]);
        }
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
