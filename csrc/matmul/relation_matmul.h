// Rows grouped by relation, times that relation's matrices: one pass over each matrix that is used.
#pragma once

#include <numeric>

#include "../common/workers.h"
#include "gemm.h"

namespace kge::KGE_TARGET {

// A stable counting sort: relation r has the rows order[starts[r] : starts[r + 1]].
struct Groups {
  Groups(Ids relation_ids, int64_t rows, int64_t relations) : starts(relations + 2), order(rows) {
    for (int64_t i = 0; i < rows; ++i) ++starts[relation_ids[i] + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t i = 0; i < rows; ++i) order[starts[relation_ids[i] + 1]++] = i;
  }

  Range of(int64_t relation) const { return {starts[relation], starts[relation + 1]}; }

  std::vector<int64_t> starts, order;
};

// Each worker has a runner of its own. It starts on its own share of the
// tasks, whose rows its cache is likely to hold, and then helps the others, since groups differ widely in
// size. No two tasks write the same element.
template <class Task, class F>
void run_tasks(const std::vector<Task>& tasks, double multiply_adds, const F& make_runner) {
  const int workers = workers_for(tasks.size(), multiply_adds);
  struct alignas(kCacheLine) Progress {
    std::atomic<int64_t> taken = 0;
  };
  std::vector<Progress> progress(workers);
  in_parallel(workers, [&](int worker) {
    auto run = make_runner();
    for (int turn = 0; turn < workers; ++turn) {
      const int owner = (worker + turn) % workers;
      const Range part = share(tasks.size(), owner, workers);
      for (int64_t i; (i = part.begin + progress[owner].taken++) < part.end;) run(tasks[i]);
    }
  });
}

// How many rows meet a matrix at a time.
constexpr int64_t kGroupChunk = 16 * kTileRows;
// A matrix of more elements outgrows the second-level cache. More rows share each reading of it, and its long
// side is cut into blocks.
constexpr int64_t kLargeMatrix = 1 << 18, kLargeGroupChunk = 4 * kGroupChunk, kMatrixBlock = 256;

// Block `index` of a row that has slices of width e. Blocks are of nearly equal size, and lie in one slice.
struct SliceBlock {
  SliceBlock(int64_t index, int64_t e)
      : slice(index / count(e)), columns(share(e, index % count(e), count(e), kLanes)) {}
  static int64_t count(int64_t e) { return ceil_div(e, kMatrixBlock); }

  int64_t slice;
  Range columns;
};

inline Table some_columns(Table table, Range columns) {
  table.data = static_cast<char*>(table.data) + columns.begin * element_bytes(table);
  table.width = columns.size();
  return table;
}

// Some of a group's rows times some of the strips of its matrices: slices, or panels with `transpose`.
struct ProductTask {
  int64_t relation;
  Range rows, strips;
};

class GroupProducts {
 public:
  GroupProducts(const Operand& x, const Table& matrices, int64_t slices, bool transpose, const Table& out,
                const Groups& groups)
      : x_(x),
        matrices_(matrices),
        out_(out),
        groups_(groups),
        slices_(slices),
        transpose_(transpose),
        d_(transpose ? out.width : x.table.width),
        e_((transpose ? x.table.width : out.width) / slices) {}

  void operator()(const ProductTask& task) {
    const int64_t count = task.rows.size(), *positions = groups_.order.data() + task.rows.begin;
    int64_t ids[kLargeGroupChunk];
    for (int64_t i = 0; i < count; ++i) prefetch(x_.table, ids[i] = x_.ids[positions[i]]);
    const Left rows{view_rows(x_.table, {ids}, 0, count, x_buffer_)};
    const Matrix results{matrix(out_).data, out_.stride, {positions}};
    if (transpose_ && matrices_.width > kLargeMatrix) return in_blocks(task, rows.rows, results);
    for (int64_t strip = task.strips.begin; strip < task.strips.end; ++strip) {
      if (transpose_) {
        const Range columns = columns_of(strip);
        gemm(count, columns.size(), slices_ * e_, rows, panel(task.relation, strip),
             results.from_column(columns.begin), Write::kAssign);
      } else {
        gemm(count, e_, d_, rows, matrix_rows(task.relation, strip * d_, d_), results.from_column(strip * e_),
             Write::kAssign);
      }
    }
  }

