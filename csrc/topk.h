// The sweep's reduction to each query's k best candidates.
#pragma once

#include "screen.h"
#include "sets.h"

namespace kge::KGE_TARGET {

// The k best candidates offered so far, in a heap with the worst on top.
class Best {
 public:
  struct Entry {
    T score;
    int64_t id;
    bool operator<(const Entry& other) const {
      return (score > other.score) | ((score == other.score) & (id < other.id));
    }
  };

  Best(Entry* storage, int64_t k, T floor) : entries(storage), bar(k ? floor : kInfinity), k_(k) {}

  KGE_INLINE bool admits(Entry entry) const {
    return size < k_ ? entry.score >= bar : k_ > 0 && entry < entries[0];
  }

  void add(Entry entry) {
    if (size < k_) {
      entries[size++] = entry;
      std::push_heap(entries, entries + size);
    } else {
      int64_t hole = 0;
      for (int64_t child = 1; child < size; hole = child, child = 2 * child + 1) {
        child += child + 1 < size && entries[child] < entries[child + 1];
        if (!(entry < entries[child])) break;
        entries[hole] = entries[child];
      }
      entries[hole] = entry;
    }
    if (size == k_) bar = entries[0].score;
  }

  Entry* entries;
  int64_t size = 0;
  // No lower score is admitted.
  T bar;

 private:
  int64_t k_;
};

// One worker's best candidates for each query.
class Selection {
 public:
  struct Doubt {
    uint32_t candidate;
    T key_at_most;
  };
  // Most doubts are overtaken by later candidates, and would have cost time as exact scores too.
  static constexpr double kDoubtCost = 4;
  static constexpr bool kMayBeMoot = true;

  Selection(int64_t queries, int64_t k, T floor, Sets excluded)
      : k_(k), storage_(new Best::Entry[2 * queries * k]), excluded_(excluded) {
    for (int64_t b = 0; b < queries; ++b) {
      best.emplace_back(storage_.get() + b * k, k, floor);
      surely_.emplace_back(storage_.get() + (queries + b) * k, k, -kInfinity);
    }
  }

  KGE_INLINE void take(int64_t b, const Block& block, const T* scores) {
    Best& own = best[b];
    for (int64_t c = 0; c < block.count; c += kLanes) {
      for_candidates(lanes_not_below(load(scores + c), splat(own.bar)), c, block.count, [&](int64_t at) {
        const Best::Entry entry{scores[at], block.first + at};
        if (entry.score != entry.score) saw_nan = true;
        if (own.admits(entry) && !contains(excluded_, b, entry.id)) own.add(entry);
      });
    }
  }

  template <class F>
  KGE_INLINE void sift(int64_t b, const Block& block, Estimates estimates, const F& add) {
    Best& sure = surely_[b];
    const T exact_bar = estimates.key(best[b].bar), *values = estimates.values, margin = estimates.margin;
    T lowest = std::max(exact_bar, sure.bar);
    if (lowest == -kInfinity) lowest = first_bar(b, block, values) - margin;
    for (int64_t c = 0; c < block.count; c += kPanel) {
      const Vec bar = splat(std::max(lowest, sure.bar) - margin);
      uint64_t lanes = 0;
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        lanes |= uint64_t{lanes_not_below(load(values + c + n * kLanes), bar)} << n * kLanes;
      });
      for_candidates(lanes, c, block.count, [&](int64_t at) {
        const Best::Entry least{values[at] - margin, block.first + at};
        if (contains(excluded_, b, least.id)) return;
        add({static_cast<uint32_t>(least.id), values[at] + margin});
        if (sure.admits(least)) sure.add(least);
      });
    }
  }

  int64_t sure_doubts() const { return k_; }
  bool is_moot(int64_t b, const Doubt& doubt) const { return doubt.key_at_most < surely_[b].bar; }

  void settle(int64_t b, const Doubt& doubt, T score) {
    saw_nan |= score != score;
    if (Best& own = best[b]; own.admits({score, doubt.candidate})) own.add({score, doubt.candidate});
  }

  std::vector<Best> best;
  bool saw_nan = false;

 private:
  // A value that k candidates outside the set reach, from the largest in each lane of the panels. Without it,
  // several times k would pass through the heap.
  T first_bar(int64_t b, const Block& block, const T* values) const {
    const int64_t needed = k_ + count_in(excluded_, b, {block.first, block.first + block.count});
    if (needed > kPanel / 2) return -kInfinity;
    Vec largest[kTileVectors], bar = splat(-kInfinity);
    std::fill_n(largest, kTileVectors, bar);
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
      bar = reached[n] >= static_cast<Int>(needed) ? max(bar, largest[n]) : bar;
    });
    return across_lanes(bar, [](Vec x, Vec y) KGE_LAMBDA { return max(x, y); })[0];
  }

  const int64_t k_;
  const std::unique_ptr<Best::Entry[]> storage_;
  const Sets excluded_;
  // The best lower bounds that estimates gave.
  std::vector<Best> surely_;
};

inline bool sweep_topk(const SweepArgs& given, Sets excluded, const void* floor, const Table& values,
                       int64_t* ids) {
  const SortedSweep sorted(given, projection_of(given).has_value());
  const SweepArgs& args = sorted.args;
  const std::vector<int64_t> spans = sorted.sorted(excluded.spans, 2);
  if (excluded.spans) excluded.spans = spans.data();
  const int64_t queries = values.rows, k = values.width;
  const int workers = sweep_workers(args, args.count);
  std::vector<std::unique_ptr<Selection>> parts(workers);
  in_parallel(workers, [&](int worker) {
    const Range range = share(args.count, worker, workers, kPanel);
    parts[worker] = std::make_unique<Selection>(queries, std::min(k, range.size()),
                                                floor ? *static_cast<const T*>(floor) : -kInfinity, excluded);
    Screen(args, *parts[worker]).sweep(range);
  });

  const int mergers = workers_for(queries, 200.0 * queries * k * workers);
  in_parallel(mergers, [&](int merger) {
    std::vector<Best::Entry> all;
    const Range own = share(queries, merger, mergers);
    for (int64_t b = own.begin; b < own.end; ++b) {
      all.clear();
      for (const auto& part : parts)
        all.insert(all.end(), part->best[b].entries, part->best[b].entries + part->best[b].size);
      std::sort(all.begin(), all.end());
      all.resize(k, {-kInfinity, -1});
      for (int64_t i = 0; i < k; ++i) {
        matrix(values)[sorted.number(b)][i] = all[i].score;
        ids[sorted.number(b) * k + i] = all[i].id;
      }
    }
  });
  return std::any_of(parts.begin(), parts.end(), [](const auto& part) { return part->saw_nan; });
}

}  // namespace kge::KGE_TARGET
