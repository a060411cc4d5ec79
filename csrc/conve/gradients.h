// The gradients of ConvE's layers. Workers split the features, and compute them again.
//
// A feature's weights and their gradient stay in registers, while the gradients of those items pass for which
// it is active: each load serves both products.
#pragma once

#include <bit>

#include "bands.h"

namespace kge::KGE_TARGET::conve {

constexpr int kWeightVectors = (kRegisters - 6) / 2;
// Items whose gradients are in the first-level cache together.
constexpr int kBlockItems = 32, kBlockVectors = kBlockItems / kLanes;
constexpr int64_t kLongestGradientRun = 160;
// Bounds the memory for images and their gradients.
constexpr int64_t kChunkItems = 1024;

// For each item i whose bit is set: weight_grad += features[i] grads[i], and the lanes of dots[i] get the
// terms of <weights, grads[i]>.
template <int N>
void pass_active(uint32_t bits, const T* features, const T* grads, int64_t stride, const T* weights,
                 T* weight_grad, Vec* dots, bool add) {
  Vec own[N], sums[N];
  unroll<N>([&](auto n) KGE_LAMBDA {
    own[n] = load(weights + n * kLanes);
    sums[n] = load(weight_grad + n * kLanes);
  });
  for (; bits; bits &= bits - 1) {
    const int64_t i = std::countr_zero(bits);
    const Vec feature = splat(features[i]);
    const T* row = grads + i * stride;
    Vec terms[2] = {};
    unroll<N>([&](auto n) KGE_LAMBDA {
      Vec grad = load(row + n * kLanes);
#ifdef KGE_X86
      // The compiler would load it again for its second use.
      asm("" : "+v"(grad));
#endif
      sums[n] = fma(feature, grad, sums[n]);
      terms[n % 2] = fma(own[n], grad, terms[n % 2]);
    });
    dots[i] = add ? dots[i] + (terms[0] + terms[1]) : terms[0] + terms[1];
  }
  unroll<N>([&](auto n) KGE_LAMBDA { store(weight_grad + n * kLanes, sums[n]); });
}

// Some of a band's items, in whole blocks.
struct Chunk {
  int64_t count;
  const T* images;
  Matrix grads;
  bool is_first;
};

class BandGradients {
 public:
  explicit BandGradients(const ConvEArgs& args) : dense_(args.dense), stride_(spread(dense_.table.rows)) {
    filter_grads = filter_grads_.zeros(args.filters.table.rows, args.filters.table.width * kLanes);
    const int64_t vectors = ceil_div(dense_.table.rows, kLanes), count = ceil_div(vectors, kWeightVectors);
    for (int strip = 0; strip < count; ++strip) {
      const Range part = share(vectors, strip, count);
      with_constant<kWeightVectors>(
          part.size(), [&](auto N) { strips_.push_back({part.begin * kLanes, pass_active<N>}); });
    }
  }

  void operator()(const Band& band, const Chunk& chunk, const FeatureRun* begin, const FeatureRun* end) {
    const int64_t blocks = ceil_div(chunk.count, kBlockItems);
    image_grads = image_grads_.zeros(blocks * kBlockItems, band.pixels).data;
    const Matrix weights = weights_.reserve(kLongestGradientRun, stride_);
    for (const FeatureRun* run = begin; run < end; ++run) {
      read_columns(dense_.table, *run, weights);
      const Matrix weight_grads = weight_grads_.zeros(run->count, stride_);
      for (int64_t first = 0; first < chunk.count; first += kBlockItems) {
        const auto images = [&](int v) { return (first + v * kLanes) * band.pixels; };
        for (int v = 0; v < kBlockVectors; ++v) {
          band.convolve(*run, chunk.images + images(v), chunk.count - first - v * kLanes,
                        {features_[0] + v * kLanes, kBlockItems});
        }
        for (int64_t j = 0; j < run->count; ++j) {
          through_dense(features_[j], chunk.grads.from_row(first), weights[j], weight_grads[j]);
        }
        zero_row(features_[run->count], kChains * kBlockItems);
        for (int v = 0; v < kBlockVectors; ++v)
          through_filter(band, *run, features_[0] + v * kLanes, chunk.images + images(v),
                         image_grads + images(v));
      }
      for (int64_t j = 0; dense_.grad.data && j < dense_.grad.rows; j += kLanes) {
        lanes_to_rows(weight_grads.from_column(j), run->count,
                      matrix(dense_.grad).from_row(j).from_column(run->column), dense_.grad.rows - j,
                      !chunk.is_first);
      }
    }
  }

  // This worker's share: of the last chunk's images, and a vector of terms for each weight of the filters.
  T* image_grads = nullptr;
  Matrix filter_grads;

 private:
  static constexpr int kChains = 4;

  // Replaces one feature of a block's items with its gradient.
  KGE_INLINE void through_dense(T* features, Matrix grads, const T* weights, T* weight_grad) {
    uint32_t bits = 0;
    unroll<kBlockVectors>([&](auto v) KGE_LAMBDA {
      bits |= lanes_not_below(load(features + v * kLanes), splat(kActive)) << v * kLanes;
    });
    for (const Strip& strip : strips_) {
      strip.pass(bits, features, grads.data + strip.column, grads.stride, weights + strip.column,
                 weight_grad + strip.column, dots_, strip.column > 0);
    }
    for (int first = 0; first < kBlockItems; first += kLanes) {
      Vec terms[kLanes];
      unroll<kLanes>([&](auto i) KGE_LAMBDA { terms[i] = dots_[first + i]; });
      store(features + first, select(load(features + first) < kActive, Vec{}, lane_sums(terms)));
    }
  }

