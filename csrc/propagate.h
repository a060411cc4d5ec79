// Relational message passing: one product for each bundle of edges and direction.
//
// Bundles go by in chunks. First each worker sums the senders of its share of a chunk, and multiplies the
// sums by their relations' matrices. Then each adds the chunk's messages to the nodes that it owns. The
// backward pass is the same walk against the messages, with transposed matrices.
#pragma once

#include "relation_window.h"

namespace kge::KGE_TARGET {

class Propagation {
 public:
  // Messages go from the rows of `from` to those of `to`.
  Propagation(const MessageArgs& args, const Table& from, const Table& to, bool backward)
      : args_(args),
        bundles_(args.bundles),
        weights_(static_cast<const T*>(args.bundles.weights)),
        from_(from),
        to_(to),
        backward_(backward),
        window_(args, backward),
        blocks_(window_.blocks),
        states_(thread_count()) {
    list_live_bundles();
  }

  void run() {
    const int64_t chunk = std::min<int64_t>(kChunk * thread_count(), live_.size());
    Buffer buffer;
    if (window_.wants_values) messages_ = buffer.reserve(chunk, blocks_.row_room());
    for (const int direction : {0, 1}) {
      sender_ = direction ^ backward_;
      window_.slide(direction, [&](Range relations) {
        for (int64_t r = relations.begin; window_.wants_grads && r < relations.end; ++r) {
          if (firsts_[r] == firsts_[r + 1]) zero_row(window_.grad(r), blocks_.size);
        }
        const Range all{firsts_[relations.begin], firsts_[relations.end]};
        for (int i = 0, count = all.size() ? ceil_div(all.size(), chunk) : 0; i < count; ++i) {
          const Range part = share(all.size(), i, count);
          pass({all.begin + part.begin, all.begin + part.end});
        }
      });
    }
  }

 private:
  // Bundles for each worker in a chunk, and in one product. Entries are listed in batches.
  static constexpr int64_t kChunk = 1024, kPiece = 16 * kTileRows, kBatch = 1024, kAhead = 10;
  // Rows come from all over their tables, so moving an element costs this many multiply-adds.
  static constexpr double kEntryCost = 16;

  struct Entry {
    int64_t node, slot;
    T weight;
  };

  struct Worker {
    Buffer sums, inputs, row, spill;
    std::vector<Entry> entries = std::vector<Entry>(kBatch);
    // The relation whose gradient an earlier worker also writes, so that this one's share waits in `spill`.
    int64_t spilled = -1;
  };

  Range entries(int64_t bundle, int side) const {
    return {bundles_.starts[2 * bundle + side], bundles_.starts[2 * bundle + side + 1]};
  }
  int64_t relation_at(int64_t position) const { return bundles_.relations[live_[position]]; }

  // Edge dropout empties many of the small bundles.
  void list_live_bundles() {
    const auto any = [&](Range range) {
      return std::any_of(weights_ + range.begin, weights_ + range.end, [](T weight) { return weight != 0; });
    };
    firsts_.assign(args_.relations + 1, 0);
    costs_.push_back(0);
    for (int64_t b = 0; b < bundles_.count; ++b) {
      const Range heads = entries(b, 0), tails = entries(b, 1);
      if (!any(heads) || !any(tails)) continue;
      live_.push_back(b);
      ++firsts_[bundles_.relations[b] + 1];
      // Only one side's entries are read, and which one alternates.
      costs_.push_back(costs_.back() +
                       blocks_.d * (blocks_.stride + kEntryCost / 2 * (tails.end - heads.begin)));
    }
    for (int64_t r = 0; r < args_.relations; ++r) firsts_[r + 1] += firsts_[r];
  }

  void pass(Range chunk) {
    const double first = costs_[chunk.begin], cost = costs_[chunk.end] - first;
    const int workers = workers_for(chunk.size(), cost);
    const auto boundary = [&](int worker) -> int64_t {
      if (worker == workers) return chunk.end;
      const auto begin = costs_.begin();
      return std::lower_bound(begin + chunk.begin, begin + chunk.end, first + cost * worker / workers) -
             begin;
    };
    in_parallel(workers, [&](int worker) {
      transform(states_[worker], chunk, {boundary(worker), boundary(worker + 1)});
    });
    in_parallel(workers, [&](int worker) {
      if (window_.wants_values) deliver(chunk, worker, workers);
      const Range part = share(blocks_.size, worker, workers, kLanes);
      for (int i = 0; i < workers; ++i) {
        if (Worker& other = states_[i]; other.spilled >= 0) {
          add_row(window_.grad(other.spilled) + part.begin, other.spill.reserve(blocks_.size) + part.begin,
                  part.size());
        }
      }
    });
  }

