// The sweep's reductions that select: filtered ranks and top-k.
#pragma once

#include "sets.h"
#include "sweep.h"

namespace kge::KGE_TARGET {

// Each query's score of its target, from the same tiles as all other scores, so that equal rows tie exactly.
inline std::vector<T> target_scores(const SweepArgs& args, Ids targets) {
  const Table& queries = args.queries.table;
  std::vector<T> scores(queries.rows);
  if (args.candidates.empty()) {
    for (int64_t b = 0; b < queries.rows; ++b) scores[b] = matrix(queries)[b][targets[b]];
    return scores;
  }
  const int workers = workers_for(ceil_div(queries.rows, kPanel),
                                  queries.rows * kPanel * pair_cost(args.form, queries.width));
  in_parallel(workers, [&](int worker) {
    Sweeper sweeper(args);
    const Range own = share(queries.rows, worker, workers, kPanel);
    for (int64_t b = own.begin; b < own.end; b += kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, own.end - b);
      sweeper.load(targets, b, count);
      const Tile tile = sweeper.tile(b, count);
      sweeper.form->score_tile(tile);
      for (int64_t i = 0; i < count; ++i) scores[b + i] = tile.scores[i][i];
    }
  });
  return scores;
}

// Test triples often ask the same query for different targets. Neighbours with equal rows and spans form a
// run, which is scored and filtered once. This returns where each starts, and then the number of queries.
inline std::vector<int64_t> runs_of_equal_queries(const Table& queries, Sets sets) {
  std::vector<int64_t> starts;
  const Matrix rows = matrix(queries);
  for (int64_t b = 0; b < queries.rows; ++b) {
    const int64_t* span = sets.spans ? sets.spans + 2 * b : nullptr;
    if (b == 0 || (span && !std::equal(span, span + 2, span - 2)) ||
        std::memcmp(rows[b - 1], rows[b], queries.width * sizeof(T))) {
      starts.push_back(b);
    }
  }
  starts.push_back(queries.rows);
  return starts;
}

inline bool sweep_rank(const SweepArgs& args, Ids targets, Sets excluded, int64_t competitors,
                       int64_t* counts) {
  const int64_t queries = args.queries.table.rows;
  const std::vector<T> thresholds = target_scores(args, targets);
  const std::vector<int64_t> runs = runs_of_equal_queries(args.queries.table, excluded);
  SweepArgs distinct = args;
  distinct.queries.ids = {runs.data()};
  distinct.queries.table.rows = runs.size() - 1;
  const int workers = sweep_workers(distinct, competitors);
  struct Tally {
    int64_t above = 0, tied = 0;
  };
  std::vector<Tally> tallies(workers * queries);
  std::atomic<bool> any_nan = std::any_of(thresholds.begin(), thresholds.end(), [](T x) { return x != x; });

  in_parallel(workers, [&](int worker) {
    const Range range = share(competitors, worker, workers, kPanel);
    SetCursors cursors(excluded, {0, queries}, range.begin);
    Tally* const own = tallies.data() + worker * queries;
    Mask largest{};
    sweep_range(distinct, range, [&](int64_t run, const Block& block, T* scores) KGE_LAMBDA {
      // Magnitudes order as their bits do, with NaN above all.
      Mask seen = largest;
      along(block.count, [&](auto at) KGE_LAMBDA {
        const Mask bits = (Mask)abs(at.load(scores));
        seen = bits > seen ? bits : seen;
      });
      largest = seen;
      // From here on, NaN marks what does not compete.
      constexpr T kOut = std::numeric_limits<T>::quiet_NaN();
      const int64_t padded = round_up(block.count, kLanes);
      std::fill(scores + block.count, scores + padded, kOut);
      cursors.in_block(runs[run], block, [&](int64_t c) { scores[c] = kOut; });
      for (int64_t b = runs[run], end = runs[run + 1]; b < end; ++b) {
        const T threshold = thresholds[b];
        Mask above{}, tied{};
        for (int64_t c = 0; c < padded; c += kLanes) {
          above = count_lanes(above, load(scores + c) > threshold);
          tied = count_lanes(tied, load(scores + c) == threshold);
        }
        const Int both = lane_sum(above + (tied << 16))[0];
        const uint64_t target = targets[b] - block.first;
        own[b].above += both & 0xffff;
        own[b].tied +=
            (both >> 16) - (target < static_cast<uint64_t>(block.count) && scores[target] == threshold);
      }
    });
    if (lane_sum(largest > (Mask)splat(kInfinity))[0]) any_nan = true;
  });

  std::fill_n(counts, 2 * queries, 0);
  for (int worker = 0; worker < workers; ++worker) {
    for (int64_t b = 0; b < queries; ++b) {
      counts[2 * b] += tallies[worker * queries + b].above;
      counts[2 * b + 1] += tallies[worker * queries + b].tied;
    }
  }
  return any_nan;
}

