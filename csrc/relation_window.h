// The block-diagonal matrices of a few relations at a time, and their gradients.
//
// Mixing bases for one relation would read them all from memory, and mixing for all relations would write
// the results to memory. A window is large enough for a matrix product, and small enough for the cache.
#pragma once

#include "gemm.h"
#include "messages.h"
#include "workers.h"

namespace kge::KGE_TARGET {

// A block-diagonal matrix as lines of whole vectors. Products then need no masks: what one step writes past
// its end, the next one overwrites, and rows have room for the last one's.
//
// A large block has a line for each of its rows. Small blocks share lines, as many side by side as fill a
// vector, and a shuffle gives each its own element of the row that it multiplies.
struct Blocks {
  Blocks(int64_t d, int64_t k)
      : d(d),
        k(k),
        span(k > kSmall ? k : kLanes / k * k),
        stride(round_up(k, kLanes)),
        size((k > kSmall ? d : ceil_div(d, span) * k) * stride) {}

  // Past d, the rows that are multiplied must hold zeros.
  int64_t row_room() const { return round_up(d, span) + kLanes; }

  void pad(T* to, const T* from, bool transpose) const {
    each([&](int64_t first, int64_t n) {
      T* line = to + place(first);
      for (int64_t i = 0; i < n; ++i, line += stride) {
        if (!transpose) copy_row(line, from + (first + i) * k, n);
        for (int64_t j = 0; transpose && j < n; ++j) line[j] = from[(first + j) * k + i];
      }
    });
  }

  void add_unpadded(T* to, const T* from) const {
    each([&](int64_t first, int64_t n) {
      const T* line = from + place(first);
      for (int64_t i = 0; i < n; ++i, line += stride) add_row(to + (first + i) * k, line, n);
    });
  }

  // out = rows matrix
  void multiply(int64_t count, Matrix rows, T* matrix, Matrix out) const {
    for (int64_t first = 0; first < d; first += span, matrix += k * stride) {
      const Matrix x = rows.from_column(first), y = out.from_column(first), lines{matrix, stride};
      if (k > kSmall) {
        gemm(count, stride, std::min(k, d - first), {x}, lines, y, Write::kAssign);
      } else {
        with_constant<kSmall>(k, [&](auto K) KGE_LAMBDA { multiply_small<K>(count, x, lines, y); });
      }
    }
  }

  // matrix = or += the blocks of left^T right
  void outer(int64_t count, Matrix left, Matrix right, T* matrix, Write write) const {
    for (int64_t first = 0; first < d; first += span, matrix += k * stride) {
      const Matrix x = left.from_column(first), y = right.from_column(first), lines{matrix, stride};
      if (k > kSmall) {
        gemm(std::min(k, d - first), stride, count, transposed(x), y, lines, write);
      } else {
        with_constant<kSmall>(k, [&](auto K) KGE_LAMBDA { outer_small<K>(count, x, y, lines, write); });
      }
    }
  }

  // `span` columns share their lines, which lie `stride` apart.
  int64_t d, k, span, stride, size;

 private:
  // A block this small stays in registers; gemm's tiles would cost more to set up than to compute.
  static constexpr int kSmall = std::min(kLanes, 8);

  template <class F>
  KGE_INLINE void each(const F& f) const {
    for (int64_t first = 0; first < d; first += k) f(first, std::min(k, d - first));
  }

  // Of the first line of the block that starts at this column.
  int64_t place(int64_t first) const { return first / span * k * stride + first % span; }

  // Element I of each block, in all of that block's lanes.
  template <int K, int I>
  struct Spread {
    static constexpr int from(int j) { return std::min(j / K * K + I, kLanes - 1); }
  };

  template <int K>
  static void multiply_small(int64_t count, Matrix x, Matrix block, Matrix y) {
    Vec lines[K];
    unroll<K>([&](auto i) KGE_LAMBDA { lines[i] = load(block[i]); });
    for (; count > 0; --count, x.data += x.stride, y.data += y.stride) {
      const Vec row = load(x.data);
      Vec sum{};
      unroll<K>([&](auto i) KGE_LAMBDA { sum = fma(shuffle<Spread<K, i>>(row, row), lines[i], sum); });
      store(y.data, sum);
    }
  }

