// What ConvE's two kernels share: the convolution of a few images at a time, with one image in each lane.
#pragma once

#include "../matmul/relation_matmul.h"

namespace kge::KGE_TARGET::conve {

// A feature below this is zero after the ReLU. NaN is not.
constexpr T kActive = std::numeric_limits<T>::min();

// The convolution takes so many positions at once, and overruns a run by up to one less.
constexpr int kPositions = 8;

// The reverse of rows_to_lanes, from the vectors that start the rows of `lanes`.
inline void lanes_to_rows(Matrix lanes, int64_t columns, Matrix rows, int64_t count, bool add) {
  along(columns, [&](auto at) KGE_LAMBDA {
    Vec square[kLanes];
    unroll<kLanes>([&](auto j) KGE_LAMBDA {
      square[j] = j < at.count ? load(lanes.data + (at.at + j) * lanes.stride) : Vec{};
    });
    transpose(square);
    unroll<kLanes>([&](auto i) KGE_LAMBDA {
      if (i < count) at.store(rows[i], add ? square[i] + at.load(rows[i]) : square[i]);
    });
  });
}

// Neighbouring features of one filter.
struct FeatureRun {
  int64_t filter, position, count;
  // Where they start among the dense layer's inputs.
  int64_t column;
};

// Rows of the convolution's output that see only the head, only the relation, or both: the seam. Its items
// are the distinct heads, the distinct relations, or the queries.
class Band {
 public:
  Band(const ConvEArgs& args, Range rows, const Operand* only)
      : is_seam(!only), items(args.queries), args_(args), rows_(rows) {
    const ConvEShape& shape = args.shape;
    if (only && only->ids.data) {
      used_.assign(only->ids.data, only->ids.data + items);
      std::sort(used_.begin(), used_.end());
      used_.erase(std::unique(used_.begin(), used_.end()), used_.end());
      for (int64_t b = 0; b < items; ++b)
        places_.push_back(std::lower_bound(used_.begin(), used_.end(), only->ids[b]) - used_.begin());
      items = used_.size();
    }
    const int64_t seen = rows.size() + shape.kernel_height - 1, end = rows.begin + seen;
    pixels = shape.channels * seen * shape.width;
    for (int64_t channel = 0; channel < shape.channels; ++channel) {
      for (const int64_t top : {int64_t{0}, shape.height}) {
        const Range part{std::max(rows.begin, top), std::min(end, top + shape.height)};
        if (part.size() <= 0) continue;
        sources_.push_back(
            {top ? &args.relations : &args.heads, (channel * shape.height + part.begin - top) * shape.width,
             (channel * seen + part.begin - rows.begin) * shape.width, part.size() * shape.width});
        if (!top)
          head_pixels.push_back({sources_.back().pixel, sources_.back().pixel + sources_.back().count});
      }
      for (int64_t y = 0; y < shape.kernel_height; ++y) {
        for (int64_t x = 0; x < shape.kernel_width; ++x)
          taps.push_back(((channel * seen + y) * shape.width + x) * kLanes);
      }
    }
    positions = rows.size() * output_width();
    for (int64_t i = 0; i < positions + kPositions; ++i) {
      const int64_t at = std::min(i, positions - 1);
      corners.push_back((at / output_width() * shape.width + at % output_width()) * kLanes);
    }
  }

  // Each query's item.
  Ids places() const { return {places_.data()}; }

  bool has_one_relation() const { return is_seam && args_.relations.table.rows == 1; }
  bool is_head(int64_t pixel) const {
    return std::ranges::any_of(head_pixels,
                               [&](Range part) { return part.begin <= pixel && pixel < part.end; });
  }
  const T* filter(const FeatureRun& run) const { return matrix(args_.filters.table)[run.filter]; }
  int64_t features() const { return positions * args_.filters.table.rows; }

  // All features, in runs of nearly equal length. Those that read the same pixels follow one another.
  std::vector<FeatureRun> runs(int64_t longest) const {
    const int64_t filters = args_.filters.table.rows, pieces = ceil_div(positions, longest);
    const int64_t each = args_.dense.table.width / filters, first = rows_.begin * output_width();
    std::vector<FeatureRun> all;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Range part = share(positions, piece, pieces);
      for (int64_t filter = 0; filter < filters; ++filter)
        all.push_back({filter, part.begin, part.size(), filter * each + first + part.begin});
    }
    return all;
  }

