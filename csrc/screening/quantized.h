// Sums over d in int16, each with a bound on its error: what the prefilters are made of.
//
// For a query's weights w and breakpoints a, and a candidate e, the terms are w_j (f(a_j, e_j) - f(a_j, 0)),
// where f changes no faster than e_j. By Cauchy and Schwarz their sum is at most |w| |e|, so scaling w and e
// by their lengths fills 32 bits without overflow. Rounding them by dw and de changes the sum by at most
// |dw| |e| + |w| |de|, which is about 2^-12 |w| |e|.
#pragma once

#include "../forms/form.h"
#include "../simd/int16.h"

namespace kge::KGE_TARGET {

// The shapes f. kBreakpointSlope bounds how fast f(a, e) - f(a, 0) changes with a, which it does not beyond
// e's range. Within kLimit, f does not overflow.
struct Line {
  static constexpr int kBreakpointSlope = 0, kLimit = 32700;
  static KGE_INLINE Int16s f(Int16s, Int16s e) { return e; }
};
struct Ramp {
  static constexpr int kBreakpointSlope = 1, kLimit = 32700;
  static KGE_INLINE Int16s f(Int16s a, Int16s e) { return a > e ? a : e; }
};
struct Gap {
  static constexpr int kBreakpointSlope = 2, kLimit = 16350;
  static KGE_INLINE Int16s f(Int16s a, Int16s e) {
    const Int16s x = a - e;
    return x < 0 ? -x : x;
  }
};

// Queries in a prefilter's tile.
constexpr int kPrefilterRows = 5;

// The relative error of a float32 sum of d terms in any order, and of a few dozen more steps.
inline T rounding(int64_t d) { return (d + 32) * kEpsilon / 2; }

// At least the length of a vector, even if its squares underflowed.
KGE_INLINE T length_bound(T square) { return std::sqrt(square) + T{1e-12}; }

KGE_INLINE T largest_lane(Vec magnitudes) {
  return across_lanes(magnitudes, [](Vec a, Vec b) KGE_LAMBDA { return larger_magnitude(a, b); })[0];
}

// Of `count` values; NaN if any is.
inline T largest_magnitude(const T* x, int64_t count) {
  Vec largest{};
  along(count, [&](auto at) KGE_LAMBDA { largest = larger_magnitude(largest, abs(at.load(x))); });
  return largest_lane(largest);
}

// Whether they pay for rows of this width. The scales leave room for the rounding of rows up to this long.
inline bool quantizes(int64_t d) { return has_fast_int16() && d >= 16 && d <= 1 << 14; }

template <class Shape>
class QuantizedSums {
 public:
  explicit QuantizedSums(int64_t d) : d_(d), words_(ceil_div(d, 2)), root_d_(std::sqrt(static_cast<T>(d))) {}

  // Of `count` rows, which set_row fills.
  void start_tile(const Block& block, int64_t count) {
    if (watch_.is_new(block)) quantize(block);
    weights_ = weight_buffer_.reserve(count, words_);
    breakpoints_ = breakpoint_buffer_.reserve(Shape::kBreakpointSlope ? count : 0, words_);
    rows_.resize(count);
  }

  // Takes up row i of a tile, whose results are to be factor * sum + offset. weight(at) and breakpoint(at)
  // give a vector of its elements. Returns the sum's error bound, which covers rounding(d) |w| |e| too.
  template <class Weight, class Knee>
  KGE_INLINE T set_row(int64_t i, T factor, T offset, const Weight& weight, const Knee& breakpoint) {
    Vec largest{}, breakpoint_residues{};
    const T own_length = length_bound(sum_along(d_, [&](Vec sum, auto at) KGE_LAMBDA {
      if constexpr (!Shape::kBreakpointSlope) largest = max(largest, abs(weight(at)));
      return add_square(sum, weight(at));
    })[0]);
    T scale = kWeightLength / own_length;
    if constexpr (Shape::kBreakpointSlope) {
      // Weights of one then lose nothing.
      if (scale > 100) scale = std::floor(scale);
    } else {
      scale = std::min(scale, limit() / largest_lane(largest));
    }
    T *weights = weights_[i], *breakpoints = breakpoints_[i];
    const T breakpoint_scale = scale_;
    Words own{};
    const Vec residues = sum_along(d_, [&](Vec sum, auto at) KGE_LAMBDA {
      const Words w = round(weight(at), scale, sum);
      put(weights + at.at / 2, w);
      if constexpr (Shape::kBreakpointSlope) {
        const Vec limit = splat(Shape::kLimit);
        const Words a =
            round(min(max(breakpoint(at) * breakpoint_scale, -limit), limit), 1, breakpoint_residues);
        put(breakpoints + at.at / 2, a);
        own = add_products(own, (Int16s)(w & 0xffff), Shape::f((Int16s)a, Int16s{}));
      }
      return sum;
    });
    along(crossed_, [&](auto at) KGE_LAMBDA {
      own = add_products(own, (Int16s)at.load(weights), (Int16s)at.load(weights + crossed_));
    });
    rows_[i] = {factor / (scale * scale_), offset, -lane_sum(own)[0]};
    const T of_weights = residue(residues[0]) / scale;
    T of_rest = residue_;
    if constexpr (Shape::kBreakpointSlope)
      of_rest += Shape::kBreakpointSlope * residue(lane_sum(breakpoint_residues)[0]) / scale_;
    return T{1.01} * (of_weights * (length + of_rest) + own_length * (of_rest + rounding(d_) * length));
  }

