// The sweep: B queries against N candidates, a tile of scores at a time.
//
// Workers split the candidates. Each transposes a block of its share once, and runs all queries past it while
// it sits in the second-level cache. A reduction sees each query's scores in the order of the candidates.
#pragma once

#include <bit>
#include <numeric>

#include "../forms/make_form.h"
#include "../forms/relation_order.h"

namespace kge::KGE_TARGET {

// The losses rely on this bound for their products.
constexpr int64_t kMaxBlock = 32 * kLanes;
// Half a second-level cache. Processors with AVX-512 have larger ones.
constexpr int64_t kBlockBytes = (kVectorBytes == 64 ? 512 : 256) << 10;

inline std::optional<ProjectionSpec> projection_of(const SweepArgs& args) {
  return ProjectionSpec::of(args.form, args.queries.table.width);
}

inline int64_t relation_at(const SweepArgs& args, int64_t b) {
  return relation_of(matrix(args.queries.table)[args.queries.ids[b]], args.queries.table.width);
}

inline SweepArgs with_queries(SweepArgs args, Range queries) {
  Operand& x = args.queries;
  if (x.ids.data) {
    x.ids.data += queries.begin;
  } else {
    x.table.data = matrix(x.table)[queries.begin];
  }
  x.table.rows = queries.size();
  return args;
}

// Cuts these queries wherever the next one projects the candidates by another relation. There is always a
// run.
inline std::vector<Range> runs_of_one_projection(const SweepArgs& args, Range queries) {
  std::vector<Range> runs{queries};
  if (!projection_of(args)) return runs;
  for (int64_t b = queries.begin + 1; b < queries.end; ++b) {
    if (relation_at(args, b) != relation_at(args, b - 1)) runs.push_back({runs.back().end = b, queries.end});
  }
  return runs;
}

// A worker's form, and the block of candidates that it holds.
class Sweeper {
 public:
  explicit Sweeper(const SweepArgs& args, int64_t block_bytes = kBlockBytes, Matrix weight_grad = {})
      : candidates(args.candidates),
        form(make_tile_form(args.form, args.queries.table.width, candidates.width, weight_grad)),
        traits(form->traits()),
        queries_{matrix(args.queries.table).data, args.queries.table.stride, args.queries.ids},
        query_count_(args.queries.table.rows),
        streams_(query_count_ == 1 && args.candidates.size() == 1 && traits.streams),
        interrupts_(pair_cost(args.form, args.queries.table.width)) {
    const auto projection = projection_of(args);
    const int64_t width = candidates.width + (projection ? projection->width : 0);
    const int64_t fitting = block_bytes / (sizeof(T) * std::max<int64_t>(1, width));
    block_size = std::clamp<int64_t>(fitting / kPanel * kPanel, kPanel, kMaxBlock);
  }

  // Takes up the candidates ids[first], ... for score_tile.
  void load(Ids ids, int64_t first, int64_t count, bool panels = true) {
    if ((traits.reads_rows || !panels) && !candidates.in_place) return load_rows(ids, first, count, panels);
    start_block(first, count);
    if (candidates.in_place) block.rows = view_rows(candidates.parts[0].table, ids, first, count, rows_);
    if (!panels) return;
    block.panels = panels_.reserve(block.padded() * block.width);
    int64_t column = 0;
    for (const Operand& part : candidates.parts) {
      pack(view_rows(part.table, ids, first, count, rows_), count, part.table.width, block.line(0, column),
           block.width);
      column += part.table.width;
    }
  }

  // The same for backward_tile, and with `panels` for score_tile too.
  void load_rows(Ids ids, int64_t first, int64_t count, bool panels) {
    start_block(first, count);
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
  }

  Tile tile(int64_t first_query, int64_t count) { return tile(queries_.from_row(first_query), count); }
  // Of these rows of the queries' table.
  Tile tile(Ids rows, int64_t count) { return tile(Matrix{queries_.data, queries_.stride, rows}, count); }

  // Tall tiles share more among their queries.
  int64_t tile_height() const { return traits.shared_column < 0 ? kTileRows : 8 * kTileRows; }

  // Calls f(its first query, tile) for all queries, height(that query) at a time, and a range of the
  // candidates.
  template <class Height, class F>
  void for_tiles(Range range, const Height& height, const F& f) {
    for (int64_t first = range.begin; query_count_ && first < range.end; first += block_size) {
      const int64_t count = std::min(block_size, range.end - first);
      if (streams_ && words().data) {
        start_block(first, count);
        block.rows = rows_.reserve(1, candidates.width);
        block.words = words().from_row(first);
      } else {
        load({}, first, count, !streams_);
      }
      for (int64_t b = 0, end; b < query_count_; b = end) {
        end = std::min(b + height(b), query_count_);
        f(b, tile(b, end - b));
      }
    }
  }

  const Candidates candidates;
  const std::unique_ptr<TileForm> form;
  const TileTraits traits;
  int64_t block_size;
  Block block;

 private:
  void start_block(int64_t first, int64_t count) {
    block = {first, count, candidates.width, {}, nullptr, block.version + 1};
  }

  // The candidates as Block::words, if their rows are whole words.
  Matrix words() const {
    const Table& table = candidates.parts[0].table;
    const bool whole = (table.width | table.stride | reinterpret_cast<uintptr_t>(table.data) / 2) % 2 == 0;
    return table.dtype == Dtype::kBFloat16 && whole ? Matrix{matrix(table).data, table.stride / 2} : Matrix{};
  }

