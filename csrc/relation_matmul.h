// Rows grouped by relation, times that relation's matrices: one pass over each matrix that is used.
#pragma once

#include <numeric>

#include "gemm.h"
#include "workers.h"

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

// Groups differ widely in size, so workers take tasks as they come free, each with a Runner of its own that
// is told its next task too. No two tasks write the same element.
template <class Task, class F>
void run_tasks(const std::vector<Task>& tasks, double multiply_adds, const F& make_runner) {
  const int workers = workers_for(tasks.size(), multiply_adds);
  std::atomic<size_t> next = workers;
  in_parallel(workers, [&](int worker) {
    auto run = make_runner();
    for (size_t i = worker; i < tasks.size();) {
      const size_t following = next++;
      run(tasks[i], following < tasks.size() ? &tasks[following] : nullptr);
      i = following;
    }
  });
}

// How many rows meet a matrix at a time.
constexpr int64_t kGroupChunk = 16 * kTileRows;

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

  void operator()(const ProductTask& task, const ProductTask* next) {
    const int64_t count = task.rows.size(), *positions = groups_.order.data() + task.rows.begin;
    int64_t ids[kGroupChunk];
    for (int64_t i = 0; i < count; ++i) prefetch(x_.table, ids[i] = x_.ids[positions[i]]);
    const Left rows{view_rows(x_.table, {ids}, 0, count, x_buffer_)};
    const Matrix results{matrix(out_).data, out_.stride, {positions}};
    for (int64_t strip = task.strips.begin; strip < task.strips.end; ++strip) {
      // A matrix is used once, so it comes from memory: fetch the next strip during this one's product.
      const Ahead ahead = strip + 1 < task.strips.end ? strip_memory(task.relation, strip + 1)
                          : next                      ? strip_memory(next->relation, next->strips.begin)
                                                      : Ahead{};
      if (!transpose_) {
        gemm(count, e_, d_, rows, matrix_rows(task.relation, strip * d_, d_), results.from_column(strip * e_),
             Write::kAssign, ahead);
        continue;
      }
      const int64_t first = strip * kPanel, columns = std::min<int64_t>(kPanel, d_ - first),
                    depth = slices_ * e_;
      T* panel = packed_.reserve(kPanel * depth);
      for (int64_t s = 0; s < slices_; ++s) {
        pack(matrix_rows(task.relation, s * d_ + first, columns), columns, e_, panel + s * e_ * kPanel,
             depth);
      }
      gemm(count, columns, depth, rows, {panel, kPanel}, results.from_column(first), Write::kAssign, ahead);
    }
  }

 private:
  // A relation's slices are one matrix of slices d rows.
  Table stacked(int64_t relation) const {
    return {const_cast<char*>(address(matrices_, relation)), slices_ * d_, e_, e_, matrices_.dtype};
  }
  Matrix matrix_rows(int64_t relation, int64_t first, int64_t count) {
    return view_rows(stacked(relation), {}, first, count, widened_);
  }
  Ahead strip_memory(int64_t relation, int64_t strip) const {
    const int64_t size = transpose_ ? kPanel : d_;
    const Table rows = stacked(relation);
    return {address(rows, strip * size), address(rows, std::min(rows.rows, (strip + 1) * size))};
  }

  const Operand& x_;
  const Table &matrices_, &out_;
  const Groups& groups_;
  const int64_t slices_;
  const bool transpose_;
  const int64_t d_, e_;
  Buffer x_buffer_, widened_, packed_;
};

inline void relation_matmul(const Operand& x, const Operand& matrices, int64_t slices, bool transpose,
                            const Table& out) {
  const Groups groups(matrices.ids, out.rows, matrices.table.rows);
  const int64_t strips = transpose ? ceil_div(out.width, kPanel) : slices, threads = thread_count();
  // Few rows leave threads idle, unless they split the strips.
  const int pieces =
      static_cast<int>(std::min(strips, ceil_div(2 * threads * kGroupChunk, std::max<int64_t>(1, out.rows))));
  std::vector<ProductTask> tasks;
  for (int64_t relation = 0; relation < matrices.table.rows; ++relation) {
    const Range group = groups.of(relation);
    for (int64_t i = group.begin; i < group.end; i += kGroupChunk) {
      for (int piece = 0; piece < pieces; ++piece) {
        tasks.push_back({relation, {i, std::min(group.end, i + kGroupChunk)}, share(strips, piece, pieces)});
      }
    }
  }
  run_tasks(tasks, (out.rows + kTrafficCost * tasks.size() / pieces) * matrices.table.width,
            [&] { return GroupProducts(x, matrices.table, slices, transpose, out, groups); });
}

// Some of the rows of each of a relation's matrices.
struct OuterTask {
  int64_t relation;
  Range part;
};

inline void relation_outer(const Operand& x, const Operand& y, Ids relation_ids, int64_t rows, int64_t slices,
                           const Table& out) {
  const int64_t d = x.table.width, e = y.table.width / slices;
  const Groups groups(relation_ids, rows, out.rows);
  // A relation with a large share of the rows is split along its matrices' rows, which keeps sums in one
  // piece.
  std::vector<OuterTask> tasks;
  const int threads = thread_count();
  for (int64_t relation = 0; relation < out.rows; ++relation) {
    const int64_t wanted = ceil_div(groups.of(relation).size() * threads, std::max<int64_t>(rows, 1));
    const int pieces = static_cast<int>(std::clamp<int64_t>(wanted, 1, ceil_div(d, kTileRows)));
    for (int piece = 0; piece < pieces; ++piece)
      tasks.push_back({relation, share(d, piece, pieces, kTileRows)});
  }
  run_tasks(tasks, (rows + kTrafficCost * out.rows) * out.width, [&] {
    return [&, x_buffer = Buffer(), y_buffer = Buffer()](const OuterTask& task, const OuterTask*) mutable {
      const Range group = groups.of(task.relation);
      const auto result = [&](int64_t s) {
        return Matrix{matrix(out)[task.relation] + (s * d + task.part.begin) * e, e};
      };
      for (int64_t s = 0; s < slices && group.size() == 0; ++s)
        zero_row(result(s).data, task.part.size() * e);
      for (int64_t first = group.begin; first < group.end; first += kGroupChunk) {
        const int64_t count = std::min(kGroupChunk, group.end - first);
        const Matrix xs = x_buffer.reserve(count, d + kLanes),
                     ys = y_buffer.reserve(count, y.table.width + kLanes);
        for (int64_t i = 0; i < count; ++i) {
          if (i + kLookAhead < count) {
            prefetch(x.table, x.ids[groups.order[first + i + kLookAhead]]);
            prefetch(y.table, y.ids[groups.order[first + i + kLookAhead]]);
          }
          read_row(xs[i], x.table, x.ids[groups.order[first + i]]);
          read_row(ys[i], y.table, y.ids[groups.order[first + i]]);
        }
        for (int64_t s = 0; s < slices; ++s) {
          gemm(task.part.size(), e, count, transposed(xs.from_column(task.part.begin)), ys.from_column(s * e),
               result(s), first == group.begin ? Write::kAssign : Write::kAdd);
        }
      }
    };
  });
}

}  // namespace kge::KGE_TARGET
