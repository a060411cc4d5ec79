// ConvE's convolution, ReLU and dense layer. Features are made in the first-level cache and used at once.
//
// The ReLU leaves about half of them zero. So a run's weights stay in that cache, and each item adds up only
// those of its active features: that takes a load for each multiply-add, but half as many of them.
#pragma once

#include <bit>

#include "bands.h"

namespace kge::KGE_TARGET::conve {

// How many vectors of an item's sums are in registers at once.
constexpr int kSumVectors = 13;
constexpr int64_t kLongestRun = 48;
// How many items share one reading of the weights. Their sums stay in the second-level cache.
constexpr int64_t kItemsAtOnce = 768;

// sums += the rows of `weights` whose bits are set, each times its feature.
template <int N>
KGE_INLINE void add_active(uint64_t bits, const T* features, Matrix weights, T* sums) {
  Vec parts[N] = {};
  for (; bits; bits &= bits - 1) {
    const int64_t i = std::countr_zero(bits);
    const Vec feature = splat(features[i * kLanes]);
    const T* row = weights.data + i * weights.stride;
    unroll<N>([&](auto n) KGE_LAMBDA { parts[n] = fma(feature, load(row + n * kLanes), parts[n]); });
  }
  unroll<N>([&](auto n) KGE_LAMBDA { store(sums + n * kLanes, load(sums + n * kLanes) + parts[n]); });
}

// Where all items have the same relation, its own share of a feature mostly decides the sign. Since
// relu(x) = x + relu(-x), features that tend to be active are negated, which leaves about a quarter active.
// The sum of their x is linear in the head's pixels, and takes one small product.
class LinearPart {
 public:
  void start(const Band& band, const T* images, int64_t stride) {
    blank_ = blank_buffer_.reserve(band.pixels * kLanes);
    copy_row(blank_, images, band.pixels * kLanes);
    for (const Range part : band.head_pixels) zero_row(blank_ + part.begin * kLanes, part.size() * kLanes);
    weights_ = weight_buffer_.zeros(band.pixels + 1, stride);
  }

  // Takes on those of a run's features that are active without a head, and returns their bits.
  uint64_t take(const Band& band, const FeatureRun& run, Matrix weights, T* features) {
    band.convolve(run, blank_, kLanes, {features, kLanes});
    uint64_t bits = 0;
    for (int64_t j = 0; j < run.count; ++j) bits |= uint64_t{features[j * kLanes] > 0} << j;
    for (uint64_t left = bits; left; left &= left - 1) {
      const int64_t j = std::countr_zero(left);
      add_scaled(weights_[band.pixels], load(features + j * kLanes), weights[j], weights.stride);
      for (size_t tap = 0; tap < band.taps.size(); ++tap) {
        const int64_t pixel = (band.corners[run.position + j] + band.taps[tap]) / kLanes;
        if (!band.is_head(pixel)) continue;
        add_scaled(weights_[pixel], splat(band.filter(run)[tap]), weights[j], weights.stride);
      }
    }
    return bits;
  }

  // For up to kLanes items.
  void add_to(Matrix sums, int64_t count, int64_t width, const Band& band, T* images) const {
    for (int64_t i = 0; i < count; ++i) add_row(sums[i], weights_[band.pixels], width);
    for (const Range part : band.head_pixels) {
      gemm(count, width, part.size(), transposed({images + part.begin * kLanes, kLanes}),
           weights_.from_row(part.begin), sums, Write::kAdd);
    }
  }

 private:
  Buffer blank_buffer_, weight_buffer_;
  // The images with no head, and the weights of each pixel and then of 1.
  T* blank_ = nullptr;
  Matrix weights_;
};

class BandProducts {
 public:
  explicit BandProducts(const Table& dense) : dense_(dense), stride_(spread(dense.rows)) {}

