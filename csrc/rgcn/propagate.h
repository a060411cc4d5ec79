// Relational message passing: one product for each bundle of edges and direction.
//
// Bundles go by in chunks. First each worker sums the senders of its share of a chunk, and multiplies the
// sums by their relations' matrices. Then each adds the chunk's messages to the nodes that it owns. A worker
// that is alone delivers each product at once. The backward pass is the same walk against the messages, with
// transposed matrices.
#pragma once

#include <numeric>

#include "relation_window.h"
#include "self_loop.h"
#include "small_blocks.h"

namespace kge::KGE_TARGET {

// The bundles that carry a message: edge dropout empties many of the small ones.
struct LiveBundles {
  explicit LiveBundles(const MessageArgs& args)
      : all(args.bundles), weights(static_cast<const T*>(all.weights)), firsts(args.relations + 1), sizes{0} {
    const auto any = [&](int64_t side) {
      return std::any_of(weights + all.starts[side], weights + all.starts[side + 1],
                         [](T x) { return x != 0; });
    };
    numbers.reserve(all.count);
    sizes.reserve(all.count + 1);
    for (int64_t b = 0; b < all.count; ++b) {
      if (!any(2 * b) || !any(2 * b + 1)) continue;
      numbers.push_back(b);
      ++firsts[all.relations[b] + 1];
      sizes.push_back(sizes.back() + all.starts[2 * b + 2] - all.starts[2 * b]);
    }
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  }

  const Bundles& all;
  const T* const weights;
  // Their numbers among all, each relation's first position among them, and the entries before each.
  std::vector<int64_t> numbers, firsts, sizes;
};

// Moves rows between a table and the bundles, through registers that hold a strip of columns.
class Mover {
 public:
  explicit Mover(const LiveBundles& live) : live_(live) {}

  // sums = the weighted rows on one side of each bundle. Each row is filled up to whole vectors with zeros.
  void collect(Matrix sums, const Table& table, Range positions, int side) {
    list(table, positions, side, [](int64_t) { return true; });
    for_strips(table.width, [&](int64_t column, auto N, int lanes) KGE_LAMBDA {
      const Entry* entry = entries_.data();
      T* to = sums.data + column;
      for (const Entry* end : ends_) {
        Vec sum[N] = {};
        for (; entry < end; ++entry) {
          fetch<N>(entry[kAhead].row + column);
          const T* row = entry->row + column;
          const Vec weight = splat(entry->weight);
          unroll<N - 1>([&](auto n) KGE_LAMBDA { sum[n] = fma(weight, load(row + n * kLanes), sum[n]); });
          sum[N - 1] = fma(weight, load(row + (N - 1) * kLanes, lanes), sum[N - 1]);
        }
        unroll<N>([&](auto n) KGE_LAMBDA { store(to + n * kLanes, sum[n]); });
        to += sums.stride;
      }
    });
  }

  // Adds each bundle's message, weighted, to those rows on one side of it that the worker owns.
  void deliver(Matrix messages, const Table& table, Range positions, int side, int worker, int workers) {
    list(table, positions, side, [&](int64_t node) { return owner(node, workers) == worker; });
    for_strips(table.width, [&](int64_t column, auto N, int lanes) KGE_LAMBDA {
      const Entry* entry = entries_.data();
      const T* from = messages.data + column;
      for (const Entry* end : ends_) {
        Vec message[N];
        if (entry < end) unroll<N>([&](auto n) KGE_LAMBDA { message[n] = load(from + n * kLanes); });
        for (; entry < end; ++entry) {
          fetch<N>(entry[kAhead].row + column);
          T* row = entry->row + column;
          const Vec weight = splat(entry->weight);
          unroll<N - 1>([&](auto n) KGE_LAMBDA {
            store(row + n * kLanes, fma(weight, message[n], load(row + n * kLanes)));
          });
          row += (N - 1) * kLanes;
          store(row, fma(weight, message[N - 1], load(row, lanes)), lanes);
        }
        from += messages.stride;
      }
    });
  }

 private:
  static constexpr int kAhead = 8, kStrip = std::min(16, kRegisters - 3);

  struct Entry {
    T* row;
    T weight;
  };

  // Listing the entries that have a weight takes no branch, and lets their rows be asked for ahead.
  template <class Wanted>
  KGE_INLINE void list(const Table& table, Range positions, int side, const Wanted& wanted) {
    const size_t most = live_.sizes[positions.end] - live_.sizes[positions.begin] + kAhead;
    if (entries_.size() < most) entries_.resize(most);
    ends_.resize(positions.size());
    const int64_t *nodes = live_.all.nodes.data, *starts = live_.all.starts.data + side,
                  stride = table.stride;
    const T* weights = live_.weights;
    T* rows = matrix(table).data;
    Entry* next = entries_.data();
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      const int64_t* span = starts + 2 * live_.numbers[at];
      for (int64_t i = span[0], end = span[1]; i < end; ++i) {
        const int64_t node = nodes[i];
        const T weight = weights[i];
        *next = {rows + node * stride, weight};
        next += (weight != 0) & wanted(node);
      }
      ends_[at - positions.begin] = next;
    }
    std::fill_n(next, kAhead, Entry{rows, 0});
  }

