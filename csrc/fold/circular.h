// Circular correlation and convolution as fold steps. For short rows, these d^2 terms beat three FFTs.
#pragma once

#include "../common/tables.h"

namespace kge::KGE_TARGET {

// out_k = sum_j a_j b_(k + j), or with `convolve` sum_j a_j b_(k - j).
__attribute__((noinline)) inline void circular(const T* a, const T* b, int64_t d, bool convolve, T* out) {
  constexpr int kVectors = 7, kTerms = 4;
  const int64_t terms = round_up(d, kTerms * kLanes), length = terms + round_up(d, kVectors * kLanes);
  thread_local Buffer buffer;
  T *const factors = buffer.reserve(terms + length), *const repeated = factors + terms;
  copy_row(factors, a, d);
  if (convolve) std::reverse_copy(a + 1, a + d, factors + 1);
  zero_row(factors + d, terms - d);
  for (int64_t at = 0; at < length; at += d) copy_row(repeated + at, b, std::min(d, length - at));
  for (int64_t k = 0; k < d; k += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    for (int64_t first = 0; first < terms; first += kTerms * kLanes) {
      // Terms that are whole vectors apart share their unaligned loads. Short sums keep the error near an
      // FFT's.
      Vec parts[kVectors] = {};
      for (int64_t j = first; j < std::min(d, first + kLanes); ++j) {
        unroll<kVectors + kTerms - 1>([&](auto m) KGE_LAMBDA {
          const Vec values = load(repeated + k + j + m * kLanes);
          unroll<kTerms>([&](auto term) KGE_LAMBDA {
            if constexpr (constexpr int n = decltype(m)::value - term; 0 <= n && n < kVectors)
              parts[n] = fma(splat(factors[j + term * kLanes]), values, parts[n]);
          });
        });
      }
      unroll<kVectors>([&](auto n) KGE_LAMBDA { sums[n] += parts[n]; });
    }
    unroll<kVectors>([&](auto n) KGE_LAMBDA {
      const int64_t at = k + n * kLanes;
      if (at < d) store(out + at, sums[n], static_cast<int>(std::min<int64_t>(kLanes, d - at)));
    });
  }
}

}  // namespace kge::KGE_TARGET
