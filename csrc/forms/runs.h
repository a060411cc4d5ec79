// The backward pass of a run of pairs that share their candidate. A strip of the candidate and of its
// gradient stays in registers while the queries pass, which halves the loads and stores of going pair by
// pair.
#pragma once

#include <array>

#include "form.h"

namespace kge::KGE_TARGET {

// Rows hold parts of `reals` reals, one after another. spreader(n) gives pair n's function (q, e, dq, de) of
// one position's parts, which adds to the last two.
template <class X, int kQueryParts, int kCandidateParts, class F>
KGE_INLINE void spread_run(PairRun run, int64_t reals, const F& spreader) {
  constexpr int kStep = kLanes * kReals<X>;
  constexpr int kStrip = std::max(1, kRegisters / 8 / kReals<X> / kCandidateParts);
  const auto strip = [&](auto N, auto first) KGE_LAMBDA {
    const auto lanes = [&](int n, int part) KGE_LAMBDA {
      const int count = N == 1 ? first.count : std::clamp(first.count - n * kStep, 0, kStep);
      return decltype(first){first.at + n * kStep + part * reals, count};
    };
    std::array<X, kCandidateParts> e[N], de[N] = {};
    unroll<N * kCandidateParts>([&](auto k)
                                    KGE_LAMBDA { e[k % N][k / N] = lanes(k % N, k / N).load(run.e); });
    for (int64_t i = 0; i < run.count; ++i) {
      const T* row = run.q(i);
      T* grad = run.dq(i);
      const auto spread = spreader(i);
      unroll<N>([&](auto n) KGE_LAMBDA {
        std::array<X, kQueryParts> q, dq;
        unroll<kQueryParts>([&](auto p)
                                KGE_LAMBDA { q[p] = lanes(n, p).load(row), dq[p] = lanes(n, p).load(grad); });
        spread(q, e[n], dq, de[n]);
        unroll<kQueryParts>([&](auto p) KGE_LAMBDA { lanes(n, p).store(grad, dq[p]); });
      });
    }
    unroll<N * kCandidateParts>([&](auto k)
                                    KGE_LAMBDA { lanes(k % N, k / N).add(run.de, de[k % N][k / N]); });
  };
  int64_t at = 0;
  for (; kStrip > 1 && at + kStrip * kStep <= reals; at += kStrip * kStep)
    strip(std::integral_constant<int, kStrip>(), Lanes<X, false>{at, kStep});
  // Where masks are free, the rest is one strip too.
  if (kVectorBytes == 64 && kStrip > 2 && reals - at > kStep)
    return strip(std::integral_constant<int, kStrip>(), Lanes<X, true>{at, static_cast<int>(reals - at)});
  along<X>(reals - at, [&](auto rest) KGE_LAMBDA {
    rest.at += at;
    strip(std::integral_constant<int, 1>(), rest);
  });
}

}  // namespace kge::KGE_TARGET