  template <int K>
  static void outer_small(int64_t count, Matrix x, Matrix y, Matrix block, Write write) {
    Vec sums[K] = {};
    for (; count > 0; --count, x.data += x.stride, y.data += y.stride) {
      const Vec left = load(x.data), right = load(y.data);
      unroll<K>([&](auto i) KGE_LAMBDA { sums[i] = fma(shuffle<Spread<K, i>>(left, left), right, sums[i]); });
    }
    unroll<K>([&](auto i)
                  KGE_LAMBDA { store(block[i], write == Write::kAdd ? sums[i] + load(block[i]) : sums[i]); });
  }
};

// c (rows x columns) += a (rows x depth) b^T, where depth is whole vectors.
inline void add_dots(int64_t rows, int64_t columns, int64_t depth, Matrix a, Matrix b, Matrix c) {
  constexpr int M = 4, N = kTileVectors;
  for (int64_t i = 0; i < rows; i += M) {
    for (int64_t j = 0; j < columns; j += N) {
      const T *left[M], *right[N];
      unroll<M>([&](auto m) KGE_LAMBDA { left[m] = a[std::min(i + m, rows - 1)]; });
      unroll<N>([&](auto n) KGE_LAMBDA { right[n] = b[std::min(j + n, columns - 1)]; });
      Vec sums[M][N] = {};
      for (int64_t at = 0; at < depth; at += kLanes) {
        unroll<M * N>([&](auto s) KGE_LAMBDA {
          sums[s / N][s % N] = fma(load(left[s / N] + at), load(right[s % N] + at), sums[s / N][s % N]);
        });
      }
      unroll<M * N>([&](auto s) KGE_LAMBDA {
        if (i + s / N < rows && j + s % N < columns)
          c[i + s / N][j + s % N] += lane_sum(sums[s / N][s % N])[0];
      });
    }
  }
}

// The backward pass has the matrices transposed.
class RelationWindow {
 public:
  // With no bases to mix and no threads to share with, one relation at a time is best.
  RelationWindow(const MessageArgs& args, bool backward, int threads)
      : blocks(args.x.table.width, args.matrices.table.width / args.x.table.width),
        capacity(std::min(args.relations, threads == 1 && !args.coefficients.table.width
                                              ? 1
                                              : std::max(kElements / blocks.size, kFewest))),
        wants_values(!backward || args.x.grad.data),
        wants_grads(args.matrices.grad.data || args.coefficients.grad.data),
        args_(args),
        backward_(backward),
        threads_(threads),
        base_count_(args.coefficients.table.width) {
    if (wants_values) values_ = matrices(capacity, !base_count_);
    if (wants_grads) grads_ = matrices(capacity, false);
    if (wants_values) bases_ = matrices(base_count_, true);
    if (args.coefficients.grad.data) plain_bases_ = matrices(base_count_, true);
    if (args.matrices.grad.data) base_grads_ = matrices(base_count_, true);
  }

  T* value(int64_t relation) const { return values_[relation - relations_.begin]; }
  T* grad(int64_t relation) const { return grads_[relation - relations_.begin]; }

  // Calls `use` for each window of one direction's relations. It must fill their gradients, if wanted.
  template <class F>
  void slide(int direction, const F& use) {
    read(bases_, direction * base_count_, base_count_, backward_);
    read(plain_bases_, direction * base_count_, base_count_, false);
    for (int64_t first = 0; first < args_.relations; first += capacity) {
      relations_ = {first, std::min(args_.relations, first + capacity)};
      const int64_t row = direction * args_.relations + first;
      if (base_count_) {
        const Matrix mix = view_rows(args_.coefficients.table, {}, row, relations_.size(), widened_);
        if (wants_values) mix_bases(mix);
        use(relations_);
        if (wants_grads) unmix_grads(mix, row);
      } else {
        read(values_, row, relations_.size(), backward_);
        use(relations_);
        write(grads_, row, relations_.size());
      }
    }
    write(base_grads_, direction * base_count_, base_count_);
  }

  const Blocks blocks;
  const int64_t capacity;
  const bool wants_values, wants_grads;

