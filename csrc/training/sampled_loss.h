// Each query's loss against its negatives, and the loss's gradient by the scores.
#pragma once

#include "../common/workers.h"
#include "../simd/functions.h"
#include "kernels.h"

namespace kge::KGE_TARGET {

// Marks the negatives that a query keeps with 1, and the others with 0.
class KeptNegatives {
 public:
  explicit KeptNegatives(const SampledLossArgs& args)
      : args_(args), count_(args.scores.width), low_(round_up(count_, kLanes)) {}

  void mark(int64_t b, T* kept) {
    const int64_t *ids = args_.negatives.data + (args_.shared ? 0 : b * count_), answer = args_.answers[b];
    if (std::exchange(ids_, ids) != ids) std::copy_n(ids, count_, low_.begin());
    along(count_, [&](auto at) KGE_LAMBDA {
      Mask low;
      std::memcpy(&low, &low_[at.at], sizeof(low));
      at.store(kept, splat(1));
      if (!lanes_not_below(low == static_cast<Int>(answer) ? splat(1) : Vec{}, splat(1))) return;
      for (int64_t k = at.at; k < at.at + at.count; ++k) kept[k] = ids[k] != answer;
    });
    if (!args_.known.offsets) return;
    const int64_t *begin = args_.known.indices + args_.known.offsets[2 * b],
                  *end = args_.known.indices + args_.known.offsets[2 * b + 1];
    for (const int64_t* id = begin; id < end; ++id) flags_[*id & (kFlags - 1)] = true;
    for (int64_t k = 0; k < count_; ++k) {
      if (flags_[ids[k] & (kFlags - 1)] && std::binary_search(begin, end, ids[k])) kept[k] = 0;
    }
    for (const int64_t* id = begin; id < end; ++id) flags_[*id & (kFlags - 1)] = false;
  }

 private:
  const SampledLossArgs& args_;
  const int64_t count_, *ids_ = nullptr;
  // The ids' low bits, which compare a vector at a time.
  std::vector<Int> low_;
  // The same of the known answers, which spare most negatives their search.
  static constexpr int64_t kFlags = 1 << 14;
  bool flags_[kFlags] = {};
};

// One query's scores. On entry `grads` marks the kept negatives. Each loss returns itself, in every lane.
struct SampledRow {
  Vec positive;
  const T* scores;
  T *grads, *true_grad;
  int64_t count;
  T margin, temperature;

  Vec softmax() const {
    const Vec top = max(positive, largest([&](Vec n) KGE_LAMBDA { return n + margin; }));
    const Vec rest = store_terms([&](Vec n) KGE_LAMBDA { return exp(n + margin - top); });
    const Vec own = exp(positive - top), inverse = 1 / (own + rest);
    scale(inverse);
    *true_grad = -(rest * inverse)[0];
    return (top - positive) + log1p((own - 1) + rest);
  }

  Vec adversarial() const {
    const Vec top = largest([&](Vec n) KGE_LAMBDA { return temperature * n; });
    Vec weights{}, sum{};
    along(count, [&](auto at) KGE_LAMBDA {
      const Mask kept = at.load(grads) != 0;
      const Vec n = at.load(scores), weight = exp(temperature * n - top);
      const auto [value, slope] = softplus(margin + n);
      weights += kept ? weight : Vec{};
      sum += kept ? weight * value : Vec{};
      at.store(grads, kept ? weight * slope : Vec{});
    });
    // The largest weight is 1, if any negative is kept.
    const Vec inverse = 1 / max(splat(1), lane_sum(weights));
    const auto [value, slope] = softplus(-margin - positive);
    scale(inverse);
    *true_grad = -slope[0];
    return value + lane_sum(sum) * inverse;
  }

  Vec hinge() const {
    const Vec inverse = 1 / max(splat(1), splat(total(grads, count))), gap = margin - positive;
    const Vec sum = sum_along(count, [&](Vec sum, auto at) KGE_LAMBDA {
      return sum + (at.load(grads) != 0 ? max(Vec{}, gap + at.load(scores)) : Vec{});
    });
    const Vec active = store_terms([&](Vec n) KGE_LAMBDA { return gap + n <= 0 ? Vec{} : splat(1); });
    scale(inverse);
    *true_grad = -(active * inverse)[0];
    return sum * inverse;
  }

 private:
  // With its derivative.
  KGE_INLINE static std::pair<Vec, Vec> softplus(Vec x) {
    const Vec small = exp(-abs(x));
    return {max(Vec{}, x) + log1p(small), (x < 0 ? small : splat(1)) / (1 + small)};
  }

  template <class F>
  KGE_INLINE Vec largest(const F& f) const {
    Vec top = splat(-kInfinity);
    along(count, [&](auto at) KGE_LAMBDA { top = at.load(grads) != 0 ? max(top, f(at.load(scores))) : top; });
    return across_lanes(top, [](Vec a, Vec b) KGE_LAMBDA { return max(a, b); });
  }

  // Replaces the marks by f of the kept scores, and returns their sum.
  template <class F>
  KGE_INLINE Vec store_terms(const F& f) const {
    Vec sum{};
    along(count, [&](auto at) KGE_LAMBDA {
      const Vec term = at.load(grads) != 0 ? f(at.load(scores)) : Vec{};
      at.store(grads, term);
      sum += term;
    });
    return lane_sum(sum);
  }

  KGE_INLINE void scale(Vec factor) const {
    along(count, [&](auto at) KGE_LAMBDA { at.store(grads, factor * at.load(grads)); });
  }
};

inline void sampled_loss(const SampledLossArgs& args, void* losses) {
  const auto loss = args.loss == "softmax"       ? &SampledRow::softmax
                    : args.loss == "adversarial" ? &SampledRow::adversarial
                                                 : &SampledRow::hinge;
  const int64_t queries = args.scores.rows, count = args.scores.width;
  in_shares(queries, 4 * kTrafficCost * queries * count, [&](Range own) {
    KeptNegatives kept(args);
    for (int64_t b = own.begin; b < own.end; ++b) {
      const SampledRow row{splat(*matrix(args.true_scores)[b]),
                           matrix(args.scores)[b],
                           matrix(args.grads)[b],
                           matrix(args.true_grads)[b],
                           count,
                           static_cast<T>(args.margin),
                           static_cast<T>(args.temperature)};
      kept.mark(b, row.grads);
      static_cast<T*>(losses)[b] = (row.*loss)()[0];
    }
  });
}

}  // namespace kge::KGE_TARGET
