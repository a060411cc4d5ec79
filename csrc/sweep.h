// The sweep: B queries against N candidates, a tile of scores at a time.
//
// Workers split the candidates. Each transposes a block of its share once, and runs all queries past it while
// it sits in the second-level cache. A reduction sees each query's scores in the order of the candidates.
#pragma once

#include "forms/make_form.h"
#include "workers.h"

namespace kge::KGE_TARGET {

// Reductions rely on this bound for their counters and products.
constexpr int64_t kMaxBlock = 32 * kLanes;
// Half a second-level cache. Processors with AVX-512 have larger ones.
constexpr int64_t kBlockBytes = (kVectorBytes == 64 ? 512 : 256) << 10;

// A worker's form, and the block of candidates that it holds.
class Sweeper {
 public:
  explicit Sweeper(const SweepArgs& args, int64_t block_bytes = kBlockBytes)
      : candidates(args.candidates),
        form(make_form(args.form, args.queries.table.width, candidates.width)),
        queries_{matrix(args.queries.table).data, args.queries.table.stride, args.queries.ids} {
    const int64_t fitting = block_bytes / (sizeof(T) * std::max<int64_t>(1, candidates.width));
    // A single tile of queries reads each panel once, so it may as well stay in the first-level cache.
    const bool once = args.queries.table.rows <= kTileRows && candidates.width > 0;
    block_size = once ? kPanel : std::clamp<int64_t>(fitting / kPanel * kPanel, kPanel, kMaxBlock);
  }

  // Takes up the candidates ids[first], ... for score_tile.
  void load(Ids ids, int64_t first, int64_t count) {
    if (form->needs_rows()) return load_rows(ids, first, count, true);
    block = {first, count, candidates.width, {}, panels_.reserve(round_up(count, kPanel) * candidates.width)};
    int64_t column = 0;
    for (const Operand& part : candidates.parts) {
      pack(view_rows(part.table, ids, first, count, rows_), count, part.table.width, block.line(0, column),
           block.width);
      column += part.table.width;
    }
    form->prepare(block);
  }

  // The same for backward_tile, and with `panels` for score_tile too.
  void load_rows(Ids ids, int64_t first, int64_t count, bool panels) {
    block = {first, count, candidates.width, {}, nullptr};
    if (candidates.width == 0) return;
    if (candidates.in_place && !ids.data) {
      block.rows = candidates.values().from_row(first);
    } else {
      block.rows = rows_.reserve(count, block.width);
      for (int64_t c = 0; c < count; ++c) {
        if (c + kLookAhead < count) candidates.prefetch(ids[first + c + kLookAhead]);
        candidates.read(block.rows[c], ids[first + c]);
      }
    }
    if (!panels) return;
    block.panels = panels_.reserve(block.padded() * block.width);
    pack(block.rows, count, block.width, block.panels, block.width);
    form->prepare(block);
  }

  // The extra vector keeps the rows of a tile out of one another's cache sets.
  Tile tile(int64_t first_query, int64_t count) {
    return {queries_.from_row(first_query), count, block, scores_.reserve(count, block.padded() + kLanes)};
  }

  const Candidates candidates;
  const std::unique_ptr<Form> form;
  int64_t block_size;
  Block block;

 private:
  const Matrix queries_;
  Buffer rows_, panels_, scores_;
};

inline int sweep_workers(const SweepArgs& args, int64_t count) {
  const Table& queries = args.queries.table;
  return workers_for(ceil_div(count, kPanel),
                     (queries.rows + kTrafficCost) * count * pair_cost(args.form, queries.width));
}

// Calls consume(query, block, scores) for all queries and a range of the candidates. The scores may be
// overwritten, and are padded with arbitrary values to whole vectors.
template <class F>
void sweep_range(const SweepArgs& args, Range range, const F& consume) {
  const int64_t queries = args.queries.table.rows;
  if (queries == 0) return;
  Sweeper sweeper(args);
  for (int64_t first = range.begin; first < range.end; first += sweeper.block_size) {
    sweeper.load({}, first, std::min(sweeper.block_size, range.end - first));
    for (int64_t b = 0; b < queries; b += kTileRows) {
      const Tile tile = sweeper.tile(b, std::min<int64_t>(kTileRows, queries - b));
      for (int64_t i = kTileRows;
           !args.candidates.empty() && i < std::min<int64_t>(2 * kTileRows, queries - b); ++i) {
        prefetch_row(tile.queries[i], std::min<int64_t>(args.queries.table.width, 512));
      }
      sweeper.form->score_tile(tile);
      for (int64_t i = 0; i < tile.count; ++i) consume(b + i, sweeper.block, tile.scores[i]);
    }
  }
}

inline void sweep(const SweepArgs& args, const Table& out) {
  const int workers = sweep_workers(args, args.count);
  in_parallel(workers, [&](int worker) {
    sweep_range(args, share(args.count, worker, workers, kPanel),
                [&](int64_t b, const Block& block, T* scores) {
                  // The rows of the result are too far apart for the hardware to foresee.
                  if (b + kTileRows < out.rows)
                    prefetch_row(matrix(out)[b + kTileRows] + block.first, block.count);
                  copy_row(matrix(out)[b] + block.first, scores, block.count);
                });
  });
}

}  // namespace kge::KGE_TARGET