 private:
  static constexpr int64_t kElements = 1 << 19, kFewest = 3 * kTileRows;
  // Columns of all the bases that stay in the first-level cache.
  static constexpr int64_t kStrip = 512;

  // Rows a power of two apart would share their places in the cache.
  Matrix matrices(int64_t count, bool zero) {
    const int64_t width = (blocks.size / kLanes | 1) * kLanes;
    if (count == 0) return {};
    return zero ? buffers_.emplace_back().zeros(count, width) : buffers_.emplace_back().reserve(count, width);
  }

  template <class F>
  void for_matrices(Matrix padded, int64_t count, const F& f) const {
    if (!padded.data) return;
    const int workers = std::min(threads_, workers_for(count, kTrafficCost * count * blocks.size));
    in_parallel(workers, [&](int worker) { f(share(count, worker, workers)); });
  }

  void read(Matrix to, int64_t first, int64_t count, bool transpose) const {
    for_matrices(to, count, [&](Range part) {
      Buffer widened;
      for (int64_t i = part.begin; i < part.end; ++i)
        blocks.pad(to[i], view_rows(args_.matrices.table, {}, first + i, 1, widened).data, transpose);
    });
  }

  // Moves padded gradients to the result, and leaves zeros.
  void write(Matrix from, int64_t first, int64_t count) const {
    for_matrices(from, count, [&](Range part) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        blocks.add_unpadded(matrix(args_.matrices.grad)[first + i], from[i]);
        zero_row(from[i], blocks.size);
      }
    });
  }

  int mixing_workers() const {
    const double work = 1.0 * relations_.size() * base_count_ * blocks.size;
    return std::min(threads_, workers_for(ceil_div(blocks.size, kStrip), work));
  }

  template <class F>
  void for_strips(const F& f) const {
    const int workers = mixing_workers();
    in_parallel(workers, [&](int worker) {
      const Range part = share(blocks.size, worker, workers, kStrip);
      for (int64_t j = part.begin; j < part.end; j += kStrip) f(worker, j, std::min(kStrip, part.end - j));
    });
  }

  // c = or += a b, for a small a. All rows of b and c are streams: too many for the hardware's prefetcher.
  static void stream(int64_t rows, int64_t width, int64_t depth, const Left& a, Matrix b, Matrix c,
                     Write write) {
    for (int64_t j = 0; j < width; j += kPanel) {
      for (int64_t at = j + 2 * kPanel; at < j + 3 * kPanel; at += kCacheLine / sizeof(T)) {
        for (int64_t i = 0; i < depth; ++i) __builtin_prefetch(b[i] + at);
        for (int64_t i = 0; i < rows; ++i) __builtin_prefetch(c[i] + at, 1);
      }
      gemm(rows, std::min<int64_t>(kPanel, width - j), depth, a, b.from_column(j), c.from_column(j), write);
    }
  }

  void mix_bases(Matrix mix) const {
    for_strips([&](int, int64_t j, int64_t width) {
      stream(relations_.size(), width, base_count_, {mix}, bases_.from_column(j), values_.from_column(j),
             Write::kAssign);
    });
  }

  void unmix_grads(Matrix mix, int64_t row) const {
    const int64_t count = relations_.size();
    Buffer buffer;
    const Matrix shares = buffer.zeros(mixing_workers() * count, base_count_);
    for_strips([&](int worker, int64_t j, int64_t width) {
      const Matrix grads = grads_.from_column(j);
      if (base_grads_.data)
        stream(base_count_, width, count, transposed(mix), grads, base_grads_.from_column(j), Write::kAdd);
      if (plain_bases_.data)
        add_dots(count, base_count_, width, grads, plain_bases_.from_column(j),
                 shares.from_row(worker * count));
    });
    for (int64_t i = 0; plain_bases_.data && i < mixing_workers() * count; ++i)
      add_row(matrix(args_.coefficients.grad)[row + i % count], shares[i], base_count_);
  }

  const MessageArgs& args_;
  const bool backward_;
  const int threads_;
  // Zero where each relation has a matrix of its own.
  const int64_t base_count_;
  Range relations_{};
  std::vector<Buffer> buffers_;
  Buffer widened_;
  Matrix values_, grads_, bases_, plain_bases_, base_grads_;
};

}  // namespace kge::KGE_TARGET
