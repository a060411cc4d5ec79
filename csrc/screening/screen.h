// The sweep for reductions that only compare scores. Where a form has a prefilter, its error bound decides
// most comparisons. The undecided pairs are rescored by the form's ordinary tile, so the results are always
// those of the exact scores.
#pragma once

#include <optional>

#include "../sweep/sweep.h"
#include "prefilters.h"

namespace kge::KGE_TARGET {

// Calls use(n, score) for up to kPanel pairs of rows queries[n] and ids[n]. Equal queries should be
// neighbours, since the candidates meet all of them.
template <class F>
void score_pairs(Sweeper& sweeper, int64_t count, Ids queries, Ids ids, const F& use) {
  int64_t distinct[kPanel], places[kPanel], rows = 0;
  for (int64_t n = 0; n < count; ++n) {
    if (n == 0 || queries[n] != queries[n - 1]) distinct[rows++] = queries[n];
    places[n] = rows - 1;
  }
  sweeper.load(ids, 0, count);
  const Tile tile = sweeper.tile(Ids{distinct}, rows);
  sweeper.form->score_tile(tile);
  for (int64_t n = 0; n < count; ++n) use(n, tile.scores[places[n]][n]);
}

// One query's approximate scores for a block. Each is finite and within `bound` of key(score), or else NaN.
struct Approximations {
  T* values;
  T bound;
  bool squares;

  KGE_INLINE T key(T score) const { return squares ? score * std::abs(score) : score; }
};

// Each thread has its own. A Reduction has
// - take(query, block, scores), for exact scores, which it may overwrite;
// - take_approximate(query, block, approximations, add) in its place, which adds each Undecided pair;
// - is_obsolete(query, pair), whether that pair's score is not needed after all, and kMayBeObsolete;
// - take_rescored(query, pair, score) for the others, in any order;
// - certain_rescores(), how many pairs of each query need a score in any case.
// An Undecided has a `candidate`, and costs about as much time as kRescoreCost pairs of an ordinary tile.
template <class Reduction>
class Screen {
  using Undecided = typename Reduction::Undecided;

 public:
  static constexpr int64_t kBytesPerQuery = kPanel * sizeof(Undecided) + 64;

  Screen(const SweepArgs& args, Reduction& reduction) : args_(args), reduction_(reduction), sweeper_(args) {}

  void sweep(Range range) {
    const int64_t queries = args_.queries.table.rows;
    const int64_t fewest =
        2 * kFewestCandidates + (kFewestCandidates + 2 * projection_cost_) * reduction_.certain_rescores();
    // Undecided pairs keep their numbers in 32 bits.
    if (queries >= kFewestQueries && range.size() >= fewest &&
        std::max(range.end, args_.queries.ids[queries - 1]) <= INT32_MAX) {
      start_prefilter();
    }
    const auto prefilters = [&](int64_t b) { return prefilter_ && credit_ >= 0 && run_ends_[b] > b; };
    const auto height = [&](int64_t b) {
      return prefilters(b) ? std::min<int64_t>(kPrefilterRows, run_ends_[b] - b) : kTileRows;
    };
    sweeper_.for_tiles(range, height, [&](int64_t first, const Tile& tile) {
      const bool done = prefilters(first) && approximate(first, tile);
      if (rescores_projected_ && !(done && credit_ >= 0 && first + tile.count < run_ends_[first]))
        rescore_batch();
      if (done) return;
      sweeper_.form->score_tile(tile);
      for (int64_t i = 0; i < tile.count; ++i) reduction_.take(first + i, tile.block, tile.scores[i]);
      credit_ += tile.count * tile.block.count / kPatience;
    });
    for (size_t b = 0; b < counts_.size(); ++b) {
      drop_obsolete(b);
      rescore(b);
    }
    rescore_batch();
  }

 private:
  // Below these, quantizing the candidates or the queries costs what the prefilter saves.
  static constexpr int64_t kFewestQueries = 32, kFewestCandidates = 128;
  // In the time of a pair in an ordinary tile.
  static constexpr double kSavedByPrefilter = 0.5, kMostCredit = 1e6;
  // After the prefilter has lost some time, this many times as much passes without it.
  static constexpr double kPatience = 32;

  void start_prefilter() {
    prefilter_ = make_prefilter(args_.form, args_.queries.table.width, sweeper_.candidates.width);
    if (!prefilter_) return;
    if (!projection_) sweeper_.block_size *= 2;
    // A block is quantized anew for each projection.
    for (const Range run : runs_of_one_projection(args_, {0, args_.queries.table.rows}))
      run_ends_.resize(run.end, run.size() >= kFewestQueries ? run.end : 0);
    if (rescores_projected_) {
      exact_args_.form = projection_->inner_form(args_.form);
      exact_args_.queries.table.width -= 1;
      exact_args_.candidates = {{as_table({}, 0, projection_->width)}};
    } else {
      counts_.resize(args_.queries.table.rows);
      waiting_.reset(new Undecided[kPanel * stride()]);
    }
    exact_.emplace(exact_args_);
  }

