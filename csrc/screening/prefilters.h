// Prefilters: a form's scores from int16 sums, with a proven bound on their error. screen.h uses them.
#pragma once

#include "../forms/make_form.h"
#include "quantized.h"

namespace kge::KGE_TARGET {

class Prefilter {
 public:
  explicit Prefilter(bool squares = false) : squares(squares) {}
  virtual ~Prefilter() = default;

  // Writes the tile's approximate scores, and for each query a bound on their distance from those of
  // score_tile. A bound covers all rounding, with room for a few more steps. An approximation of NaN says
  // nothing.
  virtual void approximate(const Tile&, T* bounds) = 0;

  // Whether it approximates s |s| in place of the score s, which spares a root.
  const bool squares;
};

// One that is made of sums over d elements.
template <class Shape>
class SumPrefilter : public Prefilter {
 public:
  explicit SumPrefilter(int64_t d, bool squares = false) : Prefilter(squares), d_(d), sums_(d) {}

 protected:
  const int64_t d_;
  QuantizedSums<Shape> sums_;
};

class DotPrefilter final : public SumPrefilter<Line> {
 public:
  using SumPrefilter::SumPrefilter;
  void approximate(const Tile& tile, T* bounds) override { sums_.dots(tile, bounds); }
};

// As score_expanded, from Expansions whose sums are within the bound. Pairs that may be close get NaN.
template <class F>
KGE_INLINE void approximate_expanded(const Tile& tile, int64_t i, T bound, const F& expand) {
  T* scores = tile.scores[i];
  for (int64_t c = 0, count = tile.block.count; c < count; c += kLanes) {
    const Expansion expansion = expand(c);
    const Vec least = fma(splat(0.125), expansion.size, splat(bound));
    store(scores + c, expansion.sum > least ? -expansion.sum : splat(kNaN));
  }
}

class EuclideanPrefilter final : public SumPrefilter<Line> {
 public:
  using SumPrefilter::SumPrefilter;

  void approximate(const Tile& tile, T* bounds) override {
    sums_.dots(tile, bounds);
    for (int64_t i = 0; i < tile.count; ++i) {
      const Expander expand(tile, i, d_, sums_.squares);
      bounds[i] = 2 * bounds[i] + rounding(0) * (expand.own[0] + sums_.length * sums_.length);
      approximate_expanded(tile, i, bounds[i], expand);
    }
  }
};

class ScaledComplexPrefilter final : public SumPrefilter<Line> {
 public:
  using SumPrefilter::SumPrefilter;

  void approximate(const Tile& tile, T* bounds) override {
    const ComplexScaling::Products x = scaling_.products(tile);
    T of_sizes[kPrefilterRows];
    sums_.dots(x.turned, bounds);
    sizes_.dots(x.sizes, of_sizes);
    for (int64_t i = 0; i < tile.count; ++i) {
      const Expander expand(tile, i, d_, x.sizes.scores[i]);
      // A size also moves the limit of closeness, by an eighth as much.
      bounds[i] = 2 * bounds[i] + T{1.125} * of_sizes[i] + rounding(0) * expand.own[0];
      approximate_expanded(tile, i, bounds[i], expand);
    }
  }

 private:
  ComplexScaling scaling_{d_};
  QuantizedSums<Line> sizes_{d_ / 2};
};

// Of TransH and TransD. Only <q, e> is quantized.
template <bool kDynamic>
class ProjectedPrefilter final : public SumPrefilter<Line> {
 public:
  ProjectedPrefilter(int64_t k, int64_t d, bool squares)
      : SumPrefilter(std::min(k, d), squares), dots_(k, d) {}

  void approximate(const Tile& tile, T* bounds) override {
    sums_.dots(tile, bounds);
    dots_.take(tile);
    T amount = 0;
    for (int64_t i = 0; i < tile.count; ++i) {
      const auto own = dots_.query(tile, i, tile.scores[i]);
      if (i == 0 || own.amounts != dots_.amounts(i - 1))
        amount = largest_magnitude(own.amounts, tile.block.count);
      const T reach = length_bound(own.qq[0]) + sums_.length + amount * length_bound(own.vv[0]);
      bounds[i] = 2 * bounds[i] + rounding(0) * (reach * reach + kEpsilon * amount * amount);
      approximate_expanded(tile, i, bounds[i], own);
    }
  }

