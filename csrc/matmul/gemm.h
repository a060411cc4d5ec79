// The one matrix product, and the transposed panels that it streams.
//
// A tile of the result stays in registers: each step loads a few vectors of b and broadcasts a few values of
// a. Every element is summed over k in order, whatever tile it falls in.
#pragma once

#include "../common/tables.h"

namespace kge::KGE_TARGET {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanel = kTileVectors * kLanes;

// The left factor, whose element (i, k) is rows[i][k step].
struct Left {
  Matrix rows;
  int64_t step = 1;
};
inline Left transposed(Matrix m) { return {{m.data, 1}, m.stride}; }

enum class Write { kAssign, kAdd };

template <int M, int N, bool kPartial>
__attribute__((noinline)) void gemm_tile(int64_t depth, const Left& a, const Matrix& b, const Matrix& c,
                                         int last_lanes, Write write) {
  const auto get = [&](const T* row, auto n) KGE_LAMBDA {
    return kPartial && n == N - 1 ? load(row + n * kLanes, last_lanes) : load(row + n * kLanes);
  };
  const T* left[M];
  unroll<M>([&](auto m) KGE_LAMBDA { left[m] = a.rows[m]; });
  Vec sums[M][N] = {};
  const T* right = b.data;
  for (int64_t at = 0, step = a.step, k = depth; k > 0; --k, at += step, right += b.stride) {
    Vec columns[N];
    unroll<N>([&](auto n) KGE_LAMBDA { columns[n] = get(right, n); });
    unroll<M>([&](auto m) KGE_LAMBDA {
      const Vec value = splat(left[m][at]);
      unroll<N>([&](auto n) KGE_LAMBDA { sums[m][n] = fma(value, columns[n], sums[m][n]); });
    });
  }
  unroll<M>([&](auto m) KGE_LAMBDA {
    T* row = c[m];
    unroll<N>([&](auto n) KGE_LAMBDA {
      const Vec value = write == Write::kAdd ? sums[m][n] + get(row, n) : sums[m][n];
      kPartial&& n == N - 1 ? store(row + n * kLanes, value, last_lanes) : store(row + n * kLanes, value);
    });
  });
}

// c (rows x columns) = or += a (rows x depth) b (depth x columns). The rows of b are evenly spaced.
inline void gemm(int64_t rows, int64_t columns, int64_t depth, const Left& a, Matrix b, Matrix c,
                 Write write) {
  // Tiles of nearly equal size, since a narrow last one would run far below the peak.
  int64_t vectors = ceil_div(columns, kLanes);
  for (int64_t j = 0, strips = ceil_div(vectors, kTileVectors); strips > 0; --strips) {
    const int64_t n = ceil_div(vectors, strips);
    const int last_lanes = static_cast<int>(std::min<int64_t>(kLanes, columns - j - (n - 1) * kLanes));
    for (int64_t i = 0; i < rows;) {
      const int64_t left = rows - i, m = left >= 2 * kTileRows ? kTileRows
                                         : left > kTileRows    ? left / 2
                                                               : left;
      // The result's rows would otherwise be fetched only once the tile is done.
      for (int64_t row = i; write == Write::kAdd && row < i + m; ++row) prefetch_row(c[row] + j, n * kLanes);
      with_constant<kTileRows>(m, [&](auto M) KGE_LAMBDA {
        with_constant<kTileVectors>(n, [&](auto N) KGE_LAMBDA {
          const auto tile = last_lanes == kLanes ? gemm_tile<M, N, false> : gemm_tile<M, N, true>;
          tile(depth, {a.rows.from_row(i), a.step}, b.from_column(j), c.from_row(i).from_column(j),
               last_lanes, write);
        });
      });
      i += m;
    }
    j += n * kLanes;
    vectors -= n;
  }
}

// Calls put(j, the elements j of `count` rows) for the first columns j. Spare lanes repeat the last row.
// expect(lanes) comes before each square of them.
template <class F, class Expect>
KGE_INLINE void rows_to_lanes(Matrix rows, int64_t count, int64_t columns, const F& put,
                              const Expect& expect) {
  const T* from[kLanes];
  for (int i = 0; i < kLanes; ++i) from[i] = rows[std::min<int64_t>(i, count - 1)];
  along(columns, [&](auto at) KGE_LAMBDA {
    Vec square[kLanes];
    unroll<kLanes>([&](auto i) KGE_LAMBDA { square[i] = at.load(from[i]); });
    expect(at);
    transpose(square);
    unroll<kLanes>([&](auto j) KGE_LAMBDA {
      if (j < at.count) put(at.at + j, square[j]);
    });
  });
}
template <class F>
KGE_INLINE void rows_to_lanes(Matrix rows, int64_t count, int64_t columns, const F& put) {
  rows_to_lanes(rows, count, columns, put, [](auto) KGE_LAMBDA {});
}

// An `expect` for the neighbouring rows that start so many after these, at the pace at which these are read.
// Reading many rows at once hides their order from the hardware's prefetcher.
template <int kLocality>
KGE_INLINE auto expect_rows(Matrix rows, int64_t later) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(rows[0]) + later * rows.stride * sizeof(T);
  return [start](auto at) KGE_LAMBDA {
    unroll<ceil_div(kLanes * kVectorBytes, kCacheLine)>([&](auto line) KGE_LAMBDA {
      const uintptr_t address = start + at.at * kVectorBytes + line * kCacheLine;
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
    });
  };
}

// to[j][i] = from[i][j]. The rows of `to` have room for whole vectors.
inline void transpose(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    rows_to_lanes(from.from_row(first), rows - first, columns,
                  [&](int64_t j, Vec v) KGE_LAMBDA { store(to.data + j * to.stride + first, v); });
  }
}

// Transposes `count` rows into panels of kPanel: element j of row i goes to lane i % kPanel of the panel's
// line j. A panel has `depth` lines, of which this fills `width`. Lanes past the last row repeat it.
inline void pack(Matrix rows, int64_t count, int64_t width, T* panels, int64_t depth) {
  for (int64_t first = 0; first < round_up(count, kPanel); first += kLanes) {
    T* to = panels + first / kPanel * depth * kPanel + first % kPanel;
    const Matrix some = rows.from_row(std::min(first, count - 1));
    rows_to_lanes(
        some, std::max<int64_t>(1, count - first), width,
        [&](int64_t j, Vec line) KGE_LAMBDA { store(to + j * kPanel, line); }, expect_rows<2>(some, kPanel));
  }
}

}  // namespace kge::KGE_TARGET