 private:
  // A transposed product, a block of its depth at a time.
  void in_blocks(const ProductTask& task, Matrix rows, Matrix results) {
    const int64_t count = task.rows.size(), blocks = slices_ * SliceBlock::count(e_);
    T* lines = panel_.reserve(kPanel * kMatrixBlock);
    for (int64_t index = 0; index < blocks; ++index) {
      const auto [slice, depth] = SliceBlock(index, e_);
      for (int64_t strip = task.strips.begin; strip < task.strips.end; ++strip) {
        const Range columns = columns_of(strip);
        const Table all = stacked(task.relation);
        const int64_t first = slice * d_ + columns.begin;
        pack(view_rows(some_columns(all, depth), {}, first, columns.size(), widened_), columns.size(),
             depth.size(), lines, depth.size());
        gemm(count, columns.size(), depth.size(), {rows.from_column(slice * e_ + depth.begin)},
             {lines, kPanel}, results.from_column(columns.begin), index ? Write::kAdd : Write::kAssign);
      }
    }
  }

  // A relation's slices are one matrix of slices d rows.
  Table stacked(int64_t relation) const {
    return {const_cast<char*>(address(matrices_, relation)), slices_ * d_, e_, e_, matrices_.dtype};
  }
  Matrix matrix_rows(int64_t relation, int64_t first, int64_t count) {
    return view_rows(stacked(relation), {}, first, count, widened_);
  }
  // With `transpose`. Strips are of nearly equal width, since a narrow one would run far below the peak.
  Range columns_of(int64_t strip) const { return share(d_, strip, ceil_div(d_, kPanel), kLanes); }

  // A transposed strip.
  Matrix panel(int64_t relation, int64_t strip) {
    const int64_t depth = slices_ * e_;
    T* lines = panel_.reserve(kPanel * depth);
    const Range columns = columns_of(strip);
    for (int64_t s = 0; s < slices_; ++s)
      pack(matrix_rows(relation, s * d_ + columns.begin, columns.size()), columns.size(), e_,
           lines + s * e_ * kPanel, depth);
    return {lines, kPanel};
  }

  const Operand& x_;
  const Table &matrices_, &out_;
  const Groups& groups_;
  const int64_t slices_;
  const bool transpose_;
  const int64_t d_, e_;
  Buffer x_buffer_, widened_, panel_;
};

inline void relation_matmul(const Operand& x, const Operand& matrices, int64_t slices, bool transpose,
                            const Table& out) {
  const Groups groups(matrices.ids, out.rows, matrices.table.rows);
  const int64_t strips = transpose ? ceil_div(out.width, kPanel) : slices, threads = thread_count();
  // Threads read different slices of a large matrix if they can, and else take equal shares of the rows.
  const bool large = matrices.table.width > kLargeMatrix;
  const int64_t rows = std::max<int64_t>(1, out.rows), sharers = transpose || slices < threads ? threads : 1;
  const int64_t chunks = round_up(ceil_div(rows, kLargeGroupChunk), sharers);
  const int64_t chunk = large ? std::max(ceil_div(rows, chunks), kGroupChunk / 2) : kGroupChunk;
  // Few rows leave threads idle, unless they split the strips.
  const int pieces =
      static_cast<int>(std::min(strips, ceil_div((large ? 1 : 2) * threads, ceil_div(rows, chunk))));
  std::vector<ProductTask> tasks;
  for (int64_t relation = 0; relation < matrices.table.rows; ++relation) {
    const Range group = groups.of(relation);
    for (int64_t i = group.begin; i < group.end; i += chunk) {
      for (int piece = 0; piece < pieces; ++piece)
        tasks.push_back({relation, {i, std::min(group.end, i + chunk)}, share(strips, piece, pieces)});
    }
  }
  run_tasks(tasks, (out.rows + kTrafficCost * tasks.size() / pieces) * matrices.table.width,
            [&] { return GroupProducts(x, matrices.table, slices, transpose, out, groups); });
}

// Some of the rows of a relation's matrices, and some of the columns of y: whole slices, or a block of one.
struct OuterTask {
  int64_t relation;
  Range part, slices, columns;
};

inline std::vector<OuterTask> outer_tasks(const Groups& groups, int64_t relations, int64_t slices, int64_t d,
                                          int64_t e) {
  std::vector<OuterTask> tasks;
  const int64_t rows = groups.order.size(), threads = thread_count();
  const int64_t blocks = slices * d * e > kLargeMatrix ? slices * SliceBlock::count(e) : 1;
  for (int64_t relation = 0; relation < relations; ++relation) {
    // A relation with a large share of the rows is split along its matrices' rows, which keeps sums in one
    // piece.
    const int64_t wanted =
        ceil_div(groups.of(relation).size() * threads, std::max<int64_t>(rows, 1) * blocks);
    const int pieces = static_cast<int>(std::clamp<int64_t>(wanted, 1, ceil_div(d, kTileRows)));
    for (int64_t index = 0; index < blocks; ++index) {
      const SliceBlock block(index, e);
      for (int piece = 0; piece < pieces; ++piece) {
        const Range part = share(d, piece, pieces, kTileRows);
        tasks.push_back(blocks == 1
                            ? OuterTask{relation, part, {0, slices}, {0, e}}
                            : OuterTask{relation, part, {block.slice, block.slice + 1}, block.columns});
      }
    }
  }
  return tasks;
}

class GroupOuterProducts {
 public:
  GroupOuterProducts(const Operand& x, const Operand& y, int64_t slices, const Groups& groups)
      : x_(x), y_(y), groups_(groups), d_(x.table.width), e_(y.table.width / slices) {}

