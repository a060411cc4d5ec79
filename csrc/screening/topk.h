// The sweep's reduction to each query's k best candidates.
#pragma once

#include "../sweep/csr.h"
#include "best.h"
#include "screen.h"

namespace kge::KGE_TARGET {

// One worker's best candidates for each query.
class Selection {
 public:
  struct Undecided {
    uint32_t candidate;
    T key_at_most;
  };
  // Most undecided pairs are overtaken by later candidates, and would have cost time as exact scores too.
  static constexpr double kRescoreCost = 4;
  static constexpr bool kMayBeObsolete = true;

  Selection(int64_t queries, int64_t k, T floor, Csr excluded)
      : k_(k), entries_(new Entry[2 * queries * k]), bounds_(new T[queries * k]), excluded_(excluded) {
    for (int64_t b = 0; b < queries; ++b) {
      best.emplace_back(entries_.get() + 2 * b * k, k, floor);
      lower_bounds_.emplace_back(bounds_.get() + b * k, k);
    }
  }

  KGE_INLINE void take(int64_t b, const Block& block, const T* scores) {
    Best& own = best[b];
    for (int64_t c = 0; c < block.count; c += kPanel) {
      for_candidates(reaching(scores + c, own.least()), c, block.count, [&](int64_t at) {
        if (!contains(excluded_, b, block.first + at)) offer(own, scores[at], block.first + at);
        saw_nan |= scores[at] != scores[at];
      });
    }
  }

  template <class F>
  KGE_INLINE void take_approximate(int64_t b, const Block& block, Approximations approximate, const F& add) {
    KthLargest& sure = lower_bounds_[b];
    const T exact_threshold = approximate.key(best[b].least()), *values = approximate.values,
            bound = approximate.bound;
    T lowest = std::max(exact_threshold, sure.value);
    if (lowest == -kInfinity) lowest = first_threshold(b, block, values) - bound;
    for (int64_t c = 0; c < block.count; c += kPanel) {
      const uint64_t lanes = reaching(values + c, std::max(lowest, sure.value) - bound);
      for_candidates(lanes, c, block.count, [&](int64_t at) {
        if (contains(excluded_, b, block.first + at)) return;
        add({static_cast<uint32_t>(block.first + at), values[at] + bound});
        sure.offer(values[at] - bound);
      });
    }
  }

  int64_t certain_rescores() const { return k_; }
  bool is_obsolete(int64_t b, const Undecided& pair) const {
    return pair.key_at_most < lower_bounds_[b].value;
  }

  void take_rescored(int64_t b, const Undecided& pair, T score) {
    saw_nan |= score != score;
    offer(best[b], score, pair.candidate);
  }

  std::vector<Best> best;
  bool saw_nan = false;

 private:
  static KGE_INLINE void offer(Best& own, T score, int64_t id) {
    if (const Entry x = entry(score, id); x < own.threshold) own.add(x);
  }

  // A bit for each value of a panel that is not below the threshold.
  static KGE_INLINE uint64_t reaching(const T* values, T threshold) {
    uint64_t lanes = 0;
    unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
      lanes |= uint64_t{lanes_not_below(load(values + n * kLanes), splat(threshold))} << n * kLanes;
    });
    return lanes;
  }

  // A value that k candidates outside the filter reach, from the largest in each lane of the panels. Without
  // it, several times k would pass through the heap.
  T first_threshold(int64_t b, const Block& block, const T* values) const {
    const int64_t needed = k_ + count_in(excluded_, b, {block.first, block.first + block.count});
    if (needed > kPanel / 2) return -kInfinity;
    Vec largest[kTileVectors], threshold = splat(-kInfinity);
    std::fill_n(largest, kTileVectors, threshold);
    for (int64_t c = 0; c + kPanel <= block.count; c += kPanel) {
      unroll<kTileVectors>([&](auto n)
                               KGE_LAMBDA { largest[n] = max(load(values + c + n * kLanes), largest[n]); });
    }
    Mask reached[kTileVectors] = {};
    for (int i = 0; i < kPanel; ++i) {
      const T other = largest[i / kLanes][i % kLanes];
      unroll<kTileVectors>([&](auto n)
                               KGE_LAMBDA { reached[n] = count_lanes(reached[n], other >= largest[n]); });
    }
    unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
      threshold = reached[n] >= static_cast<Int>(needed) ? max(threshold, largest[n]) : threshold;
    });
    return across_lanes(threshold, [](Vec x, Vec y) KGE_LAMBDA { return max(x, y); })[0];
  }

  const int64_t k_;
  const std::unique_ptr<Entry[]> entries_;
  const std::unique_ptr<T[]> bounds_;
  const Csr excluded_;
  // Of the scores that the prefilter has seen.
  std::vector<KthLargest> lower_bounds_;
};

inline bool sweep_topk(const SweepArgs& given, Csr excluded, const void* floor, const Table& values,
                       int64_t* ids) {
  if (static_cast<uint64_t>(given.count) > kNoId)
    throw std::invalid_argument("top-k takes fewer than 2^32 candidates, got " + std::to_string(given.count));
  const SortedSweep sorted(given, projection_of(given).has_value());
  const SweepArgs& args = sorted.args;
  const std::vector<int64_t> offsets = sorted.sorted(excluded.offsets, 2);
  if (excluded.offsets) excluded.offsets = offsets.data();
  const int64_t queries = values.rows, k = values.width;
  const auto parts =
      split_sweep(args, args.count, k * (2 * sizeof(Entry) + sizeof(T)) + Screen<Selection>::kBytesPerQuery);
  std::vector<std::unique_ptr<Selection>> selections(parts.size());
  in_parallel(parts.size(), [&](int worker) {
    const auto [own, range] = parts[worker];
    selections[worker] = std::make_unique<Selection>(
        own.size(), std::min(k, range.size()), floor ? *static_cast<const T*>(floor) : -kInfinity,
        Csr{excluded.offsets ? excluded.offsets + 2 * own.begin : nullptr, excluded.indices});
    Screen(with_queries(args, own), *selections[worker]).sweep(range);
  });

  constexpr double kMergeCost = 200;
  in_shares(queries, kMergeCost * queries * k * parts.size(), [&](Range own) {
    std::vector<Entry> all;
    InterruptCheck interrupts(kMergeCost);
    for (int64_t b = own.begin; b < own.end; ++b) {
      all.clear();
      for (size_t i = 0; i < parts.size(); ++i) {
        if (b < parts[i].queries.begin || b >= parts[i].queries.end) continue;
        const Best& best = selections[i]->best[b - parts[i].queries.begin];
        all.insert(all.end(), best.entries, best.entries + best.size);
      }
      interrupts.count(all.size());
      sort_between(all.data(), all.data(), all.data() + std::min<int64_t>(k, all.size()),
                   all.data() + all.size());
      all.resize(k, entry(-kInfinity, kNoId));
      for (int64_t i = 0; i < k; ++i) {
        matrix(values)[sorted.number(b)][i] = score_of(all[i]);
        ids[sorted.number(b) * k + i] = id_of(all[i]);
      }
    }
  });
  return std::any_of(selections.begin(), selections.end(), [](const auto& x) { return x->saw_nan; });
}

}  // namespace kge::KGE_TARGET
