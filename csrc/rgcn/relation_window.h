// The block-diagonal matrices of a few relations at a time, and their gradients.
//
// Mixing bases for one relation would read them all from memory, and mixing for all relations would write
// the results to memory. A window is large enough for a matrix product, and small enough for the cache.
#pragma once

#include "../common/workers.h"
#include "../matmul/gemm.h"

namespace kge::KGE_TARGET {

// Messages go from the rows of `from` to those of `to`, which may be null. `x` and `from` have the compute
// type.
struct NodeTables {
  Table x, from, to;
};

// to = or += from, or its transpose, for n x n matrices.
inline void move_square(Matrix to, Matrix from, int64_t n, bool transposes, Write write) {
  const auto put = [&](auto at, T* row, Vec v)
                       KGE_LAMBDA { write == Write::kAdd ? at.add(row, v) : at.store(row, v); };
  for (int64_t i = 0; i < n; i += transposes ? kLanes : 1) {
    along(n, [&](auto at) KGE_LAMBDA {
      if (!transposes) return put(at, to[i], at.load(from[i]));
      const int lanes = static_cast<int>(std::min<int64_t>(kLanes, n - i));
      Vec square[kLanes];
      for (int j = 0; j < kLanes; ++j) square[j] = j < at.count ? load(from[at.at + j] + i, lanes) : Vec{};
      transpose(square);
      for (int j = 0; j < lanes; ++j) put(at, to[i + j], square[j]);
    });
  }
}

// A block-diagonal matrix with a line of whole vectors for each row. Products then need no masks: what one
// block writes past its end, the next one overwrites, and rows have room for the last one's.
struct BlockDiagonal {
  BlockDiagonal(int64_t d, int64_t k) : d(d), k(k), stride(round_up(k, kLanes)), size(d * stride) {}

  // Past d, the rows that are multiplied must hold zeros.
  int64_t row_room() const { return (d - 1) / k * k + stride; }

  void pad(T* to, T* from, bool transpose) const {
    each([&](int64_t first, int64_t n) {
      move_square({to + first * stride, stride}, {from + first * k, k}, n, transpose, Write::kAssign);
    });
  }

  void add_unpadded(T* to, T* from, bool transpose) const {
    each([&](int64_t first, int64_t n) {
      move_square({to + first * k, k}, {from + first * stride, stride}, n, transpose, Write::kAdd);
    });
  }

  // out = rows matrix
  void multiply(int64_t count, Matrix rows, T* matrix, Matrix out) const {
    each([&](int64_t first, int64_t n) {
      gemm(count, stride, n, {rows.from_column(first)}, {matrix + first * stride, stride},
           out.from_column(first), Write::kAssign);
    });
  }

  // matrix = or += the blocks of left^T right
  void outer(int64_t count, Matrix left, Matrix right, T* matrix, Write write) const {
    each([&](int64_t first, int64_t n) {
      gemm(n, stride, count, transposed(left.from_column(first)), right.from_column(first),
           {matrix + first * stride, stride}, write);
    });
  }

  int64_t d, k, stride, size;