  bool approximate(int64_t first, const Tile& tile) {
    const Block& block = tile.block;
    T bounds[kPrefilterRows];
    prefilter_->approximate(tile, bounds);
    // Bounds cover rounding, so below this no score can overflow or be NaN.
    if (!std::all_of(bounds, bounds + tile.count, [](T bound) { return bound < 1e30; })) {
      credit_ = -static_cast<double>(tile.count * block.count);
      return false;
    }
    for (int64_t i = 0, b = first; i < tile.count; ++i, ++b) {
      // Many queries outgrow the cache, and a prefilter's tile is too short to hide their loads.
      if (b + tile.count < args_.queries.table.rows)
        prefetch_row(tile.queries[i + tile.count], args_.queries.table.width);
      int64_t added = 0;
      const Approximations own{tile.scores[i], bounds[i], prefilter_->squares};
      reduction_.take_approximate(b, block, own, [&](Undecided pair) KGE_LAMBDA {
        ++added;
        if (rescores_projected_) return add_to_batch(b, pair);
        waiting(b, counts_[b]++) = pair;
        if (counts_[b] == kPanel && drop_obsolete(b) > kPanel / 2) rescore(b);
      });
      credit_ = std::min(kMostCredit, credit_ + kSavedByPrefilter * block.count - rescore_cost_ * added);
    }
    return true;
  }

  // All queries' first pairs, then all second ones: memory is touched only as far as needed. The stride
  // spreads a query's over the cache's sets.
  int64_t stride() const { return counts_.size() | 8; }
  Undecided& waiting(int64_t b, int n) { return waiting_[n * stride() + b]; }

  int drop_obsolete(int64_t b) {
    int kept = 0;
    for (int n = 0; n < counts_[b]; ++n) {
      if (!reduction_.is_obsolete(b, waiting(b, n))) waiting(b, kept++) = waiting(b, n);
    }
    return counts_[b] = kept;
  }

  void rescore(int64_t b) {
    for (int n = 0; n < counts_[b]; ++n) add_to_batch(b, waiting(b, n));
    counts_[b] = 0;
  }

  void add_to_batch(int64_t b, Undecided pair) {
    batch_.queries[batch_.size] = b;
    batch_.pairs[batch_.size++] = pair;
    if (batch_.size == kPanel) rescore_batch();
  }

  void rescore_batch() {
    if (batch_.size == 0) return;
    int64_t rows[kPanel], ids[kPanel];
    for (int64_t n = 0; n < batch_.size; ++n) {
      rows[n] = args_.queries.ids[batch_.queries[n]];
      ids[n] = batch_.pairs[n].candidate;
    }
    if (rescores_projected_) {
      const Block& block = static_cast<const ProjectingPrefilter&>(*prefilter_).projected.block;
      for (int64_t n = 0; n < batch_.size; ++n) block.row(ids[n] -= block.first);
      exact_args_.candidates[0].table = as_table(block.rows, block.count, block.width);
    } else {
      credit_ -= batch_.size * projection_cost_;
    }
    score_pairs(*exact_, batch_.size, {rows}, {ids}, [&](int64_t n, T score) {
      reduction_.take_rescored(batch_.queries[n], batch_.pairs[n], score);
    });
    batch_.size = 0;
  }

  const SweepArgs& args_;
  Reduction& reduction_;
  Sweeper sweeper_;
  const std::optional<ProjectionSpec> projection_ = projection_of(args_);
  const int64_t projection_cost_ = projection_ ? projection_->cost(sweeper_.candidates.width) : 0;
  // A pair that waits has its candidate projected again. That is wasted unless it may turn out obsolete, so
  // others are rescored while the prefilter holds the projected block, though fewer of them then share a
  // query.
  const bool rescores_projected_ =
      !Reduction::kMayBeObsolete && projection_cost_ > 2 * Reduction::kRescoreCost;
  const double rescore_cost_ = Reduction::kRescoreCost * (rescores_projected_ ? 2.5 : 1);
  std::unique_ptr<Prefilter> prefilter_;
  // Where the queries that share each one's quantized block end, or 0 if they are too few.
  std::vector<int64_t> run_ends_;
  SweepArgs exact_args_ = args_;
  std::optional<Sweeper> exact_;
  // A query's undecided pairs wait until they fill a panel.
  std::unique_ptr<Undecided[]> waiting_;
  std::vector<int> counts_;
  struct {
    int64_t size = 0, queries[kPanel];
    Undecided pairs[kPanel];
  } batch_;
  // The time that the prefilter has saved of late. While it is negative, tiles are scored exactly.
  double credit_ = 0;
};

}  // namespace kge::KGE_TARGET
