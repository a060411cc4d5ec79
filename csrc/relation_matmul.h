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

  std::vector<int64_t> sorted(Ids ids) const {
    std::vector<int64_t> result(order.size());
    for (size_t i = 0; i < order.size(); ++i) result[i] = ids[order[i]];
    return result;
  }

  std::vector<int64_t> starts, order;
};

struct GroupTask {
  int64_t relation;
  Range part;
};

// Groups differ widely in size, so workers take tasks as they come free. No two tasks write the same element.
template <class F>
void run_tasks(const std::vector<GroupTask>& tasks, double multiply_adds, const F& make_runner) {
  std::atomic<size_t> next{0};
  in_parallel(workers_for(tasks.size(), multiply_adds), [&](int) {
    auto run = make_runner();
    for (size_t i = next++; i < tasks.size(); i = next++) run(tasks[i]);
  });
}

// How many rows meet a matrix at a time.
constexpr int64_t kGroupChunk = 16 * kTileRows;

inline void relation_matmul(const Operand& x, const Operand& matrices, int64_t slices, bool transpose,
                            const Table& out) {
  const int64_t d = transpose ? out.width : x.table.width,
                e = (transpose ? x.table.width : out.width) / slices;
  const Groups groups(matrices.ids, out.rows, matrices.table.rows);
  const std::vector<int64_t> x_rows = groups.sorted(x.ids);
  std::vector<GroupTask> tasks;
  for (int64_t relation = 0; relation < matrices.table.rows; ++relation) {
    const Range group = groups.of(relation);
    for (int64_t i = group.begin; i < group.end; i += kGroupChunk) {
      tasks.push_back({relation, {i, std::min(group.end, i + kGroupChunk)}});
    }
  }
  run_tasks(tasks, (out.rows + kTrafficCost * tasks.size()) * matrices.table.width, [&] {
    return [&, held = int64_t{-1}, values = static_cast<T*>(nullptr), widened = Buffer(), packed = Buffer(),
            x_buffer = Buffer()](const GroupTask& task) mutable {
      if (held != task.relation) {
        held = task.relation;
        values = view_rows(matrices.table, {}, held, 1, widened).data;
        if (transpose) {
          T* panels = packed.reserve(round_up(d, kPanel) * slices * e);
          for (int64_t s = 0; s < slices; ++s)
            pack({values + s * d * e, e}, d, e, panels + s * e * kPanel, slices * e);
          values = panels;
        }
      }
      const int64_t count = task.part.size();
      for (int64_t i = task.part.begin; i < task.part.end; ++i) prefetch(x.table, x_rows[i]);
      const Matrix rows = view_rows(x.table, {x_rows.data()}, task.part.begin, count, x_buffer);
      const Matrix results{matrix(out).data, out.stride, {groups.order.data() + task.part.begin}};
      if (transpose) {
        for (int64_t j = 0; j < d; j += kPanel) {
          gemm(count, std::min<int64_t>(kPanel, d - j), slices * e, {rows}, {values + j * slices * e, kPanel},
               results.from_column(j), Write::kAssign);
        }
      } else {
        for (int64_t s = 0; s < slices; ++s) {
          gemm(count, e, d, {rows}, {values + s * d * e, e}, results.from_column(s * e), Write::kAssign);
        }
      }
    };
  });
}

inline void relation_outer(const Operand& x, const Operand& y, Ids relation_ids, int64_t rows, int64_t slices,
                           const Table& out) {
  const int64_t d = x.table.width, e = y.table.width / slices;
  const Groups groups(relation_ids, rows, out.rows);
  // A relation with a large share of the rows is split along its matrices' rows, which keeps sums in one
  // piece.
  std::vector<GroupTask> tasks;
  const int threads = thread_count();
  for (int64_t relation = 0; relation < out.rows; ++relation) {
    const int64_t wanted = ceil_div(groups.of(relation).size() * threads, std::max<int64_t>(rows, 1));
    const int pieces = static_cast<int>(std::clamp<int64_t>(wanted, 1, ceil_div(d, kTileRows)));
    for (int piece = 0; piece < pieces; ++piece)
      tasks.push_back({relation, share(d, piece, pieces, kTileRows)});
  }
  run_tasks(tasks, (rows + kTrafficCost * out.rows) * out.width, [&] {
    return [&, x_buffer = Buffer(), y_buffer = Buffer()](const GroupTask& task) mutable {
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