 private:
  template <class F>
  KGE_INLINE void each(const F& f) const {
    for (int64_t first = 0; first < d; first += k) f(first, std::min(k, d - first));
  }
};

// The gradients of mixing, for one panel of M matrices, which stays in registers while the bases pass.
// `dots` has a vector for each coefficient, whose lanes are yet to be summed.
template <int M>
void unmix_panel(int64_t count, Matrix grads, Matrix mix, const T* bases, T* base_grads, Write write,
                 Matrix dots) {
  constexpr int N = kTileVectors;
  Vec own[M][N];
  unroll<M * N>([&](auto i) KGE_LAMBDA { own[i / N][i % N] = load(grads[i / N] + i % N * kLanes); });
  for (int64_t j = 0; j < count; ++j, bases += kPanel, base_grads += kPanel) {
    Vec sums[N];
    unroll<N>([&](auto n) KGE_LAMBDA {
      __builtin_prefetch(bases + count * kPanel + n * kLanes);
      __builtin_prefetch(base_grads + count * kPanel + n * kLanes);
      sums[n] = write == Write::kAdd ? load(base_grads + n * kLanes) : Vec{};
    });
    unroll<M * N>([&](auto i) KGE_LAMBDA {
      sums[i % N] = fma(splat(mix.data[i / N * mix.stride + j]), own[i / N][i % N], sums[i % N]);
    });
    Vec basis[N];
    unroll<N>([&](auto n) KGE_LAMBDA {
      store(base_grads + n * kLanes, sums[n]);
      basis[n] = load(bases + n * kLanes);
    });
    unroll<M>([&](auto m) KGE_LAMBDA {
      Vec dot{};
      unroll<N>([&](auto n) KGE_LAMBDA { dot = fma(own[m][n], basis[n], dot); });
      T* total = dots.data + m * dots.stride + j * kLanes;
      store(total, load(total) + dot);
    });
  }
}

// The backward pass has the matrices and their gradients transposed.
class RelationWindow {
 public:
  RelationWindow(const MessageArgs& args, bool backward, int threads)
      : blocks(args.x.table.width, args.matrices.table.width / args.x.table.width),
        capacity(
            std::min(args.relations, best_capacity(blocks.size, args.coefficients.table.width, threads))),
        wants_values(!backward || args.x.grad.data),
        wants_grads(args.matrices.grad.data || args.coefficients.grad.data),
        args_(args),
        backward_(backward),
        threads_(threads),
        base_count_(args.coefficients.table.width),
        panels_(ceil_div(blocks.size, kPanel)) {
    if (wants_values) values_ = matrices(!base_count_);
    if (wants_grads) grads_ = matrices(false);
    if (base_count_) bases_ = panels();
    if (base_count_ && wants_grads) base_grads_ = panels();
  }

  T* value(int64_t relation) const { return values_[relation - relations_.begin]; }
  T* grad(int64_t relation) const { return grads_[relation - relations_.begin]; }

  // Calls `use` for each window of one direction's relations. It must fill their gradients, if wanted.
  template <class F>
  void slide(int direction, const F& use) {
    if (base_count_) read_bases(direction * base_count_);
    relations_ = {};
    do {
      const Range done = relations_;
      relations_ = {done.end, std::min(args_.relations, done.end + capacity)};
      const Range finished = wants_grads ? done : Range{}, next = wants_values ? relations_ : Range{};
      if (base_count_) {
        exchange_with_bases(direction * args_.relations, finished, next);
      } else {
        exchange(direction * args_.relations, finished, next);
      }
      use(relations_);
    } while (relations_.size());
    if (base_count_ && args_.matrices.grad.data) write_base_grads(direction * base_count_);
  }

  const BlockDiagonal blocks;
  const int64_t capacity;
  const bool wants_values, wants_grads;

 private:
  static int64_t best_capacity(int64_t size, int64_t bases, int threads) {
    constexpr int64_t kCached = 1 << 20;
    if (threads > 1) return std::max<int64_t>(kCached / 2 / size, 3 * kTileRows);
    if (!bases) return 1;
    // Bases that stay in the last cache are cheap to read again, and a short window helps them stay.
    return std::max<int64_t>(kCached / 8 / size, bases * size <= kCached ? kTileRows : 3 * kTileRows);
  }

  // One for each relation of the window, in whole panels. Rows a power of two apart would share their places
  // in the cache.
  Matrix matrices(bool zero) {
    const int64_t width = panels_ * kPanel + kLanes;
    const Matrix rows = buffers_.emplace_back().reserve(capacity, width);
    const int64_t first = zero ? 0 : blocks.size;
    for (int64_t i = 0; i < capacity; ++i) zero_row(rows[i] + first, width - first);
    return rows;
  }

  // Row p holds panel p of each basis, so that mixing reads memory in order.
  Matrix panels() { return buffers_.emplace_back().reserve(panels_, base_count_ * kPanel); }

