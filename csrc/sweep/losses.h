// The sweep's reductions that train: softmax and sigmoid cross-entropy against sparse positives.
#pragma once

#include "../simd/functions.h"
#include "csr.h"
#include "gradients.h"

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
    Vec largest[2] = {splat(std::numeric_limits<T>::lowest()), splat(std::numeric_limits<T>::lowest())};
    along(count, [&](auto at) KGE_LAMBDA {
      largest[0] = at.keep(max(at.load(scores), largest[0]), largest[0]);
      std::swap(largest[0], largest[1]);
    });
    const auto larger = [](Vec a, Vec b) KGE_LAMBDA { return max(a, b); };
    raise_shift(across_lanes(larger(largest[0], largest[1]), larger)[0]);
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

// Each query has a loss and two normalizers, in the given order. Ranges of queries are in the sorted one.
class SweepLoss {
 public:
  SweepLoss(const SweepArgs& args, const LossSpec& loss)
      : sweep(args),
        workers(sweep_workers(args, args.count)),
        loss_(loss),
        offsets_(sweep.sorted(loss.positives.offsets, 2)) {}

  // `kept` takes the tiles, if it is not null.
  void score(Range queries, const KeptTiles* kept, T* losses, T* normalizers) const {
    // A worker holds a partial loss and a cursor for each query.
    const int64_t fitting = bytes_per_worker(workers) / (2 * sizeof(PartialLoss));
    if (const int64_t middle = queries.begin + queries.size() / 2; !kept && queries.size() > fitting) {
      score({queries.begin, middle}, kept, losses, normalizers);
      return score({middle, queries.end}, kept, losses, normalizers);
    }
    const SweepArgs args = with_queries(sweep.args, queries);
    std::vector<PartialLoss> partials(workers * queries.size());
    in_parallel(workers, [&](int worker) {
      const Range range = share(args.count, worker, workers, kPanel);
      CsrCursors cursors = positives(queries, range);
      Sweeper sweeper(args);
      if (kept) sweeper.block_size = kept->block_size;
      const int64_t height = sweeper.tile_height();
      T scratch[kMaxBlock];
      sweeper.for_tiles(
          range, [&](int64_t) { return height; },
          [&](int64_t first, const Tile& own) {
            const Tile tile = kept ? kept->hold(worker, own, first) : own;
            sweeper.form->score_tile(tile);
            for (int64_t i = 0, b = queries.begin + first; i < tile.count; ++i, ++b) {
              PartialLoss& partial = partials[worker * queries.size() + first + i];
              T* scores = tile.scores[i];
              if (loss_.softmax) {
                cursors.in_block(b, tile.block, [&](int64_t c) { partial.rest -= label_gap() * scores[c]; });
                partial.add_softmax(scores, tile.block.count, loss_.off);
                continue;
              }
              // A positive's large linear terms cancel here, and it goes on as the negative -|s|.
              copy_row(scratch, scores, tile.block.count);
              cursors.in_block(b, tile.block, [&](int64_t c) {
                const double s = scores[c];
                partial.rest += std::max(s, 0.0) - loss_.on * s - loss_.off * std::abs(s);
                scratch[c] = -std::abs(scores[c]);
              });
              partial.add_sigmoid(scratch, tile.block.count, loss_.off);
            }
          });
    });
    for (int64_t i = 0; i < queries.size(); ++i) {
      PartialLoss all = partials[i];
      for (int worker = 1; worker < workers; ++worker) all.merge(partials[worker * queries.size() + i]);
      const int64_t b = sweep.number(queries.begin + i);
      losses[b] = loss_.softmax ? all.shift + all.rest + std::log(all.exponentials) : all.rest;
      normalizers[2 * b] = loss_.softmax ? all.shift : 0;
      normalizers[2 * b + 1] = all.exponentials;
    }
  }

  // The gradient of a score is its probability less its label, times that of its query's loss.
  void add_gradients(SweepGradients& grads, Range queries, const KeptTiles* kept, const T* grad,
                     const T* normalizers) const {
    grads.add(queries, true, kept, [&](SweepPart part) {
      return [&, cursors = positives(part.queries, part.candidates)](int64_t position, const Block& block,
                                                                     const T* scores, T* out) mutable {
        const int64_t b = sweep.number(position);
        const T g = grad[b];
        const Vec label = splat(-g * loss_.off), shift = splat(normalizers[2 * b]);
        const auto write = [&](Vec scale, const auto& f) KGE_LAMBDA {
          along(block.count,
                [&](auto at) KGE_LAMBDA { at.store(out, fma(scale, f(at.load(scores)), label)); });
        };
        if (loss_.softmax) {
          write(splat(g / normalizers[2 * b + 1]), [&](Vec s) KGE_LAMBDA { return exp(s - shift); });
        } else {
          write(splat(g), [](Vec s) KGE_LAMBDA { return sigmoid(s); });
        }
        cursors.in_block(position, block, [&](int64_t c) { out[c] -= g * static_cast<T>(label_gap()); });
      };
    });
  }

  const SortedSweep sweep;
  const int workers;

 private:
  // Of a positive's label over the others'.
  double label_gap() const { return loss_.on - loss_.off; }

  CsrCursors positives(Range queries, Range candidates) const {
    return {{offsets_.data(), loss_.positives.indices}, queries, candidates.begin};
  }

  const LossSpec& loss_;
  const std::vector<int64_t> offsets_;
};

inline void sweep_loss(const SweepArgs& args, const LossSpec& spec, void* losses, void* normalizers) {
  SweepLoss(args, spec)
      .score({0, args.queries.table.rows}, nullptr, static_cast<T*>(losses), static_cast<T*>(normalizers));
}

inline void sweep_loss_backward(const SweepArgs& args, const LossSpec& spec, const void* grad,
                                const void* normalizers) {
  const SweepLoss loss(args, spec);
  SweepGradients grads(loss.sweep);
  loss.add_gradients(grads, {0, args.queries.table.rows}, nullptr, static_cast<const T*>(grad),
                     static_cast<const T*>(normalizers));
}

// Both at once, for a few tiles of queries at a time. Their scores wait in the last-level cache, where they
// fit, which saves one product of four.
inline void sweep_loss_gradients(const SweepArgs& args, const LossSpec& spec, void* losses) {
  constexpr int64_t kKeptBytes = 16 << 20, kMostKept = 1024, kFewestKept = 64;
  const SweepLoss loss(args, spec);
  const int64_t queries = args.queries.table.rows, state_rows = Sweeper(loss.sweep.args).traits.state_rows;
  const int64_t bytes_each = (1 + state_rows) * (round_up(args.count, kPanel) + kLanes) * sizeof(T),
                fitting = std::min(kMostKept, kKeptBytes / bytes_each);
  // Each chunk passes over the table again, which takes as long as the product of kFewestKept rows.
  const bool pays = fitting >= queries || fitting * std::max<int64_t>(1, state_rows) >= kFewestKept;
  const bool keeps = queries > 0 && pays;
  const int chunks = keeps ? static_cast<int>(ceil_div(queries, fitting)) : 1;
  const auto kept =
      keeps ? std::make_unique<KeptTiles>(args, ceil_div(queries, chunks), loss.workers) : nullptr;
  T* results = static_cast<T*>(losses);
  std::vector<T> grad(results, results + queries), normalizers(2 * queries);
  SweepGradients grads(loss.sweep);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Range own = share(queries, chunk, chunks);
    loss.score(own, kept.get(), results, normalizers.data());
    loss.add_gradients(grads, own, kept.get(), grad.data(), normalizers.data());
  }
}

}  // namespace kge::KGE_TARGET