  // Calls f(column, N, lanes) for strips of N vectors, of which the last has so many lanes.
  template <class F>
  static KGE_INLINE void for_strips(int64_t width, const F& f) {
    for (int64_t column = 0; column < width; column += kStrip * kLanes) {
      const int64_t own = std::min<int64_t>(kStrip * kLanes, width - column), n = ceil_div(own, kLanes);
      const int lanes = static_cast<int>(own - (n - 1) * kLanes);
      with_constant<kStrip>(n, [&](auto N) KGE_LAMBDA { f(column, N, lanes); });
    }
  }

  template <int N>
  static KGE_INLINE void fetch(const T* row) {
    unroll<ceil_div(N * kVectorBytes, kCacheLine)>(
        [&](auto line) KGE_LAMBDA { __builtin_prefetch(row + line * kCacheLine / sizeof(T)); });
    // A masked vector waits for all the lines that it spans.
    __builtin_prefetch(row + N * kLanes - 1);
  }

  const LiveBundles& live_;
  std::vector<Entry> entries_;
  // Of each listed bundle's entries.
  std::vector<const Entry*> ends_;
};

class Propagation {
 public:
  Propagation(const MessageArgs& args, const LiveBundles& live, const NodeTables& tables, bool backward,
              int threads)
      : live_(live),
        tables_(tables),
        backward_(backward),
        threads_(threads),
        window_(args, backward, threads),
        blocks_(window_.blocks),
        states_(threads) {}

  void run(int direction) {
    const std::vector<int64_t>& firsts = live_.firsts;
    const int64_t chunk = std::min<int64_t>(kChunk * threads_, live_.numbers.size());
    if (window_.wants_values && threads_ > 1) messages_ = shared_.reserve(chunk, blocks_.row_room());
    sender_ = direction ^ backward_;
    window_.slide(direction, [&](Range relations) {
      for (int64_t r = relations.begin; window_.wants_grads && r < relations.end; ++r) {
        if (firsts[r] == firsts[r + 1]) zero_row(window_.grad(r), blocks_.size);
      }
      const Range all{firsts[relations.begin], firsts[relations.end]};
      for (int i = 0, count = all.size() ? ceil_div(all.size(), chunk) : 0; i < count; ++i) {
        const Range part = share(all.size(), i, count);
        pass({all.begin + part.begin, all.begin + part.end});
      }
    });
  }

  // The multiply-adds before a position, in one direction. Rows come from all over their tables, so moving an
  // element costs many.
  static double cost(const LiveBundles& live, const BlockDiagonal& blocks, int64_t position) {
    return 1.0 * position * blocks.size + kTrafficCost * blocks.d * live.sizes[position];
  }

 private:
  // Bundles for each worker in a chunk, and in one product.
  static constexpr int64_t kChunk = 1024, kPiece = 16 * kTileRows;

  struct Worker {
    Worker(const LiveBundles& live, int64_t rows, int64_t width)
        : mover(live),
          sums(buffers[0].zeros(rows, width)),
          inputs(buffers[1].zeros(rows, width)),
          products(buffers[2].zeros(rows, width)) {}

    Mover mover;
    Buffer buffers[3], spill;
    const Matrix sums, inputs, products;
    // The relation whose gradient an earlier worker also writes, so that this one's share waits in `spill`.
    int64_t spilled = -1;
  };

  Worker& state_of(int worker) {
    return states_.get(worker, live_, std::min<int64_t>(kPiece, live_.numbers.size()), blocks_.row_room());
  }

  void pass(Range chunk) {
    const double first = cost(live_, blocks_, chunk.begin), total = cost(live_, blocks_, chunk.end) - first;
    const int workers = std::min(threads_, workers_for(chunk.size(), total));
    if (workers == 1) return transform(state_of(0), chunk, chunk, true);
    const auto boundary = [&](int worker) -> int64_t {
      if (worker == workers) return chunk.end;
      const int64_t* sizes = live_.sizes.data();
      const auto is_before = [&](const int64_t& size) {
        return cost(live_, blocks_, &size - sizes) < first + total * worker / workers;
      };
      return std::partition_point(sizes + chunk.begin, sizes + chunk.end, is_before) - sizes;
    };
    in_parallel(workers, [&](int worker) {
      transform(state_of(worker), chunk, {boundary(worker), boundary(worker + 1)}, false);
    });
    in_parallel(workers, [&](int worker) {
      if (window_.wants_values)
        state_of(worker).mover.deliver(messages_, tables_.to, chunk, !sender_, worker, workers);
      const Range part = share(blocks_.size, worker, workers, kLanes);
      for (int i = 0; i < workers; ++i) {
        if (Worker& other = state_of(i); other.spilled >= 0) {
          add_row(window_.grad(other.spilled) + part.begin, other.spill.reserve(blocks_.size) + part.begin,
                  part.size());
        }
      }
    });
  }

