// The sweep's reductions that train: softmax and sigmoid cross-entropy against sparse positives.
#pragma once

#include "functions.h"
#include "sets.h"
#include "sweep_gradients.h"

namespace kge::KGE_TARGET {

// One query's loss over some of the candidates: shift + log(exponentials) + rest for softmax, else rest.
// Blocks are summed in double precision, where large scores cancel without harm.
struct PartialLoss {
  double shift = -std::numeric_limits<double>::infinity(), exponentials = 0, rest = 0;

  void raise_shift(double to) {
    if (to <= shift) return;
    exponentials *= std::exp(shift - to);
    shift = to;
  }

  void merge(PartialLoss other) {
    raise_shift(other.shift);
    other.raise_shift(shift);
    exponentials += other.exponentials;
    rest += other.rest;
  }

  KGE_INLINE void add_softmax(const T* scores, int64_t count, double off) {
    Vec largest = splat(std::numeric_limits<T>::lowest());
    along(count, [&](auto at) KGE_LAMBDA { largest = at.keep(max(at.load(scores), largest), largest); });
    raise_shift(across_lanes(largest, [](Vec a, Vec b) KGE_LAMBDA { return max(a, b); })[0]);
    const T top = shift;
    Vec sum{}, below{};
    along(count, [&](auto at) KGE_LAMBDA {
      const Vec x = at.load(scores) - top;
      sum = at.keep(sum + exp(x), sum);
      below = at.keep(below + x, below);
    });
    exponentials += lane_sum(sum)[0];
    if (off != 0) rest -= off * (lane_sum(below)[0] + count * shift);
  }

  // softplus(s) = max(s, 0) + log(1 + exp(-|s|)). The logarithms of a lane become one, of a product, which is
  // kept less one so that tiny terms survive.
  KGE_INLINE void add_sigmoid(const T* scores, int64_t count, double off) {
    Vec linear{}, excess{};
    along(count, [&](auto at) KGE_LAMBDA {
      const Vec s = at.load(scores), small = exp(-abs(s));
      linear += fma(splat(-off), s, max(Vec{}, s));
      excess = at.keep(excess + fma(excess, small, small), excess);
    });
    rest += lane_sum(linear + log1p(excess))[0];
  }
};

// Writes the losses and normalizers of some queries. `keep` takes their scores, if it is not null.
inline void score_losses(SweepArgs args, const LossSpec& loss, Range queries, Matrix keep, T* losses,
                         T* normalizers) {
  args.queries.table.data = matrix(args.queries.table)[queries.begin];
  args.queries.table.rows = queries.size();
  const int workers = sweep_workers(args, args.count);
  std::vector<PartialLoss> partials(workers * queries.size());
  in_parallel(workers, [&](int worker) {
    const Range range = share(args.count, worker, workers, kPanel);
    SetCursors cursors(loss.positives, queries, range.begin);
    sweep_range(args, range, [&](int64_t i, const Block& block, T* scores) {
      if (keep.data) {
        if (i + kTileRows < queries.size()) prefetch_row(keep[i + kTileRows] + block.first, block.count);
        copy_row(keep[i] + block.first, scores, round_up(block.count, kLanes));
      }
      PartialLoss& partial = partials[worker * queries.size() + i];
      const int64_t b = queries.begin + i;
      if (loss.softmax) {
        partial.add_softmax(scores, block.count, loss.off);
        cursors.in_block(b, block, [&](int64_t c) { partial.rest -= (loss.on - loss.off) * scores[c]; });
        return;
      }
      // A positive's large linear terms cancel here, and it goes on as the negative -|s|.
      cursors.in_block(b, block, [&](int64_t c) {
        const double s = scores[c];
        partial.rest += std::max(s, 0.0) - loss.on * s - loss.off * std::abs(s);
        scores[c] = -std::abs(scores[c]);
      });
      partial.add_sigmoid(scores, block.count, loss.off);
    });
  });
  for (int64_t i = 0, b = queries.begin; b < queries.end; ++i, ++b) {
    PartialLoss all = partials[i];
    for (int worker = 1; worker < workers; ++worker) all.merge(partials[worker * queries.size() + i]);
    losses[b] = loss.softmax ? all.shift + all.rest + std::log(all.exponentials) : all.rest;
    normalizers[2 * b] = loss.softmax ? all.shift : 0;
    normalizers[2 * b + 1] = all.exponentials;
  }
}

// The gradient of a score is its probability less its label. Null `grad` stands for ones.
inline void add_loss_gradients(SweepGradients& grads, const LossSpec& loss, Range queries, Matrix kept,
                               const T* grad, const T* normalizers) {
  grads.add(queries, true, kept, [&](Range range) {
    return [&, cursors = SetCursors(loss.positives, queries, range.begin)](int64_t b, const Block& block,
                                                                           const T* scores, T* out) mutable {
      const T g = grad ? grad[b] : 1;
      const Vec label = splat(-g * loss.off);
      if (loss.softmax) {
        const Vec shift = splat(normalizers[2 * b]), scale = splat(g / normalizers[2 * b + 1]);
        along(block.count,
              [&](auto at) KGE_LAMBDA { at.store(out, fma(scale, exp(at.load(scores) - shift), label)); });
      } else {
        along(block.count,
              [&](auto at) KGE_LAMBDA { at.store(out, fma(splat(g), sigmoid(at.load(scores)), label)); });
      }
      cursors.in_block(b, block, [&](int64_t c) { out[c] -= g * static_cast<T>(loss.on - loss.off); });
    };
  });
}

inline void sweep_loss(const SweepArgs& args, const LossSpec& loss, void* losses, void* normalizers) {
  score_losses(args, loss, {0, args.queries.table.rows}, {}, static_cast<T*>(losses),
               static_cast<T*>(normalizers));
}

inline void sweep_loss_backward(const SweepArgs& args, const LossSpec& loss, const void* grad,
                                const void* normalizers) {
  SweepGradients grads(args);
  add_loss_gradients(grads, loss, {0, args.queries.table.rows}, {}, static_cast<const T*>(grad),
                     static_cast<const T*>(normalizers));
  grads.finish();
}

// Both at once, for a few tiles of queries at a time. Their scores wait in the last-level cache, where they
// fit, which saves one product of four.
inline void sweep_loss_gradients(const SweepArgs& args, const LossSpec& loss, void* losses) {
  constexpr int64_t kKeptBytes = 16 << 20;
  const int64_t queries = args.queries.table.rows, width = round_up(args.count, kPanel) + kLanes;
  const int64_t fitting = std::min<int64_t>(2 * kGradientQueries, kKeptBytes / (width * sizeof(T)));
  const bool keeps = fitting >= std::min(queries, kGradientQueries / 3) && queries > 0 &&
                     !Sweeper(args).form->needs_own_scoring();
  const int chunks = keeps ? static_cast<int>(ceil_div(queries, fitting)) : 1;
  Buffer buffer;
  const Matrix kept = keeps ? buffer.reserve(ceil_div(queries, chunks), width) : Matrix{};
  std::vector<T> normalizers(2 * queries);
  SweepGradients grads(args);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Range own = share(queries, chunk, chunks);
    score_losses(args, loss, own, kept, static_cast<T*>(losses), normalizers.data());
    add_loss_gradients(grads, loss, own, kept, nullptr, normalizers.data());
  }
  grads.finish();
}

}  // namespace kge::KGE_TARGET
