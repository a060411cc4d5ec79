// Work split among threads. No result depends on which thread runs first, so all are repeatable.
#pragma once

#include <atomic>
#include <exception>

#include "tables.h"

namespace kge::KGE_TARGET {

// How many workers repay their start, for `pieces` of work with this many multiply-adds in all.
inline int workers_for(int64_t pieces, double multiply_adds) {
  constexpr double kWorthAThread = 2e5;
  const double useful = std::min(static_cast<double>(pieces), multiply_adds / kWorthAThread);
  return static_cast<int>(std::clamp<double>(useful, 1, thread_count()));
}

// What moving an element between memory and a register costs, in multiply-adds.
constexpr double kTrafficCost = 8;

// The pool would lose the type of an exception, so it is carried to the caller here. No worker waits for
// another, and so each may throw at any time.
template <class F>
void in_parallel(int workers, const F& work) {
  if (workers == 1) return work(0);
  std::vector<std::exception_ptr> errors(workers);
  const auto guarded = [&](int worker) {
    try {
      work(worker);
    } catch (...) {
      errors[worker] = std::current_exception();
    }
  };
  run_workers(
      workers, [](int worker, const void* f) { (*static_cast<decltype(&guarded)>(f))(worker); }, &guarded);
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

// How much a worker may hold of what others hold too, such as copies of a gradient or partial results. More
// workers get less each, so that a kernel's memory does not grow with the threads.
inline int64_t bytes_per_worker(int workers) { return (32 << 20) / std::max(8, workers); }

// Looks for Ctrl-C after every few million multiply-adds of one worker.
class InterruptCheck {
 public:
  explicit InterruptCheck(double pair_cost) : period_(4e6 / std::max(1.0, pair_cost)) {}

  KGE_INLINE void count(int64_t pairs) {
    if ((done_ += pairs) < period_) return;
    done_ = 0;
    check_interrupt();
  }

 private:
  const int64_t period_;
  int64_t done_ = 0;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// A worker's share of [0, count), in whole units.
inline Range share(int64_t count, int worker, int workers, int64_t unit = 1) {
  const int64_t units = ceil_div(count, unit);
  return {std::min(count, units * worker / workers * unit),
          std::min(count, units * (worker + 1) / workers * unit)};
}

// Calls work(range) for shares of [0, count), which takes this many multiply-adds in all.
template <class F>
void in_shares(int64_t count, double multiply_adds, const F& work) {
  const int workers = workers_for(count, multiply_adds);
  in_parallel(workers, [&](int worker) { work(share(count, worker, workers)); });
}

constexpr int64_t kOwnedRun = 16;

// The worker that alone adds to this row of a gradient. Runs of rows keep cache lines apart; the hash spreads
// frequent ids, which tend to be neighbours.
KGE_INLINE int owner(int64_t row, int workers) {
  return static_cast<int>(
      uint64_t{static_cast<uint32_t>(static_cast<uint64_t>(row) / kOwnedRun) * 2654435769u} * workers >> 32);
}

// Lists the positions among the `count` ids from `first` on that this worker owns, and returns their number.
inline int64_t select_owned(std::vector<int64_t>& positions, Ids ids, int64_t first, int64_t count,
                            int worker, int workers) {
  if (static_cast<int64_t>(positions.size()) < count) positions.resize(count);
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    prefetch_list(ids.data, first + i);
    positions[found] = i;
    found += owner(ids[first + i], workers) == worker;
  }
  return found;
}

// State that a worker makes on first use, and keeps from one parallel region to the next.
template <class State>
class PerWorker {
 public:
  explicit PerWorker(int workers) : states_(workers) {}

  template <class... Args>
  State& get(int worker, const Args&... args) {
    if (!states_[worker]) states_[worker] = std::make_unique<State>(args...);
    return *states_[worker];
  }

 private:
  std::vector<std::unique_ptr<State>> states_;
};

// A row is zeroed by the worker that will add to it, so that it does not move between their caches: by its
// owner, or else by the worker in whose share it lies.
inline void zero_gradient(const Table& grad, bool by_owner = false) {
  if (!grad.data) return;
  const int workers = workers_for(grad.rows, 2.0 * grad.rows * grad.width);
  in_parallel(workers, [&](int worker) {
    const auto zero = [&](Range rows) { zero_row(matrix(grad)[rows.begin], rows.size() * grad.width); };
    if (!by_owner || workers == 1) return zero(share(grad.rows, worker, workers));
    for (int64_t row = 0; row < grad.rows; row += kOwnedRun) {
      if (owner(row, workers) == worker) zero({row, std::min(grad.rows, row + kOwnedRun)});
    }
  });
}

inline bool contains(const std::vector<Table>& grads, const Table& grad) {
  return grad.data &&
         std::any_of(grads.begin(), grads.end(), [&](const Table& x) { return x.data == grad.data; });
}

// Zeroes the distinct gradients among these operands', and returns them.
inline std::vector<Table> zero_gradients(std::vector<Operand> operands, std::initializer_list<Operand> more) {
  std::vector<Table> grads;
  operands.insert(operands.end(), more);
  for (const Operand& x : operands) {
    if (contains(grads, x.grad)) continue;
    zero_gradient(x.grad, x.ids.data);
    grads.push_back(x.grad);
  }
  return grads;
}

// A gradient that all workers add to: each has a copy, and the copies are summed in order.
class SharedGradient {
 public:
  SharedGradient(const Table& grad, int64_t rows, int64_t width, int workers)
      : grad_(grad), rows_(rows), width_(width), buffers_(workers), copies_(workers) {}
  SharedGradient(const Operand& x, int workers)
      : SharedGradient(x.grad, x.table.rows, x.table.width, workers) {}

  Matrix copy(int worker) {
    if (!copies_[worker].data) copies_[worker] = buffers_[worker].zeros(rows_, width_);
    return copies_[worker];
  }

  // To these distinct rows of the gradient.
  void add_up(Ids to = {}) const {
    const auto used = [](const Matrix& copy) { return copy.data != nullptr; };
    if (!grad_.data || std::none_of(copies_.begin(), copies_.end(), used)) return;
    in_shares(rows_, kTrafficCost * rows_ * width_ * copies_.size(), [&](Range rows) {
      for (const Matrix& copy : copies_) {
        for (int64_t i = rows.begin; copy.data && i < rows.end; ++i)
          add_row(matrix(grad_)[to[i]], copy[i], grad_.width);
      }
    });
  }

 private:
  Table grad_;
  int64_t rows_, width_;
  std::vector<Buffer> buffers_;
  std::vector<Matrix> copies_;
};

}  // namespace kge::KGE_TARGET