  void through_filter(const Band& band, const FeatureRun& run, const T* grads, const T* images,
                      T* image_grads) {
    const int64_t *corners = band.corners.data() + run.position, count = run.count, taps = band.taps.size();
    const auto add_up = [&](int64_t tap, const auto& add) KGE_LAMBDA {
      Vec sums[kChains] = {};
      for (int64_t j = 0; j < count; j += kChains) {
        unroll<kChains>([&](auto i) KGE_LAMBDA {
          sums[i] = add(sums[i], load(grads + (j + i) * kBlockItems), corners[j + i]);
        });
      }
      T* total = filter_grads[run.filter] + tap * kLanes;
      store(total, load(total) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
    };
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Vec weight = splat(band.filter(run)[tap]);
      const T* from = images + band.taps[tap];
      T* to = image_grads + band.taps[tap];
      add_up(tap, [=](Vec sum, Vec grad, int64_t at) KGE_LAMBDA {
        store(to + at, fma(weight, grad, load(to + at)));
        return fma(grad, load(from + at), sum);
      });
    }
    add_up(taps, [](Vec sum, Vec grad, int64_t) KGE_LAMBDA { return sum + grad; });
  }

  struct Strip {
    int64_t column;
    decltype(&pass_active<1>) pass;
  };

  const Operand& dense_;
  const int64_t stride_;
  std::vector<Strip> strips_;
  Buffer weights_, weight_grads_, image_grads_, filter_grads_;
  Vec dots_[kBlockItems] = {};
  alignas(kCacheLine) T features_[kLongestGradientRun + kPositions][kBlockItems];
};

inline void layers_backward(const ConvEArgs& args, const Table& grad) {
  const ConvEShape& shape = args.shape;
  const std::vector<Band> bands = cut_into_bands(args);
  zero_gradients({args.heads, args.relations, args.filters}, {});
  if (bands.empty() || shape.first_row > 0 || shape.end_row <= 2 * shape.height - shape.kernel_height)
    zero_gradient(args.dense.grad);
  const int most = thread_count();
  PerWorker<BandGradients> states(most);
  std::vector<Buffer> scratch(most);
  Buffer image_buffer, grad_buffer;
  int used = 0;
  for (const Band& band : bands) {
    const Groups queries(band.places(), args.queries, band.items);
    const std::vector<FeatureRun> runs = band.runs(kLongestGradientRun);
    const int workers = workers_for(runs.size(), (band.items + kTrafficCost) * band.features() * grad.width);
    used = std::max(used, workers);
    for (int piece = 0, pieces = ceil_div(band.items, kChunkItems); piece < pieces; ++piece) {
      const Range items = share(band.items, piece, pieces, kBlockItems);
      const int64_t count = items.size(), padded = round_up(count, kBlockItems);
      T* const images = image_buffer.reserve(padded * band.pixels);
      const Matrix grads = grad_buffer.reserve(padded, spread(grad.width));
      in_parallel(workers, [&](int worker) {
        const Range own = share(padded, worker, workers, kLanes);
        zero_row(grads[own.begin], own.size() * grads.stride);
        for (int64_t i = own.begin; i < std::min(own.end, count); ++i) {
          const Range group = queries.of(items.begin + i);
          for (int64_t j = group.begin; j < group.end; ++j)
            add_row(grads[i], matrix(grad)[queries.order[j]], grad.width);
        }
        for (int64_t i = own.begin; i < own.end; i += kLanes) {
          const int64_t first = std::min(i, count - 1);
          band.read_images(items.begin + first, std::min<int64_t>(kLanes, count - first),
                           images + i * band.pixels, scratch[worker]);
        }
      });
      in_parallel(workers, [&](int worker) {
        const Range own = share(runs.size(), worker, workers);
        states.get(worker, args)(band, {count, images, grads, piece == 0}, runs.data() + own.begin,
                                 runs.data() + own.end);
      });
      // At the seam, several items may have the same head or relation.
      const int adders = band.is_seam ? 1 : workers;
      in_parallel(adders, [&](int adder) {
        const Range own = share(count, adder, adders, kLanes);
        for (int64_t i = own.begin; i < own.end; i += kLanes) {
          T* sums = states.get(0, args).image_grads + i * band.pixels;
          for (int worker = 1; worker < workers; ++worker)
            add_row(sums, states.get(worker, args).image_grads + i * band.pixels, kLanes * band.pixels);
          band.add_image_gradients(items.begin + i, count - i, sums);
        }
      });
    }
  }
  const Table& filters = args.filters.grad;
  for (int worker = 0; filters.data && worker < used; ++worker) {
    const Matrix terms = states.get(worker, args).filter_grads;
    for (int64_t i = 0; i < filters.rows; ++i) {
      for (int64_t j = 0; j < filters.width; ++j)
        matrix(filters)[i][j] += total(terms[i] + j * kLanes, kLanes);
    }
  }
}

}  // namespace kge::KGE_TARGET::conve
