// Dropout as steps of a fold. A row's mask is a hash of its two keys and the position, so it takes no memory,
// and backward makes it again.
#pragma once

#include <bit>

#include "step_rows.h"

namespace kge::KGE_TARGET {

class DropoutMask {
 public:
  // The keys are the first argument, and the rate is the first scalar.
  explicit DropoutMask(const StepRows& rows)
      : first_(bits(rows.in[0][0]) * 0x85ebca6bu),
        second_(bits(rows.in[0][1]) * 0xc2b2ae35u),
        least_(static_cast<uint32_t>(rows.scalars[0] * 0x1p32)),
        scale_(static_cast<T>(1 / (1 - rows.scalars[0]))) {}

  // 0 or 1 / (1 - rate), for a vector of positions. The mixer's constants are from Wellons's hash prospector.
  KGE_INLINE Vec operator()(int64_t position) const {
    const Hashes lanes =
        __builtin_convertvector(lane_numbers(std::make_integer_sequence<int, kLanes>()), Hashes);
    Hashes x = lanes * kOdd + (static_cast<uint32_t>(position) * kOdd + first_);
    x = (x ^ x >> 16) * 0x21f0aaadu + second_;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return __builtin_convertvector((x ^ x >> 15) >= least_, Mask) ? splat(scale_) : Vec{};
  }

 private:
  typedef uint32_t Hashes __attribute__((vector_size(4 * kLanes)));
  static constexpr uint32_t kOdd = 0x9e3779b9u;

  static uint32_t bits(T key) { return std::bit_cast<uint32_t>(static_cast<float>(key)); }

  const uint32_t first_, second_, least_;
  const T scale_;
};

// Of the keys and x.
struct Dropout {
  static void forward(const StepRows& rows, T* out) { apply(rows, rows.in[1], out); }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    zero_row(to[0], 2);
    apply(rows, grad, to[1]);
  }

 private:
  static void apply(const StepRows& rows, const T* from, T* to) {
    const DropoutMask mask(rows);
    along(rows.width, [&](auto at) KGE_LAMBDA { at.store(to, mask(at.at) * at.load(from)); });
  }
};

// x dropout(M), of the keys, a square matrix M and x.
struct DroppedProduct {
  static void forward(const StepRows& rows, T* out) {
    const DropoutMask mask(rows);
    const int64_t d = rows.width;
    zero_row(out, d);
    for (int64_t i = 0; i < d; ++i) {
      const T* line = rows.in[1] + i * d;
      const Vec x = splat(rows.in[2][i]);
      along(d, [&](auto at)
                   KGE_LAMBDA { at.store(out, fma(x, mask(i * d + at.at) * at.load(line), at.load(out))); });
    }
  }
  static void backward(const StepRows& rows, const T* grad, T* const* to) {
    const DropoutMask mask(rows);
    const int64_t d = rows.width;
    zero_row(to[0], 2);
    for (int64_t i = 0; i < d; ++i) {
      const T* line = rows.in[1] + i * d;
      T* line_grad = to[1] + i * d;
      const Vec x = splat(rows.in[2][i]);
      Vec sum{};
      along(d, [&](auto at) KGE_LAMBDA {
        const Vec kept = mask(i * d + at.at) * at.load(grad);
        sum = fma(kept, at.load(line), sum);
        at.store(line_grad, x * kept);
      });
      to[2][i] = lane_sum(sum)[0];
    }
  }
};

}  // namespace kge::KGE_TARGET