  // Writes the task's part of `matrices`, from some of its relation's rows.
  void operator()(const OuterTask& task, Range rows, T* matrices) {
    const auto result = [&](int64_t s) {
      return Matrix{matrices + (s * d_ + task.part.begin) * e_ + task.columns.begin, e_};
    };
    // Of a slice's blocks, the first zeroes it all.
    for (int64_t s = task.slices.begin; s < task.slices.end && !rows.size() && !task.columns.begin; ++s)
      zero_row(result(s).data, task.part.size() * e_);
    const Table left = some_columns(x_.table, task.part);
    const Table right = some_columns(y_.table, {task.slices.begin * e_ + task.columns.begin,
                                                (task.slices.end - 1) * e_ + task.columns.end});
    for (int64_t first = rows.begin; first < rows.end; first += kGroupChunk) {
      const int64_t count = std::min(kGroupChunk, rows.end - first), *order = groups_.order.data() + first;
      const Matrix xs = x_buffer_.reserve(count, spread(left.width)),
                   ys = y_buffer_.reserve(count, spread(right.width));
      for (int64_t i = 0; i < count; ++i) {
        if (first + i + kLookAhead < rows.end) {
          prefetch(left, x_.ids[order[i + kLookAhead]]);
          prefetch(right, y_.ids[order[i + kLookAhead]]);
        }
        read_row(xs[i], left, x_.ids[order[i]]);
        read_row(ys[i], right, y_.ids[order[i]]);
      }
      for (int64_t s = task.slices.begin; s < task.slices.end; ++s) {
        gemm(task.part.size(), task.columns.size(), count, transposed(xs),
             ys.from_column((s - task.slices.begin) * e_), result(s),
             first == rows.begin ? Write::kAssign : Write::kAdd);
      }
    }
  }

 private:
  const Operand &x_, &y_;
  const Groups& groups_;
  const int64_t d_, e_;
  Buffer x_buffer_, y_buffer_;
};

inline void relation_outer(const Operand& x, const Operand& y, Ids relation_ids, int64_t rows, int64_t slices,
                           const Table& out) {
  const int64_t d = x.table.width, e = y.table.width / slices;
  const Groups groups(relation_ids, rows, out.rows);
  const double multiply_adds = (rows + kTrafficCost * out.rows) * out.width;
  // For a layer with many rows, each worker sums those that its cache is likely to hold.
  const int workers = workers_for(rows / kGroupChunk, multiply_adds);
  if (out.rows == 1 && out.width <= kLargeMatrix && workers == thread_count()) {
    SharedGradient sums({out, {}, out}, workers);
    in_parallel(workers, [&](int worker) {
      T* const own = worker ? sums.copy(worker).data : matrix(out).data;
      GroupOuterProducts(x, y, slices, groups)({0, {0, d}, {0, slices}, {0, e}}, share(rows, worker, workers),
                                               own);
    });
    return sums.add_up();
  }
  run_tasks(outer_tasks(groups, out.rows, slices, d, e), multiply_adds, [&] {
    return [&, multiply = GroupOuterProducts(x, y, slices, groups)](const OuterTask& task) mutable {
      multiply(task, groups.of(task.relation), matrix(out)[task.relation]);
    };
  });
}

}  // namespace kge::KGE_TARGET