  void transform(Worker& state, Range chunk, Range own, bool alone) {
    state.spilled = -1;
    for (int64_t at = own.begin; at < own.end;) {
      const int64_t relation = live_.all.relations[live_.numbers[at]];
      const int64_t left = std::min(own.end, live_.firsts[relation + 1]) - at;
      const Range piece{at, at + (left >= 2 * kPiece ? kPiece : left > kPiece ? left / 2 : left)};
      state.mover.collect(state.sums, tables_.from, piece, sender_);
      const Matrix products = alone ? state.products : messages_.from_row(at - chunk.begin);
      if (window_.wants_values) blocks_.multiply(piece.size(), state.sums, window_.value(relation), products);
      if (window_.wants_grads) {
        const bool opens = at == live_.firsts[relation],
                   spills = !opens && at == own.begin && at > chunk.begin;
        if (spills) {
          state.spilled = relation;
          zero_row(state.spill.reserve(blocks_.size), blocks_.size);
        }
        state.mover.collect(state.inputs, tables_.x, piece, !sender_);
        T* grad = state.spilled == relation ? state.spill.reserve(blocks_.size) : window_.grad(relation);
        blocks_.outer(piece.size(), state.sums, state.inputs, grad, opens ? Write::kAssign : Write::kAdd);
      }
      if (window_.wants_values && alone) state.mover.deliver(products, tables_.to, piece, !sender_, 0, 1);
      at = piece.end;
    }
  }

  const LiveBundles& live_;
  const NodeTables tables_;
  const bool backward_;
  const int threads_;
  RelationWindow window_;
  const BlockDiagonal& blocks_;
  PerWorker<Worker> states_;
  Buffer shared_;
  Matrix messages_;
  // The side of a bundle whose rows of `from` are summed.
  int sender_ = 0;
};

// Each row is read many times, so a 16-bit table is converted once.
inline Table widened(const Table& table, Buffer& buffer) {
  if (is_native(table)) return table;
  const Table wide = buffer.table(table.rows, table.width);
  in_shares(table.rows, kTrafficCost * table.rows * table.width, [&](Range rows) {
    for (int64_t i = rows.begin; i < rows.end; ++i) read_row(matrix(wide)[i], table, i);
  });
  return wide;
}

// Fills `to`, and returns a table in `buffer` that must be added to it, or a null one.
inline Table walk_graph(const MessageArgs& args, const NodeTables& tables, bool backward, Buffer& buffer) {
  const Table &x = tables.x, &from = tables.from, &to = tables.to;
  if (SmallBlocks::suit(args)) {
    SmallBlocks(args, tables, backward).run();
    return {};
  }
  const LiveBundles live(args);
  const BlockDiagonal blocks(x.width, args.matrices.table.width / x.width);
  const double work = Propagation::cost(live, blocks, live.numbers.size());
  if (thread_count() != 2 || workers_for(2, work - kTrafficCost * to.rows * to.width) == 1) {
    zero_gradient(to, true);
    Propagation both(args, live, tables, backward, thread_count());
    for (const int direction : {0, 1}) both.run(direction);
    return {};
  }
  // Passing messages and matrices between cores takes as long as making them. So two threads take a direction
  // each, and share nothing until their results are added. More would need too many tables for that.
  const Table results[] = {to, to.data ? buffer.table(to.rows, to.width) : to};
  in_parallel(2, [&](int direction) {
    const Table& own = results[direction];
    if (own.data) zero_row(matrix(own).data, own.rows * own.stride);
    Propagation(args, live, {x, from, own}, backward, 1).run(direction);
  });
  return results[1];
}

inline void add_table(const Table& to, const Table& from) {
  in_shares(to.rows, kTrafficCost * to.rows * to.width, [&](Range rows) {
    for (int64_t i = rows.begin; i < rows.end; ++i) add_row(matrix(to)[i], matrix(from)[i], to.width);
  });
}

inline void pass_messages(const MessageArgs& args, const Table* grad, const Table& to) {
  Buffer wide, second;
  const Table x = widened(args.x.table, wide);
  const NodeTables tables{x, grad ? *grad : x, to};
  const Table more = walk_graph(args, tables, grad, second);
  if (args.loop.weight.table.data) return SelfLoops(args.loop, tables, more, grad).run();
  if (more.data) add_table(to, more);
}

inline void propagate(const MessageArgs& args, const Table& out) { pass_messages(args, nullptr, out); }

inline void propagate_backward(const MessageArgs& args, const Table& grad) {
  const std::vector<Table> others{args.matrices.grad, args.coefficients.grad, args.loop.weight.grad,
                                  args.loop.bias.grad};
  for (const Table& other : others) zero_gradient(other);
  if (!contains(others, args.x.grad)) return pass_messages(args, &grad, args.x.grad);
  // One tensor was passed twice.
  Buffer buffer;
  const Table own{buffer.reserve(grad.rows * grad.width), grad.rows, grad.width, grad.width};
  pass_messages(args, &grad, own);
  add_table(args.x.grad, own);
}

}  // namespace kge::KGE_TARGET
