// The sweep for reductions that only compare scores. Where a form can estimate its scores within a margin,
// most comparisons are decided from that. The pairs left in doubt are scored by the form's ordinary tile, so
// the results are always those of the exact scores.
#pragma once

#include <optional>

#include "sweep.h"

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

// One query's estimates for a block. Each is finite and within `margin` of key(score), or else NaN.
struct Estimates {
  T* values;
  T margin;
  Estimated what;

  KGE_INLINE T key(T score) const { return what == Estimated::kSquare ? score * std::abs(score) : score; }
};

// Each thread has its own. A Reduction has
// - take(query, block, scores), for exact scores, which it may overwrite;
// - sift(query, block, estimates, add) in its place, which adds a Doubt for each pair that it cannot decide;
// - is_moot(query, doubt), whether that pair's score is not needed after all, and kMayBeMoot;
// - settle(query, doubt, score) for the others, in any order;
// - sure_doubts(), how many pairs of each query need a score in any case.
// Its Doubt has a `candidate`, and costs about as much time as kDoubtCost pairs of an ordinary tile.
template <class Reduction>
class Screen {
  using Doubt = typename Reduction::Doubt;

 public:
  static constexpr int64_t kBytesPerQuery = kPanel * sizeof(Doubt) + 64;

  Screen(const SweepArgs& args, Reduction& reduction) : args_(args), reduction_(reduction), sweeper_(args) {}

  void sweep(Range range) {
    Form& form = *sweeper_.form;
    const int64_t queries = args_.queries.table.rows;
    const int64_t fewest =
        2 * kFewestCandidates + (kFewestCandidates + 2 * projection_cost_) * reduction_.sure_doubts();
    // Doubts keep their numbers in 32 bits.
    const bool worthwhile = queries >= kFewestQueries && range.size() >= fewest &&
                            std::max(range.end, args_.queries.ids[queries - 1]) <= INT32_MAX;
    const Estimated what = worthwhile ? form.estimated() : Estimated::kNothing;
    if (what != Estimated::kNothing) start_estimates();
    const auto estimating = [&](int64_t b) {
      return what != Estimated::kNothing && credit_ >= 0 && run_ends_[b] > b;
    };
    const auto height = [&](int64_t b) {
      return estimating(b) ? std::min<int64_t>(kRoughRows, run_ends_[b] - b) : kTileRows;
    };
    sweeper_.for_tiles(range, height, [&](int64_t first, const Tile& tile) {
      const bool sifted = estimating(first) && sift(first, tile, what);
      if (in_image_ && !(sifted && credit_ >= 0 && first + tile.count < run_ends_[first])) settle_batch();
      if (sifted) return;
      form.score_tile(tile);
      for (int64_t i = 0; i < tile.count; ++i) reduction_.take(first + i, tile.block, tile.scores[i]);
      credit_ += tile.count * tile.block.count / kPatience;
    });
    for (size_t b = 0; b < counts_.size(); ++b) {
      drop_moot(b);
      settle(b);
    }
    settle_batch();
  }

 private:
  // Below these, rounding the candidates or the queries costs what the estimates save.
  static constexpr int64_t kFewestQueries = 32, kFewestCandidates = 128;
  // In the time of a pair in an ordinary tile.
  static constexpr double kSavedByEstimate = 0.5, kMostCredit = 1e6;
  // After estimates have lost some time, this many times as much passes without them.
  static constexpr double kPatience = 32;

  void start_estimates() {
    if (!projection_) sweeper_.block_size *= 2;
    // Estimates are prepared anew for each projection.
    for (const Range run : runs_of_one_projection(args_, {0, args_.queries.table.rows}))
      run_ends_.resize(run.end, run.size() >= kFewestQueries ? run.end : 0);
    if (in_image_) {
      exact_args_.form = projection_->inner_form(args_.form);
      exact_args_.queries.table.width -= 1;
      exact_args_.candidates = {{{nullptr, 0, projection_->width, 0, args_.queries.table.dtype}}};
    } else {
      counts_.resize(args_.queries.table.rows);
      doubts_.reset(new Doubt[kPanel * stride()]);
    }
    exact_.emplace(exact_args_);
  }