  KGE_INLINE T set_row(int64_t i, const T* weights) {
    const auto weight = [&](auto at) KGE_LAMBDA { return at.load(weights); };
    return set_row(i, 1, 0, weight, weight);
  }

  // All rows' results for the panel of candidates from c on.
  void panel(int64_t c, Matrix out) const {
    for (int64_t i = 0, count = rows_.size(); i < count; i += kPrefilterRows) {
      with_constant<kPrefilterRows>(std::min<int64_t>(kPrefilterRows, count - i),
                                    [&](auto M) KGE_LAMBDA { in_registers<M>(i, c, out); });
    }
  }

  void tile(Matrix out) const {
    for (int64_t c = 0; c < lines_.count; c += kPanel) panel(c, out.from_column(c));
  }

  // The dot products with the first d elements of a tile's queries, as its scores.
  void dots(const Tile& of, T* bounds) {
    start_tile(of.block, of.count);
    for (int64_t i = 0; i < of.count; ++i) bounds[i] = set_row(i, of.queries[i]);
    tile(of.scores);
  }

  // No candidate of the tile is longer.
  T length = 0;
  // Each candidate's sums of squares and of elements, before rounding.
  T *squares = nullptr, *totals = nullptr;

 private:
  static constexpr T kWeightLength = 32700, kCandidateLength = 65000;
  static constexpr bool kMayCross = kRegisters == 32 && !Shape::kBreakpointSlope;

  struct Row {
    T factor, offset;
    std::make_unsigned_t<Int> start;
  };