  // Calls f(i, room for a padded matrix, room for a stored one).
  template <class F>
  void for_matrices(int64_t count, const F& f) const {
    const int workers = std::min(threads_, workers_for(count, kTrafficCost * count * blocks.size));
    in_parallel(workers, [&](int worker) {
      Buffer padded, stored;
      T* room = base_count_ ? padded.zeros(panels_, kPanel).data : nullptr;
      const Range part = share(count, worker, workers);
      for (int64_t i = part.begin; i < part.end; ++i) f(i, room, stored);
    });
  }

  void read(T* to, int64_t row, Buffer& stored) const {
    T* from = view_rows(args_.matrices.table, {}, row, 1, stored).data;
    prefetch_row(from, args_.matrices.table.width);
    blocks.pad(to, from, backward_);
  }
  void write(int64_t row, T* grad) const {
    T* to = matrix(args_.matrices.grad)[row];
    prefetch_row(to, args_.matrices.grad.width);
    blocks.add_unpadded(to, grad, true);
  }

  // Hands in the gradients of the `finished` relations, and gets the `next` ones' matrices. The direction's
  // rows start at `offset`.
  void exchange(int64_t offset, Range finished, Range next) const {
    for_matrices(std::max(finished.size(), next.size()), [&](int64_t i, T*, Buffer& stored) {
      if (i < finished.size()) write(offset + finished.begin + i, grads_[i]);
      if (i < next.size()) read(values_[i], offset + next.begin + i, stored);
    });
  }

  void read_bases(int64_t first) const {
    for_matrices(base_count_, [&](int64_t i, T* padded, Buffer& stored) {
      read(padded, first + i, stored);
      for (int64_t p = 0; p < panels_; ++p) copy_row(bases_[p] + i * kPanel, padded + p * kPanel, kPanel);
    });
  }

  void write_base_grads(int64_t first) const {
    for_matrices(base_count_, [&](int64_t i, T* padded, Buffer&) {
      for (int64_t p = 0; p < panels_; ++p)
        copy_row(padded + p * kPanel, base_grads_[p] + i * kPanel, kPanel);
      write(first + i, padded);
    });
  }

  // Reading the bases takes longer than the arithmetic, so one pass serves both windows.
  void exchange_with_bases(int64_t offset, Range finished, Range next) const {
    const int64_t count = finished.size();
    const double work = 1.0 * (count + next.size()) * base_count_ * blocks.size;
    const int workers = std::min(threads_, workers_for(panels_, work));
    const Table &table = args_.coefficients.table, &mix_grad = args_.coefficients.grad;
    Buffer buffers[3];
    const Matrix unmix = view_rows(table, {}, offset + finished.begin, count, buffers[0]),
                 mix = view_rows(table, {}, offset + next.begin, next.size(), buffers[1]);
    const Matrix shares = buffers[2].zeros(workers * count, base_count_ * kLanes);
    in_parallel(workers, [&](int worker) {
      const Range part = share(panels_, worker, workers);
      for (int64_t p = part.begin; p < part.end; ++p) {
        for (int64_t i = 0; i < count; i += kTileRows) {
          with_constant<kTileRows>(std::min<int64_t>(kTileRows, count - i), [&](auto M) KGE_LAMBDA {
            unmix_panel<M>(base_count_, grads_.from_row(i).from_column(p * kPanel), unmix.from_row(i),
                           bases_[p], base_grads_[p], finished.begin + i ? Write::kAdd : Write::kAssign,
                           shares.from_row(worker * count + i));
          });
        }
        if (next.size()) {
          gemm(next.size(), kPanel, base_count_, {mix}, {bases_[p], kPanel}, values_.from_column(p * kPanel),
               Write::kAssign);
        }
      }
    });
    for (int64_t i = 0; mix_grad.data && i < workers * count; ++i) {
      for (int64_t j = 0; j < base_count_; ++j)
        matrix(mix_grad)[offset + finished.begin + i % count][j] += total(shares[i] + j * kLanes, kLanes);
    }
  }

  const MessageArgs& args_;
  const bool backward_;
  const int threads_;
  // Zero where each relation has a matrix of its own.
  const int64_t base_count_;
  const int64_t panels_;
  Range relations_{};
  std::vector<Buffer> buffers_;
  Matrix values_, grads_, bases_, base_grads_;
};

}  // namespace kge::KGE_TARGET
