// The gradients of a core tensor Z_ijk and of the relations r_j, from the rows x_i and y_k on its two sides.
//
// Both are products with the gradient of the relations' matrices, the sums of x y^T. Workers split i, and
// make those sums for a few i at a time, in cache.
#pragma once

#include "relation_matmul.h"

namespace kge::KGE_TARGET {

inline void core_gradients(const Operand& x, const Operand& y, const Operand& relations, const Operand& core,
                           int64_t rows) {
  const int64_t d = x.table.width, e = relations.table.width, f = y.table.width, count = relations.table.rows;
  const Groups groups(relations.ids, rows, count);
  const int workers = workers_for(d, 1.0 * d * f * (rows + (count + kTrafficCost) * e));
  Buffer x_buffer, y_buffer, relation_buffer;
  const Matrix xs = x_buffer.reserve(rows, spread(d)), ys = y_buffer.reserve(rows, spread(f));
  in_parallel(workers, [&](int worker) {
    const Range own = share(rows, worker, workers);
    for (int64_t i = own.begin; i < own.end; ++i) {
      read_row(xs[i], x.table, x.ids[groups.order[i]]);
      read_row(ys[i], y.table, y.ids[groups.order[i]]);
    }
  });
  const Matrix rs = view_rows(relations.table, {}, 0, count, relation_buffer);
  zero_gradient(relations.grad);
  SharedGradient relation_grads(relations, workers);
  in_parallel(workers, [&](int worker) {
    Buffer sum_buffer, panel_buffer, widened;
    const Matrix all_sums = sum_buffer.reserve(kTileRows * count, spread(f));
    const Matrix panel{panel_buffer.reserve(kPanel * f), kPanel};
    const Range own = share(d, worker, workers);
    for (int64_t i = own.begin; i < own.end; ++i) {
      const int64_t place = (i - own.begin) % kTileRows;
      for (int64_t relation = 0; place == 0 && relation < count; ++relation) {
        const Range group = groups.of(relation);
        gemm(std::min<int64_t>(kTileRows, own.end - i), f, group.size(),
             transposed(xs.from_row(group.begin).from_column(i)), ys.from_row(group.begin),
             {all_sums[relation], count * all_sums.stride}, Write::kAssign);
      }
      const Matrix sums = all_sums.from_row(place * count);
      const Table slice{const_cast<char*>(address(core.table, i)), e, f, f, core.table.dtype};
      if (core.grad.data) {
        gemm(e, f, count, transposed(rs), sums, {matrix(core.grad)[i], f}, Write::kAssign);
      }
      const int strips = relations.grad.data ? static_cast<int>(ceil_div(e, kPanel)) : 0;
      for (int strip = 0; strip < strips; ++strip) {
        const Range columns = share(e, strip, strips, kLanes);
        pack(view_rows(slice, {}, columns.begin, columns.size(), widened), columns.size(), f, panel.data, f);
        gemm(count, columns.size(), f, {sums}, panel, relation_grads.copy(worker).from_column(columns.begin),
             Write::kAdd);
      }
    }
  });
  relation_grads.add_up();
}

}  // namespace kge::KGE_TARGET
