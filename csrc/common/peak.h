// The processor's rate of bare multiply-adds, against which the benchmarks hold the kernels.
#pragma once

#include <chrono>

#include "workers.h"

namespace kge::KGE_TARGET {

inline double fma_peak() {
  constexpr int kChains = 12;
  constexpr int64_t kSteps = 1 << 21;
  const int workers = thread_count();
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    in_parallel(workers, [](int) {
      volatile T opaque = 0.5;
      const Vec factor = splat(opaque);
      Vec sums[kChains], all{};
      unroll<kChains>([&](auto i) KGE_LAMBDA { sums[i] = splat(opaque); });
      for (int64_t step = 0; step < kSteps; ++step) {
        unroll<kChains>([&](auto i) KGE_LAMBDA { sums[i] = fma(sums[i], factor, factor); });
      }
      unroll<kChains>([&](auto i) KGE_LAMBDA { all += sums[i]; });
      opaque = lane_sum(all)[0];
    });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * kLanes * kChains * kSteps * workers / seconds.count());
  }
  return best;
}

}  // namespace kge::KGE_TARGET