  bool sift(int64_t first, const Tile& tile, Estimated what) {
    const Block& block = tile.block;
    if (prepared_ != block.first) sweeper_.form->prepare_estimates(block);
    prepared_ = block.first;
    T margins[kRoughRows];
    sweeper_.form->estimate_tile(tile, margins);
    // Margins cover rounding, so below this no score can overflow or be NaN.
    if (!std::all_of(margins, margins + tile.count, [](T margin) { return margin < 1e30; })) {
      credit_ = -static_cast<double>(tile.count * block.count);
      return false;
    }
    for (int64_t i = 0, b = first; i < tile.count; ++i, ++b) {
      int64_t added = 0;
      reduction_.sift(b, block, {tile.scores[i], margins[i], what}, [&](Doubt found) KGE_LAMBDA {
        ++added;
        if (in_image_) return add_to_batch(b, found);
        doubt(b, counts_[b]++) = found;
        if (counts_[b] == kPanel && drop_moot(b) > kPanel / 2) settle(b);
      });
      credit_ = std::min(kMostCredit, credit_ + kSavedByEstimate * block.count - doubt_cost_ * added);
    }
    return true;
  }

  // All queries' first doubts, then all second ones: memory is touched only as far as needed. The stride
  // spreads a query's over the cache's sets.
  int64_t stride() const { return counts_.size() | 8; }
  Doubt& doubt(int64_t b, int n) { return doubts_[n * stride() + b]; }

  int drop_moot(int64_t b) {
    int kept = 0;
    for (int n = 0; n < counts_[b]; ++n) {
      if (!reduction_.is_moot(b, doubt(b, n))) doubt(b, kept++) = doubt(b, n);
    }
    return counts_[b] = kept;
  }

  void settle(int64_t b) {
    for (int n = 0; n < counts_[b]; ++n) add_to_batch(b, doubt(b, n));
    counts_[b] = 0;
  }

  void add_to_batch(int64_t b, Doubt doubt) {
    batch_.queries[batch_.size] = b;
    batch_.doubts[batch_.size++] = doubt;
    if (batch_.size == kPanel) settle_batch();
  }

  void settle_batch() {
    if (batch_.size == 0) return;
    int64_t rows[kPanel], ids[kPanel];
    for (int64_t n = 0; n < batch_.size; ++n) {
      rows[n] = args_.queries.ids[batch_.queries[n]];
      ids[n] = batch_.doubts[n].candidate;
    }
    if (in_image_) {
      const Block& image = static_cast<const Projecting&>(*sweeper_.form).image();
      for (int64_t n = 0; n < batch_.size; ++n) image.row(ids[n] -= image.first);
      exact_args_.candidates[0].table.data = image.rows.data;
      exact_args_.candidates[0].table.stride = image.rows.stride;
    } else {
      credit_ -= batch_.size * projection_cost_;
    }
    score_pairs(*exact_, batch_.size, {rows}, {ids},
                [&](int64_t n, T score) { reduction_.settle(batch_.queries[n], batch_.doubts[n], score); });
    batch_.size = 0;
  }

  const SweepArgs& args_;
  Reduction& reduction_;
  Sweeper sweeper_;
  const std::optional<ProjectionSpec> projection_ = projection_of(args_);
  const int64_t projection_cost_ = projection_ ? projection_->cost(sweeper_.candidates.width) : 0;
  // A doubt that waits has its candidate projected again. That is wasted unless it may turn out moot, so
  // others are settled while the form holds the block's image, though fewer of them then share a query.
  const bool in_image_ = !Reduction::kMayBeMoot && projection_cost_ > 2 * Reduction::kDoubtCost;
  const double doubt_cost_ = Reduction::kDoubtCost * (in_image_ ? 2.5 : 1);
  // What exact_ scores.
  SweepArgs exact_args_ = args_;
  // Where the queries that share each one's estimates end, or 0 if they are too few.
  std::vector<int64_t> run_ends_;
  std::optional<Sweeper> exact_;
  // A query's doubts wait until they fill a panel.
  std::unique_ptr<Doubt[]> doubts_;
  std::vector<int> counts_;
  struct {
    int64_t size = 0, queries[kPanel];
    Doubt doubts[kPanel];
  } batch_;
  int64_t prepared_ = -1;
  // The time that estimates have saved of late. While it is negative, tiles are scored exactly.
  double credit_ = 0;
};

}  // namespace kge::KGE_TARGET
