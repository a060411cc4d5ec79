// The gradients of gathered rows, added to their tables without atomics and in a fixed order.
#pragma once

#include <array>

#include "../common/workers.h"

namespace kge::KGE_TARGET {

class OperandGradients {
 public:
  // `started` are gradients that the caller has zeroed, and whose rows their owners may add to meanwhile.
  // With `once`, one worker alone handles each query.
  OperandGradients(const std::vector<Operand>& operands, const std::vector<Table>& started, int64_t queries,
                   bool once, int workers)
      : operands_(operands), queries_(queries), workers_(workers), states_(workers) {
    std::vector<Table> zeroed = started;
    int64_t staged_width = 0;
    for (const Operand& x : operands) {
      const auto shares = [&](const Operand& y) { return y.grad.data == x.grad.data; };
      const auto scatters = [&](const Operand& y) { return shares(y) && y.ids.data; };
      const bool in_order =
          once && std::none_of(operands.begin(), operands.end(), scatters) && !contains(started, x.grad);
      const bool first = std::none_of(operands.data(), &x, shares);
      const Route route = !x.grad.data ? Route::kNone
                          : in_order   ? (first ? Route::kWritten : Route::kAdded)
                          : workers > 1 && 4 * workers * x.grad.rows <= queries ? Route::kCopied
                                                                                : Route::kOwned;
      routes_.push_back(route);
      copies_.emplace_back(x, workers);
      if (route == Route::kOwned && workers > 1) staged_width += x.grad.width;
      if (!in_order && !contains(zeroed, x.grad)) {
        zero_gradient(x.grad, route == Route::kOwned);
        zeroed.push_back(x.grad);
      }
    }
    // Unless `once`, each worker may stage a row for each query.
    const int64_t fitting = bytes_per_worker(once ? 1 : workers) / sizeof(T);
    chunk_ = staged_width ? std::min(queries, std::max<int64_t>(64, fitting / staged_width)) : queries;
  }

  // Calls work(worker, chunk of the queries) in parallel, and adds up what it gave to `add`.
  template <class F>
  void in_chunks(const F& work) {
    for (int64_t first = 0; first < queries_; first += chunk_) {
      in_parallel(workers_, [&](int worker) {
        start_chunk(states_[worker]);
        work(worker, Range{first, std::min(queries_, first + chunk_)});
      });
      if (workers_ > 1 && std::count(routes_.begin(), routes_.end(), Route::kOwned)) add_staged();
    }
    for (const SharedGradient& copies : copies_) copies.add_up();
  }

  using Rows = std::array<T*, kMaxFew>;

  // write(to) writes the gradient of query n's operand i to to[i][n].
  template <class F>
  KGE_INLINE void add(int worker, const Few& queries, const F& write) {
    choose_rows(worker, queries);
    write(states_[worker].to.data());
    add_chosen(states_[worker]);
  }

  KGE_INLINE void prefetch(int worker, int64_t b) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& x = operands_[i];
      if (routes_[i] == Route::kOwned && owner(x.ids[b], workers_) == worker)
        KGE_TARGET::prefetch(x.grad, x.ids[b]);
      if (routes_[i] == Route::kCopied) {
        const Matrix copy = copies_[i].copy(worker);
        KGE_TARGET::prefetch({copy.data, x.grad.rows, x.grad.width, copy.stride, x.grad.dtype}, x.ids[b]);
      }
    }
  }

 private:
  enum class Route {
    kNone,
    // The row belongs to one query alone, and needs no zeroing.
    kWritten,
    // The same, for an operand that comes up again in the fold.
    kAdded,
    // A small table: each worker adds to a copy.
    kCopied,
    // Only a row's owner adds to it. Others stage the row, and the owner takes it after the chunk.
    kOwned,
  };

  struct alignas(kCacheLine) Stage {
    Buffer buffer;
    // Scratch rows, and then those that wait for their owners.
    Matrix rows;
    std::vector<int64_t> ids;
    // Where the scratch rows in use are added.
    Rows totals;
    int used;
  };

  struct alignas(kCacheLine) State {
    std::vector<Stage> stages;
    std::vector<Rows> to;
  };

  void start_chunk(State& state) const {
    state.stages.resize(operands_.size());
    state.to.resize(operands_.size());
    for (size_t i = 0; i < operands_.size(); ++i) {
      Stage& stage = state.stages[i];
      const int64_t staged = routes_[i] == Route::kOwned && workers_ > 1 ? chunk_ + kLookAhead : 0;
      stage.rows = stage.buffer.reserve(kMaxFew + staged, operands_[i].table.width);
      stage.ids.clear();
    }
  }

  void choose_rows(int worker, const Few& queries) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& x = operands_[i];
      const Route route = routes_[i];
      Stage& stage = states_[worker].stages[i];
      Rows& to = states_[worker].to[i];
      const Matrix total = route == Route::kCopied ? copies_[i].copy(worker) : matrix(x.grad);
      int used = 0;
      for (int n = 0; n < queries.count; ++n) {
        const int64_t row = x.ids[queries.numbers[n]];
        if (route == Route::kNone) {
          to[n] = stage.rows[0];
        } else if (route == Route::kWritten) {
          to[n] = total[row];
        } else if (route == Route::kOwned && owner(row, workers_) != worker) {
          to[n] = stage.rows[kMaxFew + stage.ids.size()];
          stage.ids.push_back(row);
          claim_row(to[n] + kLookAhead * stage.rows.stride, x.table.width);
        } else {
          to[n] = stage.rows[used];
          stage.totals[used++] = total[row];
        }
      }
      stage.used = used;
    }
  }

  void add_chosen(const State& state) const {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Stage& stage = state.stages[i];
      const int64_t width = operands_[i].table.width;
      for (int n = 0; n < stage.used; ++n) add_row(stage.totals[n], stage.rows[n], width);
    }
  }

  void add_staged() {
    in_parallel(workers_, [&](int worker) {
      std::vector<int64_t> own;
      for (const State& state : states_) {
        for (size_t i = 0; i < operands_.size(); ++i) {
          const Table& grad = operands_[i].grad;
          const Stage& stage = state.stages[i];
          const int64_t count = select_owned(own, {stage.ids.data()}, 0, stage.ids.size(), worker, workers_);
          for (int64_t n = 0; n < count; ++n) {
            if (n + kLookAhead < count) KGE_TARGET::prefetch(grad, stage.ids[own[n + kLookAhead]]);
            if (n + 2 * kLookAhead < count)
              prefetch_row(stage.rows[kMaxFew + own[n + 2 * kLookAhead]], grad.width);
            add_row(matrix(grad)[stage.ids[own[n]]], stage.rows[kMaxFew + own[n]], grad.width);
          }
        }
      }
    });
  }

  const std::vector<Operand>& operands_;
  const int64_t queries_;
  const int workers_;
  int64_t chunk_;
  std::vector<Route> routes_;
  std::vector<SharedGradient> copies_;
  std::vector<State> states_;
};

}  // namespace kge::KGE_TARGET