  void operator()(const Band& band, Range items, Matrix out) {
    const int64_t count = items.size(), vectors = ceil_div(dense_.rows, kLanes);
    const int strips = static_cast<int>(ceil_div(vectors, kSumVectors));
    T* const images = images_.reserve(round_up(count, kLanes) * band.pixels);
    for (int64_t i = 0; i < count; i += kLanes) {
      band.read_images(items.begin + i, std::min<int64_t>(kLanes, count - i), images + i * band.pixels,
                       scratch_);
    }
    const Matrix weights = weights_.reserve(kLongestRun, stride_), sums = sums_.zeros(count + 1, stride_);
    T* const totals = sums[count];
    const std::vector<FeatureRun> runs = band.runs(kLongestRun);
    if (band.has_one_relation()) linear_.start(band, images, stride_);
    for (const FeatureRun& run : runs) {
      read_columns(dense_, run, weights, totals);
      const uint64_t negated = band.has_one_relation() ? linear_.take(band, run, weights, features_) : 0;
      for (int64_t first = 0; first < count; first += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, count - first);
        band.convolve(run, images + first * band.pixels, lanes, {features_, kLanes});
        for (uint64_t left = negated; left; left &= left - 1) {
          T* feature = features_ + std::countr_zero(left) * kLanes;
          store(feature, -load(feature));
        }
        find_active(run.count);
        for (int strip = 0; strip < strips; ++strip) {
          const Range part = share(vectors, strip, strips);
          with_constant<kSumVectors>(part.size(), [&](auto N) KGE_LAMBDA {
            for (int64_t i = 0; i < lanes; ++i) {
              add_active<N>(active_[i], features_ + i, weights.from_column(part.begin * kLanes),
                            sums[first + i] + part.begin * kLanes);
            }
          });
        }
      }
    }
    for (int64_t i = 0; band.has_one_relation() && i < count; i += kLanes)
      linear_.add_to(sums.from_row(i), std::min<int64_t>(kLanes, count - i), dense_.rows, band,
                     images + i * band.pixels);
    // A weight that is not finite spoils its output even where its feature is zero, as in a dense product.
    for (int64_t i = 0; i < count; ++i) {
      along(dense_.rows, [&](auto at) KGE_LAMBDA {
        at.store(out[items.begin + i], fma(Vec{}, at.load(totals), at.load(sums[i])));
      });
    }
  }

 private:
  // Csr bit j of active_[i] if item i has feature j.
  void find_active(int64_t features) {
    constexpr int64_t kHalf = kLongestRun / 2;
    Mask halves[2] = {};
    unroll<2>([&](auto half) KGE_LAMBDA {
      Mask bit = Mask{} + 1;
      for (int64_t j = half * kHalf; j < std::min(features, (half + 1) * kHalf); ++j, bit += bit)
        halves[half] = load(features_ + j * kLanes) < kActive ? halves[half] : halves[half] | bit;
    });
    for (int i = 0; i < kLanes; ++i) active_[i] = halves[0][i] | static_cast<uint64_t>(halves[1][i]) << kHalf;
  }

  const Table& dense_;
  const int64_t stride_;
  LinearPart linear_;
  Buffer images_, weights_, sums_, scratch_;
  alignas(kCacheLine) T features_[round_up(kLongestRun, kPositions) * kLanes];
  uint64_t active_[kLanes];
};

inline void layers(const ConvEArgs& args, const Table& out) {
  const std::vector<Band> bands = cut_into_bands(args);
  const bool has_seam = !bands.empty() && bands[0].is_seam;
  std::vector<Buffer> buffers(bands.size());
  std::vector<Matrix> results;
  int64_t features = 0, items = 0;
  for (const Band& band : bands) {
    results.push_back(band.is_seam ? matrix(out) : buffers[results.size()].reserve(band.items, out.width));
    features += band.items * band.features();
    items += band.items;
  }
  // Workers take equal shares of all bands' features, in whole items: no sum depends on the shares.
  const int workers =
      workers_for(items, (1.0 * features + kTrafficCost * args.dense.table.width) * out.width);
  in_parallel(workers, [&](int worker) {
    BandProducts multiply(args.dense.table);
    Range own = share(features, worker, workers);
    for (size_t i = 0; i < bands.size(); ++i) {
      const Band& band = bands[i];
      const auto item = [&](int64_t at) {
        return std::clamp<int64_t>((at + band.features() / 2) / band.features(), 0, band.items);
      };
      const int64_t first = item(own.begin), count = item(own.end) - first;
      for (int piece = 0, pieces = ceil_div(count, kItemsAtOnce); piece < pieces; ++piece) {
        const Range part = share(count, piece, pieces, kLanes);
        multiply(band, {first + part.begin, first + part.end}, results[i]);
      }
      own = {own.begin - band.items * band.features(), own.end - band.items * band.features()};
    }
  });
  if (has_seam && bands.size() == 1) return;
  in_shares(out.rows, kTrafficCost * out.rows * out.width, [&](Range rows) {
    for (int64_t b = rows.begin; b < rows.end; ++b) {
      if (!has_seam) zero_row(matrix(out)[b], out.width);
      for (size_t i = has_seam; i < bands.size(); ++i)
        add_row(matrix(out)[b], results[i][bands[i].places()[b]], out.width);
    }
  });
}

}  // namespace kge::KGE_TARGET::conve
