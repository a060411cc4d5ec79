// From a form's name and the widths of its rows to the class that computes it.
#pragma once

#include "biased.h"
#include "box.h"
#include "dot.h"
#include "euclidean.h"
#include "filters.h"
#include "gaussian.h"
#include "hidden.h"
#include "manhattan.h"
#include "projected.h"
#include "projecting.h"
#include "slices.h"
#include "torus.h"

namespace kge::KGE_TARGET {

template <class Term>
Form* new_norm_of(Term term, int64_t reals) {
  if constexpr (Term::kSharesTies) {
    return new LargestDistance<Term>(term, reals);
  } else {
    return new Elementwise<Term>(term, reals);
  }
}

template <class X, bool kScaled, class Norm>
Form* new_distance(Norm norm, int64_t reals) {
  if constexpr (std::is_same_v<Norm, L2> && !kScaled) {
    return new Euclidean(norm, reals);
  } else if constexpr (std::is_same_v<Norm, L2> && kReals<X> == 2) {
    return new ScaledComplexEuclidean(norm, reals);
  } else if constexpr (std::is_same_v<Norm, L1> && !kScaled && kReals<X> == 1) {
    return new Manhattan(reals);
  } else {
    return new_norm_of(DistanceTerm<X, kScaled, Norm>{norm}, reals);
  }
}

template <bool kDynamic, class Norm>
Form* new_projected(Norm norm, int64_t k, int64_t d) {
  if constexpr (std::is_same_v<Norm, L2>) {
    return new ProjectedEuclidean<kDynamic>(norm, k, d);
  } else {
    return new Projected<kDynamic, Norm>(norm, k, d);
  }
}

inline Form* new_unbiased(const FormSpec& spec, int64_t query_width, int64_t candidate_width,
                          Matrix weight_grad) {
  const int64_t q = query_width - spec.query_bias, e = candidate_width - spec.candidate_bias;
  const std::string& name = spec.name;
  const T parameter = spec.parameter;
  if (name == "dot") return new Dot(e);
  if (name == "filters") return new Filters(spec.weights.table, weight_grad, e);
  if (name == "gaussian" && spec.variant == "kl") return new Gaussian<true>(parameter, e / 2);
  if (name == "gaussian") return new Gaussian<false>(parameter, e / 2);
  if (name == "slices") {
    return with_activation(spec, [&](auto act) -> Form* { return new Slices(act, q / (e + 2), e); });
  }
  if (name == "hidden") {
    return with_activation(
        spec, [&](auto act) -> Form* { return new Elementwise<HiddenTerm<decltype(act)>>({act}, e); });
  }
  return with_norm(spec.parameter, spec.variant == "power", [&](auto norm) -> Form* {
    if (name == "distance") return new_distance<Vec, false>(norm, e);
    if (name == "scaled_distance") return new_distance<Vec, true>(norm, e);
    if (name == "complex_distance") return new_distance<Complex, false>(norm, e);
    if (name == "scaled_complex_distance") return new_distance<Complex, true>(norm, e);
    if (name == "hyperplane_distance") return new_projected<false>(norm, e, e);
    if (name == "dynamic_distance") return new_projected<true>(norm, q / 2, e / 2);
    if (name == "torus_distance") return new_norm_of(TorusTerm<decltype(norm)>{{norm}}, e);
    if (name == "box_distance" || name == "tanh_box_distance") {
      return new_norm_of(BoxTerm<decltype(norm)>{{norm}, name != "box_distance"}, e);
    }
    throw std::invalid_argument("unknown form " + name);
  });
}

// q and e are the widths of a query and a candidate. The backward pass adds to `weight_grad`.
inline std::unique_ptr<PairForm> make_pair_form(const FormSpec& spec, int64_t q, int64_t e,
                                                Matrix weight_grad = {}) {
  std::unique_ptr<PairForm> form(new_unbiased(spec, q, e, weight_grad));
  if (const Biases biases(spec, q, e); biases.any())
    return std::make_unique<BiasedPairs>(std::move(form), biases);
  return form;
}

inline std::unique_ptr<TileForm> make_tile_form(const FormSpec& spec, int64_t q, int64_t e,
                                                Matrix weight_grad = {}) {
  if (spec.name == "given") return std::make_unique<Given>();
  if (const auto projection = ProjectionSpec::of(spec, q)) {
    return std::make_unique<Projecting>(
        make_tile_form(projection->inner_form(spec), q - 1, projection->width), spec, q, e, weight_grad);
  }
  std::unique_ptr<TileForm> form(new_unbiased(spec, q, e, weight_grad));
  if (const Biases biases(spec, q, e); biases.any())
    return std::make_unique<BiasedTiles>(std::move(form), biases);
  return form;
}

// Whether a pair costs so much less in a tile that it pays to transpose candidates for a single query.
inline bool prefers_tiles(const FormSpec& spec) { return spec.name == "slices" || spec.name == "filters"; }

// Roughly how many multiply-adds a pair takes.
inline double pair_cost(const FormSpec& spec, int64_t query_width) {
  return spec.name == "given" ? kLanes : static_cast<double>(query_width) * (1 + spec.weights.table.rows);
}

}  // namespace kge::KGE_TARGET