  void transform(Worker& state, Range chunk, Range own) {
    state.spilled = -1;
    for (int64_t at = own.begin; at < own.end;) {
      const int64_t relation = relation_at(at), left = std::min(own.end, firsts_[relation + 1]) - at;
      const Range piece{at, at + (left >= 2 * kPiece ? kPiece : left > kPiece ? left / 2 : left)};
      const Matrix sums = collect(state, state.sums, from_, piece, sender_);
      if (window_.wants_values)
        blocks_.multiply(piece.size(), sums, window_.value(relation), messages_.from_row(at - chunk.begin));
      if (window_.wants_grads) {
        const bool opens = at == firsts_[relation], spills = !opens && at == own.begin && at > chunk.begin;
        if (spills) {
          state.spilled = relation;
          zero_row(state.spill.reserve(blocks_.size), blocks_.size);
        }
        const Matrix inputs = collect(state, state.inputs, args_.x.table, piece, !sender_);
        T* grad = state.spilled == relation ? state.spill.reserve(blocks_.size) : window_.grad(relation);
        blocks_.outer(piece.size(), inputs, sums, grad, opens ? Write::kAssign : Write::kAdd);
      }
      at = piece.end;
    }
  }

  // Calls `use` for the entries on one side of these bundles that have a weight and that `wanted` accepts,
  // with their rows of `table` on the way to the cache. Listing them first takes no branch.
  template <class Wanted, class Use>
  KGE_INLINE void for_entries(Worker& state, const Table& table, Range positions, int side,
                              const Wanted& wanted, const Use& use) const {
    Entry* listed = state.entries.data();
    const auto flush = [&](int64_t count) {
      for (int64_t i = -kAhead; i < count; ++i) {
        if (i + kAhead < count) prefetch(table, listed[i + kAhead].node);
        if (i >= 0) use(listed[i]);
      }
    };
    int64_t count = 0;
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      const Range range = entries(live_[at], side);
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t node = bundles_.nodes.data[i];
        listed[count] = {node, at - positions.begin, weights_[i]};
        count += (weights_[i] != 0) & wanted(node);
        if (count == kBatch) flush(std::exchange(count, 0));
      }
    }
    flush(count);
  }

  Matrix collect(Worker& state, Buffer& buffer, const Table& table, Range piece, int side) const {
    const int64_t d = blocks_.d;
    const Matrix sums = buffer.zeros(piece.size(), blocks_.row_room());
    T* row = state.row.reserve(d);
    for_entries(
        state, table, piece, side, [](int64_t) { return true; },
        [&](const Entry& entry) KGE_LAMBDA {
          add_scaled(sums[entry.slot], splat(entry.weight), view_row(table, entry.node, row), d);
        });
    return sums;
  }

  void deliver(Range chunk, int worker, int workers) {
    const int64_t d = blocks_.d;
    const Matrix to = matrix(to_), messages = messages_;
    for_entries(
        states_[worker], to_, chunk, !sender_, [&](int64_t node) { return owner(node, workers) == worker; },
        [&](const Entry& entry)
            KGE_LAMBDA { add_scaled(to[entry.node], splat(entry.weight), messages[entry.slot], d); });
  }

  const MessageArgs& args_;
  const Bundles& bundles_;
  const T* weights_;
  const Table &from_, &to_;
  const bool backward_;
  RelationWindow window_;
  const Blocks& blocks_;
  std::vector<Worker> states_;
  // The bundles that carry a message, each relation's first position among them, and the work before each.
  std::vector<int64_t> live_, firsts_;
  std::vector<double> costs_;
  Matrix messages_;
  // The side of a bundle whose rows of `from` are summed.
  int sender_ = 0;
};

inline void propagate(const MessageArgs& args, const Table& out) {
  zero_gradient(out);
  Propagation(args, args.x.table, out, false).run();
}

inline void propagate_backward(const MessageArgs& args, const Table& grad) {
  for (const Operand& operand : {args.x, args.matrices, args.coefficients}) zero_gradient(operand.grad);
  Propagation(args, grad, args.x.grad, true).run();
}

}  // namespace kge::KGE_TARGET