// The k best candidates offered so far, in a heap with the worst on top.
class Best {
 public:
  struct Entry {
    T score;
    int64_t id;
    bool operator<(const Entry& other) const {
      return score > other.score || (score == other.score && id < other.id);
    }
  };

  Best(Entry* storage, int64_t k, T floor) : entries(storage), bar(k ? floor : kInfinity), k_(k) {}

  // Ids must ascend, so that a later tie loses.
  KGE_INLINE bool admits(T score) const { return size < k_ || (k_ > 0 && score > entries[0].score); }

  void add(Entry entry) {
    if (size == k_) std::pop_heap(entries, entries + size--);
    entries[size++] = entry;
    std::push_heap(entries, entries + size);
    if (size == k_) bar = entries[0].score;
  }

  Entry* entries;
  int64_t size = 0;
  // No lower score is admitted.
  T bar;

 private:
  int64_t k_;
};

inline bool sweep_topk(const SweepArgs& args, Sets excluded, const void* floor, const Table& values,
                       int64_t* ids) {
  const int64_t queries = values.rows, k = values.width;
  const int workers = sweep_workers(args, args.count);
  std::vector<std::vector<Best>> best(workers);
  std::vector<std::unique_ptr<Best::Entry[]>> storage(workers);
  std::atomic<bool> any_nan = false;

  in_parallel(workers, [&](int worker) {
    const Range range = share(args.count, worker, workers, kPanel);
    const int64_t kept = std::min(k, range.size());
    storage[worker].reset(new Best::Entry[queries * kept]);
    for (int64_t b = 0; b < queries; ++b) {
      best[worker].emplace_back(storage[worker].get() + b * kept, kept,
                                floor ? *static_cast<const T*>(floor) : -kInfinity);
    }
    sweep_range(args, range, [&](int64_t b, const Block& block, const T* scores) KGE_LAMBDA {
      Best& own = best[worker][b];
      for (int64_t c = 0; c < block.count; c += kLanes) {
        for_candidates(lanes_not_below(load(scores + c), splat(own.bar)), c, block.count, [&](int64_t at) {
          if (scores[at] != scores[at]) {
            any_nan = true;
          } else if (own.admits(scores[at]) && !contains(excluded, b, block.first + at)) {
            own.add({scores[at], block.first + at});
          }
        });
      }
    });
  });

  const int mergers = workers_for(queries, 200.0 * queries * k * workers);
  in_parallel(mergers, [&](int merger) {
    std::vector<Best::Entry> all;
    const Range own = share(queries, merger, mergers);
    for (int64_t b = own.begin; b < own.end; ++b) {
      all.clear();
      for (const std::vector<Best>& part : best)
        all.insert(all.end(), part[b].entries, part[b].entries + part[b].size);
      std::sort(all.begin(), all.end());
      all.resize(k, {-kInfinity, -1});
      for (int64_t i = 0; i < k; ++i) {
        matrix(values)[b][i] = all[i].score;
        ids[b * k + i] = all[i].id;
      }
    }
  });
  return any_nan;
}

}  // namespace kge::KGE_TARGET