 private:
  ProjectionDots<kDynamic> dots_;
};

// -|q - e| = e - |q| - 2 (max(q, e) - max(q, 0))
class ManhattanPrefilter final : public SumPrefilter<Ramp> {
 public:
  using SumPrefilter::SumPrefilter;

  void approximate(const Tile& tile, T* bounds) override {
    sums_.start_tile(tile.block, tile.count);
    for (int64_t i = 0; i < tile.count; ++i) {
      const auto breakpoint = [q = tile.queries[i]](auto at) KGE_LAMBDA { return at.load(q); };
      const auto one = [](auto at) KGE_LAMBDA { return at.keep(splat(1), Vec{}); };
      const T own = -norm_score<Vec>(L1{}, d_, breakpoint)[0];
      bounds[i] = 2 * sums_.set_row(i, -2, -own, one, breakpoint) +
                  T{1.5} * rounding(d_) * (own + std::sqrt(static_cast<T>(d_)) * sums_.length);
    }
    sums_.tile(tile.scores);
    for (int64_t i = 0; i < tile.count; ++i) add_row(tile.scores[i], sums_.totals, tile.block.count);
  }
};

// |q - s e| = |q| + |s| (|q / s - e| - |q / s|)
class ScaledManhattanPrefilter final : public SumPrefilter<Gap> {
 public:
  using SumPrefilter::SumPrefilter;

  void approximate(const Tile& tile, T* bounds) override {
    sums_.start_tile(tile.block, tile.count);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *s = q + d_;
      const auto weight = [&](auto at) KGE_LAMBDA { return abs(at.load(s)); };
      const auto breakpoint = [&](auto at) KGE_LAMBDA { return at.load(q) / at.load(s); };
      const T own = -norm_score<Vec>(L1{}, d_, [&](auto at) KGE_LAMBDA { return at.load(q); })[0];
      bounds[i] = 2 * rounding(d_) * own + sums_.set_row(i, -1, -own, weight, breakpoint);
    }
    sums_.tile(tile.scores);
  }
};

// relu(q + e) = relu(q) + max(-q, e) - max(-q, 0)
class ReluPrefilter final : public SumPrefilter<Ramp> {
 public:
  using SumPrefilter::SumPrefilter;

  void approximate(const Tile& tile, T* bounds) override {
    sums_.start_tile(tile.block, tile.count);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *w = q + d_;
      const auto weight = [&](auto at) KGE_LAMBDA { return at.load(w); };
      const auto breakpoint = [&](auto at) KGE_LAMBDA { return -at.load(q); };
      Vec at_zero{}, size{};
      along(d_, [&](auto at) KGE_LAMBDA {
        const Vec active = Relu()(at.load(q));
        at_zero = fma(weight(at), active, at_zero);
        size = fma(abs(weight(at)), active, size);
      });
      bounds[i] = 2 * rounding(d_) * lane_sum(size)[0] +
                  sums_.set_row(i, 1, lane_sum(at_zero)[0], weight, breakpoint);
    }
    sums_.tile(tile.scores);
  }
};

// With tanh, which is no steeper than its argument.
class SlicesPrefilter final : public SumPrefilter<Line> {
 public:
  SlicesPrefilter(int64_t k, int64_t d) : SumPrefilter(d), k_(k) {}

  void approximate(const Tile& tile, T* bounds) override {
    sums_.start_tile(tile.block, tile.count * k_);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *b = q + k_ * d_, *u = b + k_;
      bounds[i] = 0;
      for (int64_t s = 0; s < k_; ++s) {
        const T input = sums_.set_row(i * k_ + s, q + s * d_) + 2 * kEpsilon * std::abs(b[s]);
        bounds[i] += (std::abs(u[s]) + T{1e-30}) * (input + kFastTanhError + 2 * rounding(k_));
        if (!(input < 1)) bounds[i] = kInfinity;
      }
    }
    const Matrix dots = buffer_.reserve(tile.count * k_, kPanel);
    for (int64_t c = 0; c < tile.block.count; c += kPanel) {
      sums_.panel(c, dots);
      sum_slices(tile, k_, d_, c, dots, [](Vec x, T*) KGE_LAMBDA { return fast_tanh(x); });
    }
  }

 private:
  const int64_t k_;
  Buffer buffer_;
};