  // The images of up to kLanes items, as one vector for each pixel.
  void read_images(int64_t first, int64_t count, T* images, Buffer& scratch) const {
    for (const Source& source : sources_) {
      const Matrix rows = view_rows(source.x->table, ids(source), first, count, scratch);
      rows_to_lanes(rows.from_column(source.column), count, source.count,
                    [&](int64_t j, Vec v) KGE_LAMBDA { store(images + (source.pixel + j) * kLanes, v); });
    }
  }

  void add_image_gradients(int64_t first, int64_t count, T* images) const {
    for (const Source& source : sources_) {
      if (!source.x->grad.data) continue;
      const Matrix rows{matrix(source.x->grad).data + source.column, source.x->grad.stride, ids(source)};
      lanes_to_rows({images + source.pixel * kLanes, kLanes}, source.count, rows.from_row(first), count,
                    true);
    }
  }

  // A run's features before the ReLU, to the start of each row of `out`. Lanes past `count` are inactive.
  void convolve(const FeatureRun& run, const T* images, int64_t count, Matrix out) const {
    const T* filter = this->filter(run);
    const Vec bias = select(first_lanes(count), splat(filter[taps.size()]), splat(-kInfinity));
    for (int64_t first = 0; first < run.count; first += kPositions) {
      const T* from[kPositions];
      Vec sums[kPositions];
      unroll<kPositions>([&](auto i) KGE_LAMBDA {
        from[i] = images + corners[run.position + first + i];
        sums[i] = bias;
      });
      for (size_t tap = 0; tap < taps.size(); ++tap) {
        const Vec weight = splat(filter[tap]);
        const int64_t at = taps[tap];
        unroll<kPositions>([&](auto i) KGE_LAMBDA { sums[i] = fma(weight, load(from[i] + at), sums[i]); });
      }
      unroll<kPositions>([&](auto i) KGE_LAMBDA { store(out.data + (first + i) * out.stride, sums[i]); });
    }
  }

  const bool is_seam;
  int64_t items, pixels, positions;
  // Within the images: where each position's window starts, and from there each of a filter's weights.
  std::vector<int64_t> corners, taps;
  std::vector<Range> head_pixels;

 private:
  // Pixels that are neighbours in an operand's row.
  struct Source {
    const Operand* x;
    int64_t column, pixel, count;
  };

  int64_t output_width() const { return args_.shape.width - args_.shape.kernel_width + 1; }
  Ids ids(const Source& source) const { return used_.empty() ? source.x->ids : Ids{used_.data()}; }

  const ConvEArgs& args_;
  const Range rows_;
  std::vector<int64_t> used_, places_;
  std::vector<Source> sources_;
};

inline std::vector<Band> cut_into_bands(const ConvEArgs& args) {
  const ConvEShape& shape = args.shape;
  std::vector<Band> bands;
  const auto add = [&](int64_t begin, int64_t end, const Operand* only) {
    const Range rows{std::max(begin, shape.first_row), std::min(end, shape.end_row)};
    if (rows.size() > 0 && args.queries) bands.emplace_back(args, rows, only);
  };
  const int64_t seam = shape.height - shape.kernel_height + 1;
  add(seam, shape.height, nullptr);
  add(0, seam, &args.heads);
  add(shape.height, shape.end_row, &args.relations);
  return bands;
}

// Makes each of a run's columns of the dense layer a row of `out`, and adds their sum to `totals`, if given.
inline void read_columns(const Table& dense, const FeatureRun& run, Matrix out, T* totals = nullptr) {
  for (int64_t j = 0; j < dense.rows; j += kLanes) {
    Vec total{};
    rows_to_lanes(matrix(dense).from_row(j).from_column(run.column), dense.rows - j, run.count,
                  [&](int64_t i, Vec v) KGE_LAMBDA {
                    store(out.data + i * out.stride + j, v);
                    total += v;
                  });
    if (totals) store(totals + j, load(totals + j) + total);
  }
}

}  // namespace kge::KGE_TARGET::conve
