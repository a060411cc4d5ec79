// The sweep's reduction to filtered ranks.
#pragma once

#include <numeric>

#include "../sweep/csr.h"
#include "screen.h"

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
      int64_t rows[kPanel];
      std::iota(rows, rows + kPanel, b);
      score_pairs(sweeper, std::min<int64_t>(kPanel, own.end - b), {rows}, {targets.data + b},
                  [&](int64_t n, T score) { scores[b + n] = score; });
    }
  });
  return scores;
}

// Test triples often ask the same query for different targets. Neighbours with equal rows and offsets form a
// run, which is scored and filtered once. This returns where each starts, and then the number of queries.
inline std::vector<int64_t> runs_of_equal_queries(const Table& queries, Csr csr) {
  std::vector<int64_t> starts;
  const Matrix rows = matrix(queries);
  for (int64_t b = 0; b < queries.rows; ++b) {
    const int64_t* offsets = csr.offsets ? csr.offsets + 2 * b : nullptr;
    if (b == 0 || (offsets && !std::equal(offsets, offsets + 2, offsets - 2)) ||
        std::memcmp(rows[b - 1], rows[b], queries.width * sizeof(T))) {
      starts.push_back(b);
    }
  }
  starts.push_back(queries.rows);
  return starts;
}

// One worker's counts of the candidates that score above each query's target, and that tie with it.
class alignas(kCacheLine) Ranking {
 public:
  struct Undecided {
    uint32_t candidate, query;
  };
  static constexpr double kRescoreCost = 16;
  static constexpr bool kMayBeObsolete = false;

  // Of `count` runs of equal queries, which start at `runs`.
  Ranking(const int64_t* runs, int64_t count, const T* thresholds, Ids targets, Csr excluded,
          int64_t first_candidate)
      : runs_(runs),
        thresholds_(thresholds),
        targets_(targets),
        tallies_(runs[count] - runs[0]),
        excluded_(excluded, {runs[0], runs[count]}, first_candidate) {}

  KGE_INLINE void take(int64_t run, const Block& block, T* scores) {
    Vec seen = largest_;
    along(block.count, [&](auto at) KGE_LAMBDA { seen = larger_magnitude(seen, abs(at.load(scores))); });
    largest_ = seen;
    const int64_t padded = strike_out(run, block, scores, kNaN);
    for (int64_t b = runs_[run], end = runs_[run + 1]; b < end; ++b) {
      const T threshold = thresholds_[b];
      Mask above{}, tied{};
      for (int64_t c = 0; c < padded; c += kLanes) {
        above = count_lanes(above, load(scores + c) > threshold);
        tied = count_lanes(tied, load(scores + c) == threshold);
      }
      const Int both = lane_sum(above + (tied << 16))[0];
      const uint64_t target = targets_[b] - block.first;
      tally(b).above += both & 0xffff;
      tally(b).tied +=
          (both >> 16) - (target < static_cast<uint64_t>(block.count) && scores[target] == threshold);
    }
  }

  template <class F>
  KGE_INLINE void take_approximate(int64_t run, const Block& block, Approximations approximate,
                                   const F& add) {
    const T* values = approximate.values;
    const int64_t padded = strike_out(run, block, approximate.values, -kInfinity);
    for (int64_t b = runs_[run], end = runs_[run + 1]; b < end; ++b) {
      const T key = approximate.key(thresholds_[b]);
      const Vec low = splat(key - approximate.bound), high = splat(key + approximate.bound);
      Mask above{};
      // Undecided pairs are rare and fall anywhere, so they are noted without a branch.
      uint64_t panels = 0, lanes[2 * kMaxBlock / kPanel];
      for (int64_t p = 0; p * kPanel < padded; ++p) {
        uint64_t within = 0;
        unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
          const Vec x = load(values + p * kPanel + n * kLanes);
          above = count_lanes(above, x > high);
          within |= uint64_t{lanes_not_outside(x, low, high)} << n * kLanes;
        });
        lanes[p] = within;
        panels |= uint64_t{within != 0} << p;
      }
      for (; panels; panels &= panels - 1) {
        const int p = __builtin_ctzll(panels);
        for_candidates(lanes[p], p * kPanel, block.count, [&](int64_t at) {
          if (values[at] != -kInfinity && block.first + at != targets_[b])
            add({static_cast<uint32_t>(block.first + at), static_cast<uint32_t>(b)});
        });
      }
      tally(b).above += lane_sum(above)[0];
    }
  }

  int64_t certain_rescores() const { return 0; }
  bool is_obsolete(int64_t, const Undecided&) const { return false; }

  void take_rescored(int64_t, const Undecided& pair, T score) {
    if (score != score) largest_ = splat(kNaN);
    tally(pair.query).above += score > thresholds_[pair.query];
    tally(pair.query).tied += score == thresholds_[pair.query];
  }

  bool saw_nan() const { return std::isnan(largest_lane(largest_)); }

  void add_to(int64_t* counts, Ids order) const {
    for (size_t i = 0; i < tallies_.size(); ++i) {
      counts[2 * order[runs_[0] + i]] += tallies_[i].above;
      counts[2 * order[runs_[0] + i] + 1] += tallies_[i].tied;
    }
  }

 private:
  struct Tally {
    int64_t above = 0, tied = 0;
  };

  KGE_INLINE Tally& tally(int64_t b) { return tallies_[b - runs_[0]]; }

  // Overwrites what does not compete, up to whole panels, whose length it returns.
  KGE_INLINE int64_t strike_out(int64_t run, const Block& block, T* scores, T mark) {
    std::fill(scores + block.count, scores + block.padded(), mark);
    excluded_.in_block(runs_[run], block, [&](int64_t c) { scores[c] = mark; });
    return block.padded();
  }

  const int64_t* runs_;
  const T* thresholds_;
  const Ids targets_;
  std::vector<Tally> tallies_;
  CsrCursors excluded_;
  Vec largest_{};
};

inline bool sweep_rank(const SweepArgs& given, Ids targets, Csr excluded, int64_t competitors,
                       int64_t* counts) {
  const SortedSweep sorted(given, projection_of(given).has_value());
  const SweepArgs& args = sorted.args;
  const std::vector<int64_t> sorted_targets = sorted.sorted(targets.data, 1),
                             offsets = sorted.sorted(excluded.offsets, 2);
  targets.data = sorted_targets.data();
  if (excluded.offsets) excluded.offsets = offsets.data();
  const int64_t queries = args.queries.table.rows;
  const std::vector<T> thresholds = target_scores(args, targets);
  const std::vector<int64_t> runs = runs_of_equal_queries(args.queries.table, excluded);
  SweepArgs distinct = args;
  distinct.queries.ids = {runs.data()};
  distinct.queries.table.rows = runs.size() - 1;
  const auto parts = split_sweep(distinct, competitors, Screen<Ranking>::kBytesPerQuery);
  std::vector<std::unique_ptr<Ranking>> rankings(parts.size());
  in_parallel(parts.size(), [&](int worker) {
    const auto [own, range] = parts[worker];
    rankings[worker] = std::make_unique<Ranking>(&runs[own.begin], own.size(), thresholds.data(), targets,
                                                 excluded, range.begin);
    Screen(with_queries(distinct, own), *rankings[worker]).sweep(range);
  });

  bool any_nan = std::any_of(thresholds.begin(), thresholds.end(), [](T x) { return x != x; });
  std::fill_n(counts, 2 * queries, 0);
  for (const auto& ranking : rankings) {
    ranking->add_to(counts, sorted.order());
    any_nan |= ranking->saw_nan();
  }
  return any_nan;
}

}  // namespace kge::KGE_TARGET