class BiasedPrefilter final : public Prefilter {
 public:
  BiasedPrefilter(std::unique_ptr<Prefilter> inner, Biases biases)
      : inner_(std::move(inner)), biases_(biases) {}

  void approximate(const Tile& tile, T* bounds) override {
    if (biases_.e >= 0 && watch_.is_new(tile.block)) {
      Vec largest{};
      for (int64_t c = 0; c < tile.block.count; c += kLanes)
        largest = larger_magnitude(largest, abs(load(tile.block.line(c, biases_.e))));
      largest_ = largest_lane(largest);
    }
    inner_->approximate(tile, bounds);
    biases_.add(tile, tile.scores);
    for (int64_t i = 0; i < tile.count; ++i)
      bounds[i] += 3 * kEpsilon * (largest_ + std::abs(biases_.of_query(tile.queries[i])));
  }

 private:
  const std::unique_ptr<Prefilter> inner_;
  const Biases biases_;
  BlockWatch watch_;
  T largest_ = 0;
};

class ProjectingPrefilter final : public Prefilter {
 public:
  ProjectingPrefilter(std::unique_ptr<Prefilter> inner, const FormSpec& form, int64_t q, int64_t e)
      : Prefilter(inner->squares), projected(form, q, e, false), inner_(std::move(inner)) {}

  void approximate(const Tile& tile, T* bounds) override {
    projected.for_relations(
        tile, 0, [&](int64_t first, const Tile& part) { inner_->approximate(part, bounds + first); });
  }

  ProjectedBlock projected;

 private:
  const std::unique_ptr<Prefilter> inner_;
};

inline Prefilter* new_unbiased_prefilter(const FormSpec& spec, int64_t q, int64_t e) {
  const std::string &name = spec.name, &variant = spec.variant;
  const bool l1 = spec.parameter == 1, l2 = spec.parameter == 2, squares = variant != "power";
  if (name == "dynamic_distance") q /= 2, e /= 2;
  if (!quantizes(std::min(q, e))) return nullptr;
  if (name == "dot") return new DotPrefilter(e);
  if (name == "slices" && variant == "tanh") return new SlicesPrefilter(q / (e + 2), e);
  if (name == "hidden" && variant == "relu") return new ReluPrefilter(e);
  if (l1 && name == "distance") return new ManhattanPrefilter(e);
  if (l1 && name == "scaled_distance") return new ScaledManhattanPrefilter(e);
  if (l2 && (name == "distance" || name == "complex_distance")) return new EuclideanPrefilter(e, squares);
  if (l2 && name == "scaled_complex_distance" && quantizes(e / 2))
    return new ScaledComplexPrefilter(e, squares);
  if (l2 && name == "hyperplane_distance") return new ProjectedPrefilter<false>(e, e, squares);
  if (l2 && name == "dynamic_distance") return new ProjectedPrefilter<true>(q, e, squares);
  return nullptr;
}

// Null where the form has none. q and e are the widths of a query and a candidate.
inline std::unique_ptr<Prefilter> make_prefilter(const FormSpec& spec, int64_t q, int64_t e) {
  if (const auto projection = ProjectionSpec::of(spec, q)) {
    auto inner = make_prefilter(projection->inner_form(spec), q - 1, projection->width);
    return inner ? std::make_unique<ProjectingPrefilter>(std::move(inner), spec, q, e) : nullptr;
  }
  std::unique_ptr<Prefilter> plain(
      new_unbiased_prefilter(spec, q - spec.query_bias, e - spec.candidate_bias));
  const Biases biases(spec, q, e);
  if (!plain || !biases.any()) return plain;
  return plain->squares ? nullptr : std::make_unique<BiasedPrefilter>(std::move(plain), biases);
}

}  // namespace kge::KGE_TARGET
