// The dot products of a tile's queries and candidates, which many forms are made of.
#pragma once

#include "form.h"

namespace kge::KGE_TARGET {

// Calls add(j, line) for the first lines of the candidates from c on, as `Block::line` would give them. They
// are transposed in registers, since one query would not repay storing them.
template <class F>
KGE_INLINE void stream_lines(const Block& block, int64_t c, int64_t depth, const F& add) {
  const auto transposed = [&](Matrix rows, int64_t columns, const auto& put) KGE_LAMBDA {
    rows_to_lanes(rows, block.count - c, columns, put, expect_rows<3>(rows, kLanes));
  };
  if (KGE_DOUBLE || !block.words.data) return transposed(block.rows.from_row(c), depth, add);
  transposed(block.words.from_row(c), depth / 2, [&](int64_t j, Vec both) KGE_LAMBDA {
    add(2 * j, (Vec)((Mask)both << 16));
    add(2 * j + 1, (Vec)((Mask)both & ~0xffff));
  });
}

// out[i][c] = <queries[i], elements [0, depth) of candidate c>
inline void dot_tile(Matrix queries, int64_t count, int64_t depth, const Block& block, Matrix out) {
  for (int64_t c = 0; c < block.count; c += kPanel) {
    for (int64_t i = 0; i < count; i += kTileRows) {
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, count - i), [&](auto M) KGE_LAMBDA {
        gemm_tile<M, kTileVectors, false>(depth, {queries.from_row(i)}, {block.line(c, 0), kPanel},
                                          out.from_row(i).from_column(c), kLanes, Write::kAssign);
      });
    }
  }
}

// The same from the block's rows. Lanes run along d, and each register tile's sums become one vector.
inline void dot_rows(Matrix queries, int64_t count, int64_t depth, const Block& block, Matrix out) {
  constexpr int M = std::min(4, kLanes), N = kLanes / M;
  for (int64_t c = 0; c < round_up(block.count, kLanes); c += N) {
    const T *e[N], *q[M];
    unroll<N>([&](auto n) KGE_LAMBDA { e[n] = block.rows[std::min(c + n, block.count - 1)]; });
    for (int64_t i = 0; i < count; i += M) {
      unroll<M>([&](auto m) KGE_LAMBDA { q[m] = queries[std::min(i + m, count - 1)]; });
      Vec sums[kLanes] = {};
      along(depth, [&](auto at) KGE_LAMBDA {
        unroll<kLanes>([&](auto k)
                           KGE_LAMBDA { sums[k] = fma(at.load(q[k / N]), at.load(e[k % N]), sums[k]); });
      });
      T dots[kLanes];
      store(dots, lane_sums(sums));
      unroll<M>([&](auto m) KGE_LAMBDA {
        if (i + m < count) std::memcpy(out[i + m] + c, dots + m * N, N * sizeof(T));
      });
    }
  }
}

// Its gradients, for the query elements from `column` on and the gradient g of the dots. Their lanes run
// along d, but the few columns that would leave most of a vector empty are made transposed.
inline void dot_tile_backward(const Tile& tile, const TileGradients& grads, int64_t column, int64_t depth,
                              Matrix g) {
  const Block& block = tile.block;
  const int64_t few = tile.count >= 4 * kTileRows && depth % kLanes <= kLanes / 2 ? depth % kLanes : 0,
                most = depth - few;
  Buffer buffer;
  const Matrix lines = buffer.reserve(2 * few, std::max(tile.count, block.count)), sums = lines.from_row(few);
  const auto add_sums = [&](Matrix to, int64_t count) {
    for (int64_t i = 0; few && i < count; ++i) {
      T* row = to[i] + most;
      for (int64_t j = 0; j < few; ++j) row[j] += sums.data[j * sums.stride + i];
    }
  };
  if (grads.want_candidates) {
    const Matrix queries = tile.queries.from_column(column);
    gemm(block.count, most, tile.count, transposed(g), queries, grads.candidates, Write::kAdd);
    if (few)
      gemm(few, block.count, tile.count, transposed(queries.from_column(most)), g, sums, Write::kAssign);
    add_sums(grads.candidates, block.count);
  }
  if (grads.want_queries) {
    const Matrix to = grads.queries.from_column(column);
    gemm(tile.count, most, block.count, {g}, block.rows, to, Write::kAdd);
    transpose(block.rows.from_column(most), block.count, few, lines);
    if (few) dot_rows(lines, few, block.count, {0, tile.count, block.count, g}, sums);
    add_sums(to, tile.count);
  }
}

// out[c] = sum over j < depth of e[j] e[offset + j], for each row e of a block. Lanes run along d: one long
// sum for each lane would round too coarsely to tell on which side of TransD's clamp a length lies.
inline T* candidate_dots(const Block& block, int64_t depth, int64_t offset, Buffer& buffer) {
  T* out = buffer.reserve(block.padded());
  for (int64_t c = 0; c < block.count; ++c) out[c] = dot(block.rows[c], block.rows[c] + offset, depth)[0];
  std::fill(out + block.count, out + block.padded(), out[block.count - 1]);
  return out;
}

}  // namespace kge::KGE_TARGET