  // The extra vector keeps the rows of a tile out of one another's cache sets.
  Tile tile(Matrix queries, int64_t count) {
    interrupts_.count(count * block.count);
    const Matrix rows = scores_.reserve(count * (1 + traits.state_rows), block.padded() + kLanes);
    return {queries, count, block, rows, rows.from_row(count)};
  }

  const Matrix queries_;
  const int64_t query_count_;
  const bool streams_;
  InterruptCheck interrupts_;
  Buffer rows_, panels_, scores_;
};

inline int sweep_workers(const SweepArgs& args, int64_t count) {
  const Table& queries = args.queries.table;
  const auto projection = projection_of(args);
  // As if each query had a relation of its own.
  const double pair = projection
                          ? projection->width * (1 + projection->cost(Candidates(args.candidates).width))
                          : pair_cost(args.form, queries.width);
  return workers_for(ceil_div(count, kPanel), (queries.rows + kTrafficCost) * count * pair);
}

struct SweepPart {
  Range queries, candidates;
};

// One part for each worker of a reduction that holds so many bytes for each query. Where those of all queries
// would be too many, teams of workers split the queries, and each team reads all candidates.
inline std::vector<SweepPart> split_sweep(const SweepArgs& args, int64_t count, int64_t bytes_each) {
  const int workers = sweep_workers(args, count);
  const int64_t queries = args.queries.table.rows,
                fitting = std::max<int64_t>(1, bytes_per_worker(workers) / bytes_each);
  const auto first_query = [&](int64_t worker) { return (queries * worker + workers / 2) / workers; };
  std::vector<SweepPart> parts;
  for (int i = 0, teams = std::clamp<int64_t>(ceil_div(queries, fitting), 1, workers); i < teams; ++i) {
    const Range team = share(workers, i, teams), own{first_query(team.begin), first_query(team.end)};
    for (int n = 0; n < team.size(); ++n) parts.push_back({own, share(count, n, team.size(), kPanel)});
  }
  return parts;
}

// A sweep with an aligned copy of its queries, in the order that its form prefers.
class SortedSweep {
 public:
  // Unless it `sorts`, it is the given one. So is a sweep of given scores, which are too large to copy.
  explicit SortedSweep(const SweepArgs& given, bool sorts = true) : args(given) {
    if (!sorts || given.candidates.empty()) return;
    projection_of(given) ? sort_by_relation() : sort_by_shared_column();
  }

  // Of the query at this position, among the given ones.
  KGE_INLINE int64_t number(int64_t position) const { return order()[position]; }
  Ids order() const { return {order_.empty() ? nullptr : order_.data()}; }

  // An array with `width` elements for each query, in this order; empty for null.
  std::vector<int64_t> sorted(const int64_t* given, int64_t width) const {
    std::vector<int64_t> result(given ? args.queries.table.rows * width : 0);
    for (size_t i = 0; i * width < result.size(); ++i)
      std::copy_n(given + number(i) * width, width, &result[i * width]);
    return result;
  }

  SweepArgs args;

 private:
  void sort_by_shared_column() {
    const Table& queries = args.queries.table;
    const int64_t column = queries.rows > kTileRows ? Sweeper(args).traits.shared_column : -1;
    order_.resize(column < 0 ? 0 : queries.rows);
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, {}, [&](int64_t b) { return std::bit_cast<Int>(matrix(queries)[b][column]); });
    copy_queries();
  }

  // Matrices are numbered anew in the order of their use, which the weights' ids undo.
  void sort_by_relation() {
    const Table& queries = args.queries.table;
    const RelationOrder relations(queries.rows, args.form);
    const bool renumbers = !projection_of(args)->shifts;
    order_ = relations.order;
    rows_ = relations.rows;
    copy_queries(1);
    for (size_t i = 0; i < rows_.size(); ++i) {
      for (int64_t b = relations.starts[i]; b < relations.starts[i + 1]; ++b)
        matrix(queries)[b][queries.width - 1] = std::bit_cast<T>(static_cast<Int>(renumbers ? i : rows_[i]));
    }
    if (!renumbers) return;
    args.form.weights.table.rows = rows_.size();
    args.form.weights.ids = {rows_.data()};
  }

  void copy_queries(int64_t spare_columns = 0) {
    Table& queries = args.queries.table;
    const Matrix copy = buffer_.reserve(queries.rows, queries.width + spare_columns);
    for (int64_t i = 0; i < queries.rows; ++i) copy_row(copy[i], matrix(queries)[number(i)], queries.width);
    queries.data = copy.data;
    queries.stride = copy.stride;
    queries.width += spare_columns;
  }

  std::vector<int64_t> order_, rows_;
  Buffer buffer_;
};

inline void sweep(const SweepArgs& given, const Table& out) {
  const SortedSweep sorted(given);
  const SweepArgs& args = sorted.args;
  const Matrix results{matrix(out).data, out.stride, sorted.order()};
  const int workers = sweep_workers(args, args.count);
  in_parallel(workers, [&](int worker) {
    Sweeper sweeper(args);
    sweeper.for_tiles(
        share(args.count, worker, workers, kPanel),
        [height = sweeper.tile_height()](int64_t) { return height; },
        [&](int64_t b, Tile tile) {
          const Matrix to = results.from_row(b).from_column(tile.block.first);
          // Stores that miss the cache then drain while the next panel is computed.
          const bool direct = tile.block.count == tile.block.padded();
          if (direct) tile.scores = to;
          sweeper.form->score_tile(tile);
          for (int64_t i = 0; !direct && i < tile.count; ++i)
            copy_row(to[i], tile.scores[i], tile.block.count);
        });
  });
}

}  // namespace kge::KGE_TARGET