  // Takes up the first d elements of the block's candidates, all on one scale.
  void quantize(const Block& block) {
    const Matrix facts = fact_buffer_.reserve(3, block.padded());
    squares = facts[0], totals = facts[1], own_products_ = facts[2];
    Vec longest{}, largest{}, worst{};
    for (int64_t c = 0; c < block.count; c += kPanel) {
      Vec square[kTileVectors] = {}, sum[kTileVectors] = {}, own[kTileVectors] = {};
      const T* line = block.line(c, 0);
      for (int64_t j = 0; j < d_; ++j, line += kPanel) {
        unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
          square[n] = add_square(square[n], load(line + n * kLanes));
          sum[n] += load(line + n * kLanes);
          own[n] = max(own[n], abs(load(line + n * kLanes)));
        });
      }
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        store(squares + c + n * kLanes, square[n]);
        store(totals + c + n * kLanes, sum[n]);
        longest = larger_magnitude(longest, abs(square[n]));
        largest = max(largest, own[n]);
      });
    }
    length = length_bound(largest_lane(longest));
    scale_ = std::min(kCandidateLength / length, limit() / largest_lane(largest));
    lines_ = {block.first, block.count, words_, {}, line_buffer_.reserve(block.padded() * words_)};
    for (int64_t c = 0; c < block.count; c += kPanel) worst = max(worst, round_panel(block.line(c, 0), c));
    residue_ = residue(largest_lane(worst)) / scale_;
  }

  // Crossed words are added to one another.
  KGE_INLINE T limit() const { return crossed_ ? Shape::kLimit / 2 : Shape::kLimit; }

  // x * scale as integers in the low halves of words. Adds the squares of what rounding drops to `residues`.
  static KGE_INLINE Words round(Vec x, T scale, Vec& residues) {
    constexpr T kShift = 3 << 22;
    const Vec shifted = fma(x, splat(scale), splat(kShift));
    residues = add_square(residues, fma(x, splat(scale), kShift - shifted));
    return (Words)shifted;
  }
  KGE_INLINE T residue(T square) const { return std::sqrt(square) + T{0.01} * root_d_; }

  // Fills the panel of words from candidate c on, and returns its lanes' largest sums of squared residues.
  Vec round_panel(const T* from, int64_t c) const {
    const int64_t d = d_, crossed = crossed_;
    const T scale = scale_;
    T* const lines = lines_.line(c, 0);
    Vec residues[kTileVectors] = {}, worst{};
    for (int64_t j = 0; j < d; j += 2, from += 2 * kPanel) {
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        const Words low = round(load(from + n * kLanes), scale, residues[n]);
        const Words high = round(j + 1 < d ? load(from + kPanel + n * kLanes) : Vec{}, scale, residues[n]);
        store(lines + j / 2 * kPanel + n * kLanes, (Vec)((low & 0xffff) | high << 16));
      });
    }
    Words products[kTileVectors] = {};
    for (const T* line = lines; line < lines + crossed * kPanel; line += kPanel) {
      unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
        const T* word = line + n * kLanes;
        products[n] = add_products(products[n], (Int16s)load(word), (Int16s)load(word + crossed * kPanel));
      });
    }
    unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
      store(own_products_ + c + n * kLanes, (Vec)products[n]);
      worst = max(worst, residues[n]);
    });
    return worst;
  }

  static KGE_INLINE void put(T* to, Words x) {
    typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
    const Narrow narrow = __builtin_convertvector(x, Narrow);
    std::memcpy(to, &narrow, sizeof(narrow));
  }
  static KGE_INLINE Int16s repeat(const T* word) {
    uint32_t bits;
    std::memcpy(&bits, word, sizeof(bits));
    return (Int16s)(Words{} + bits);
  }

  // Where adders are spare, two thirds of the words go by Winograd's identity, which is exact in integers:
  // w e + w' e' = (w + e') (w' + e) - w w' - e e'. That takes four instructions for three words, but two
  // multiplications.
  template <int M>
  __attribute__((noinline)) void in_registers(int64_t i, int64_t c, Matrix out) const {
    if constexpr (!KGE_DOUBLE) {
      constexpr int N = kTileVectors;
      const int64_t stride = weights_.stride, crossed = kMayCross ? crossed_ : 0;
      const T *line = lines_.line(c, 0), *weights = weights_.data + i * stride,
              *breakpoints = breakpoints_.data + i * stride;
      Words sums[M][N];
      unroll<M * N>([&](auto k) KGE_LAMBDA {
        sums[k / N][k % N] = rows_[i + k / N].start - (Words)load(own_products_ + c + k % N * kLanes);
      });
      const auto candidates = [&](int64_t j, auto n)
                                  KGE_LAMBDA { return (Int16s)load(line + j * kPanel + n * kLanes); };
      const auto add_word = [&](int64_t j) KGE_LAMBDA {
        Int16s e[N];
        unroll<N>([&](auto n) KGE_LAMBDA { e[n] = candidates(j, n); });
        unroll<M>([&](auto m) KGE_LAMBDA {
          const Int16s w = repeat(weights + m * stride + j),
                       a = Shape::kBreakpointSlope ? repeat(breakpoints + m * stride + j) : w;
          unroll<N>([&](auto n) KGE_LAMBDA { sums[m][n] = add_products(sums[m][n], w, Shape::f(a, e[n])); });
        });
      };
      for (int64_t j = 0; j < crossed; ++j) {
        Int16s e[N], other_e[N];
        unroll<N>([&](auto n)
                      KGE_LAMBDA { e[n] = candidates(j, n), other_e[n] = candidates(crossed + j, n); });
        unroll<M>([&](auto m) KGE_LAMBDA {
          const Int16s w = repeat(weights + m * stride + j),
                       other_w = repeat(weights + m * stride + crossed + j);
          unroll<N>([&](auto n) KGE_LAMBDA {
            sums[m][n] = add_products(sums[m][n], w + other_e[n], other_w + e[n]);
          });
        });
        add_word(2 * crossed + j);
      }
      for (int64_t j = 3 * crossed, end = words_; j < end; ++j) add_word(j);
      unroll<M>([&](auto m) KGE_LAMBDA {
        const Row row = rows_[i + m];
        T* to = out.data + (i + m) * out.stride;
        unroll<N>([&](auto n) KGE_LAMBDA {
          const Vec sum = __builtin_convertvector((Mask)sums[m][n], Vec);
          store(to + n * kLanes, fma(sum, splat(row.factor), splat(row.offset)));
        });
      });
    }
  }

  const int64_t d_, words_;
  const int64_t crossed_ = kMayCross && has_spare_adders() ? words_ / 3 : 0;
  const T root_d_;
  BlockWatch watch_;
  T scale_ = 0, residue_ = 0;
  // These hold words in place of floats.
  Block lines_;
  Matrix weights_, breakpoints_;
  T* own_products_ = nullptr;
  Buffer line_buffer_, fact_buffer_, weight_buffer_, breakpoint_buffer_;
  std::vector<Row> rows_;
};

}  // namespace kge::KGE_TARGET
