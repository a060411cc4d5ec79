// Distances to a candidate that the query's relation projects: -norm(q - c (e + a v)), for a query (q, v).
//   TransH: a = -<v, e> and c = 1.
//   TransD: a candidate is (e, e_p), a = <e, e_p>, and c clamps the projection to unit length.
// The projection changes e by a multiple of v only, so no projected table is ever made.
#pragma once

#include "../fold/steps.h"
#include "euclidean.h"

namespace kge::KGE_TARGET {

KGE_INLINE Vec unit_clamp(Vec square) { return square <= 1 ? splat(1) : inverse_root(square); }

// The dot products that a tile's projections follow from. q and v have k elements, and e has d.
template <bool kDynamic>
class ProjectionDots {
 public:
  ProjectionDots(int64_t k, int64_t d) : k_(k), d_(d), shared_(std::min(k, d)) {}

  // Queries of one relation tend to be neighbours, and then share one row of <v, e>, even from tile to tile.
  void take(const Tile& tile, bool with_directions = true) {
    if (watch_.is_new(tile.block)) {
      last_direction_ = first_query_ = nullptr;
      if constexpr (kDynamic) amounts_ = candidate_dots(tile.block, d_, d_, amount_buffer_);
      squares_ = candidate_dots(tile.block, shared_, 0, square_buffer_);
    }
    const bool again = first_query_ == tile.queries[0] && std::ssize(places) == tile.count;
    if (again || !with_directions) return;
    first_query_ = tile.queries[0];
    const Matrix directions = tile.queries.from_column(k_);
    const auto equal = [&](const T* a, const T* b) { return b && !std::memcmp(a, b, shared_ * sizeof(T)); };
    distinct.clear();
    places.resize(tile.count);
    for (int64_t i = 0; i < tile.count; ++i) {
      if (i == 0 || !equal(directions[i], directions[i - 1])) distinct.push_back(directions.rows[i]);
      places[i] = distinct.size() - 1;
    }
    if (distinct.size() == 1 && equal(directions[0], last_direction_)) {
      v_dots_ = {last_dots_, 0};
      return;
    }
    v_dots_ = v_buffer_.reserve(distinct.size(), tile.block.padded() + kLanes);
    const auto multiply = tile.block.panels ? dot_tile : dot_rows;
    multiply({directions.data, directions.stride, {distinct.data()}}, distinct.size(), shared_, tile.block,
             v_dots_);
    v_dots_.rows = {places.data()};
    last_direction_ = directions[tile.count - 1];
    last_dots_ = v_dots_[tile.count - 1];
  }

  // The a of query i's candidates, or for TransH -a.
  KGE_INLINE const T* amounts(int64_t i) const { return kDynamic ? amounts_ : v_dots_[i]; }
  static KGE_INLINE Vec amount(const T* at) { return kDynamic ? load(at) : -load(at); }

  // For a vector of candidates and their unclamped projections p: a, c, <p, q>, <p, v> and the L2 distance.
  struct Pairs {
    Vec amount, scale, with_q, with_v;
    Expansion expansion;
  };
  struct Query {
    Vec qq, qv, vv;
    const T *amounts, *qe, *ve, *ee;

    KGE_INLINE Pairs pairs(int64_t c) const {
      const Vec a = amount(amounts + c), with_e = load(ve + c), with_q = fma(a, qv, load(qe + c));
      const Vec size = fma(a * a, vv, load(ee + c)), square = fma(a + a, with_e, size);
      const Vec scale = kDynamic ? unit_clamp(square) : splat(1), twice = scale * scale;
      return {a,
              scale,
              with_q,
              fma(a, vv, with_e),
              {fma(-2 * scale, with_q, fma(twice, square, qq)), fma(twice, size, qq)}};
    }
    KGE_INLINE Expansion operator()(int64_t c) const { return pairs(c).expansion; }
  };
  // Given its <q, e>.
  KGE_INLINE Query query(const Tile& tile, int64_t i, const T* qe) const {
    const T *q = tile.queries[i], *v = q + k_;
    return {dot(q, q, k_), dot(q, v, k_), dot(v, v, k_), amounts(i), qe, v_dots_[i], squares_};
  }

  // The tile's queries that start a run of one direction, and each query's place among them.
  std::vector<int64_t> distinct, places;

 private:
  const int64_t k_, d_, shared_;
  BlockWatch watch_;
  Buffer amount_buffer_, square_buffer_, v_buffer_;
  const T *amounts_ = nullptr, *squares_ = nullptr, *first_query_ = nullptr, *last_direction_ = nullptr;
  T* last_dots_ = nullptr;
  Matrix v_dots_;
};

template <bool kDynamic, class Norm>
class Projected : public Form {
 public:
  Projected(Norm norm, int64_t k, int64_t d)
      : norm_(norm),
        k_(k),
        d_(d),
        shared_(std::min(k, d)),
        dots_(k, d),
        rows_(row_buffer_.reserve(7, std::max(k, d))) {}

  T score(const T* q, const T* e) override {
    const T* projected = project(q, e);
    return norm_score<Vec>(norm_, k_, [&](auto at) KGE_LAMBDA { return at.load(q) - at.load(projected); })[0];
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    const T* projected = project(q, e);
    T *projected_grad = rows_[2], *unclamped_grad = rows_[3], *parts[] = {rows_[4], rows_[5], rows_[6]};
    norm_backward<Vec>(
        norm_, k_, splat(g), [&](auto at) KGE_LAMBDA { return at.load(q) - at.load(projected); },
        [&](auto at, Vec dx) KGE_LAMBDA {
          at.add(dq, dx);
          at.store(projected_grad, -dx);
        });
    if constexpr (kDynamic) {
      Rescale<true>::backward(unclamped(), projected_grad, &unclamped_grad);
      Dynamic::backward(arguments(q, e), unclamped_grad, parts);
      add_row(de + d_, parts[1], d_);
    } else {
      Hyperplane::backward(arguments(q, e), projected_grad, parts);
    }
    add_row(de, parts[0], d_);
    add_row(dq + k_, parts[kDynamic ? 2 : 1], k_);
  }

  void score_tile(const Tile& tile) override {
    dots_.take(tile, !kDynamic);
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *v = q + k_;
      for (int64_t c = 0; c < tile.block.count; c += kPanel) {
        Vec a[kTileVectors], scale[kTileVectors] = {}, sums[kTileVectors] = {};
        unroll<kTileVectors>([&](auto n)
                                 KGE_LAMBDA { a[n] = dots_.amount(dots_.amounts(i) + c + n * kLanes); });
        const auto for_elements = [&](const auto& use) KGE_LAMBDA {
          const T* line = tile.block.line(c, 0);
          for (int64_t j = 0; j < k_; ++j) {
            unroll<kTileVectors>([&](auto n) KGE_LAMBDA {
              use(j, n, fma(a[n], splat(v[j]), j < shared_ ? load(line + j * kPanel + n * kLanes) : Vec{}));
            });
          }
        };
        if constexpr (kDynamic) {
          for_elements([&](int64_t, auto n, Vec x) KGE_LAMBDA { scale[n] = add_square(scale[n], x); });
          unroll<kTileVectors>([&](auto n) KGE_LAMBDA { scale[n] = unit_clamp(scale[n]); });
        }
        for_elements([&](int64_t j, auto n, Vec x) KGE_LAMBDA {
          sums[n] = norm_.add(sums[n], kDynamic ? fma(-scale[n], x, splat(q[j])) : q[j] - x);
        });
        unroll<kTileVectors>(
            [&](auto n) KGE_LAMBDA { store(tile.scores[i] + c + n * kLanes, norm_.finish(sums[n])); });
      }
    }
  }

  TileTraits traits() const override { return {.shared_column = k_ > 0 ? k_ : -1}; }

 protected:
  const Norm norm_;
  const int64_t k_, d_, shared_;
  ProjectionDots<kDynamic> dots_;

 private:
  StepRows arguments(const T* q, const T* e) const {
    return kDynamic ? StepRows{{e, e + d_, q + k_}, k_, d_, {}} : StepRows{{e, q + k_}, k_, d_, {}};
  }
  StepRows unclamped() const { return {{rows_[0]}, k_, k_, {2, 1}}; }

  KGE_INLINE const T* project(const T* q, const T* e) const {
    if constexpr (!kDynamic) return Hyperplane::forward(arguments(q, e), rows_[0]), rows_[0];
    Dynamic::forward(arguments(q, e), rows_[0]);
    Rescale<true>::forward(unclamped(), rows_[1]);
    return rows_[1];
  }

  Buffer row_buffer_;
  const Matrix rows_;
};

// In L2, everything follows from <q, e> and <v, e>: two products forward and four backward.
template <bool kDynamic>
class ProjectedEuclidean final : public Projected<kDynamic, L2> {
  using Base = Projected<kDynamic, L2>;
  using Base::d_, Base::k_, Base::norm_, Base::shared_, Base::dots_;

 public:
  using Base::Base;

  T score(const T* q, const T* e) override {
    if (k_ != d_) return Base::score(q, e);
    const OneProjection projected = project(q + k_, e, kDynamic ? dot(e, e + d_, d_) : Vec{});
    return norm_score<Vec>(norm_, k_, [&](auto at) KGE_LAMBDA {
      return at.load(q) - projected.scale * projected.unclamped(at);
    })[0];
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    const PairRun::Pair pair{0, 0, g};
    backward_run({&pair, 1, q, e, dq, de, 0});
  }

  // With x = q - c p and w the pair's weight, dq = w x and dp = -w c (x - c^2 <x, p> p), the second term only
  // where the clamp acts.
  void backward_run(const PairRun& run) override {
    if (k_ != d_) {
      for (int64_t n = 0; n < run.count; ++n)
        Base::backward(run.q(n), run.e, run.pairs[n].g, run.dq(n), run.de);
      return;
    }
    struct Factors {
      T amount, scale, w, on_x, on_p, da;
    } factors[kMaxPairRun];
    OneProjection projections[kMaxPairRun];
    const Vec own_amount = kDynamic ? dot(run.e, run.e + d_, d_) : Vec{};
    for (int64_t n = 0; n < run.count; ++n) projections[n] = project(run.q(n) + d_, run.e, own_amount);
    for (int64_t n = 0; n < run.count; ++n) {
      const T *q = run.q(n), *v = q + d_;
      const OneProjection projected = projections[n];
      Vec xx{}, xv{}, xp{}, pv{};
      along(d_, [&](auto at) KGE_LAMBDA {
        const Vec p = projected.unclamped(at), x = at.load(q) - projected.scale * p;
        xx = fma(x, x, xx);
        xv = fma(x, at.load(v), xv);
        if constexpr (kDynamic) xp = fma(x, p, xp), pv = fma(p, at.load(v), pv);
      });
      const Vec w = norm_.weight(splat(run.pairs[n].g), norm_.finish(lane_sum(xx))),
                on_x = -w * projected.scale;
      const Vec on_p =
          kDynamic && projected.clamps ? -on_x * projected.scale * projected.scale * lane_sum(xp) : Vec{};
      factors[n] = {projected.amount, projected.scale, w[0],
                    on_x[0],          on_p[0],         lane_sum(fma(on_x, xv, on_p * pv))[0]};
    }
    spread_run<Vec, 2, 1 + kDynamic>(run, d_, [&](int64_t n) KGE_LAMBDA {
      return [f = factors[n]](const auto& q, const auto& e, auto& dq, auto& de) KGE_LAMBDA {
        const Vec p = OneProjection::unclamped(f.amount, q[1], e[0]),
                  x = kDynamic ? q[0] - f.scale * p : q[0] - p;
        const Vec dp = kDynamic ? fma(splat(f.on_p), p, f.on_x * x) : f.on_x * x, da = splat(f.da);
        dq[0] = fma(splat(f.w), x, dq[0]);
        dq[1] = fma(splat(f.amount), dp, kDynamic ? dq[1] : fma(-da, e[0], dq[1]));
        de[0] += fma(da, kDynamic ? e.back() : -q[1], dp);
        if constexpr (kDynamic) de[1] = fma(da, e[0], de[1]);
      };
    });
  }

  // The state is <q, e>.
  TileTraits traits() const override {
    return {.shared_column = Base::traits().shared_column, .backward_reads_scores = true, .state_rows = 1};
  }

  void score_tile(const Tile& tile) override {
    dot_tile(tile.queries, tile.count, shared_, tile.block, tile.state);
    dots_.take(tile);
    for (int64_t i = 0; i < tile.count; ++i)
      score_expanded(*this, norm_, tile, i, dots_.query(tile, i, tile.state[i]));
  }

  // With p = e + a v and w the pair's weight, dq = w (q - c p) and dp = m (q - l p), where m = -w c, and l is
  // 1 or, where the clamp acts, c^2 <q, p>. Collecting the factors of q, v and e gives the lines below.
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    dots_.take(tile);
    const Matrix totals = totals_.zeros(2, block.padded());
    const Matrix v_grads = v_grad_buffer_.reserve(tile.count, block.padded() + kLanes);
    T *e_on_e = totals[0], *of_amounts = totals[1];
    for (int64_t i = 0; i < tile.count; ++i) {
      const T *q = tile.queries[i], *v = q + k_;
      const auto own = dots_.query(tile, i, tile.state[i]);
      Vec q_on_q{}, q_on_v{}, v_on_v{};
      for (int64_t c = 0; c < block.count; c += kLanes) {
        const auto p = own.pairs(c);
        const Vec w = far_weights(*this, norm_, tile, grads, i, c, p.expansion.size);
        const Vec m = -w * p.scale, ml = p.scale < 1 ? m * p.scale * p.scale * p.with_q : m;
        const Vec da = fma(m, own.qv, -ml * p.with_v);
        q_on_q += w;
        q_on_v = fma(m, p.amount, q_on_v);
        v_on_v = fma(-ml * p.amount, p.amount, v_on_v);
        store(e_on_e + c, load(e_on_e + c) - ml);
        store(of_amounts + c, load(of_amounts + c) + da);
        store(tile.state[i] + c, m);
        store(v_grads[i] + c, fma(-ml, p.amount, kDynamic ? Vec{} : -da));
      }
      add_scaled(grads.queries[i], lane_sum(q_on_q), q, k_);
      add_scaled(grads.queries[i], lane_sum(q_on_v), v, k_);
      add_scaled(grads.queries[i] + k_, lane_sum(q_on_v), q, k_);
      add_scaled(grads.queries[i] + k_, lane_sum(v_on_v), v, k_);
    }
    dot_tile_backward(tile, grads, 0, shared_, tile.state);
    direction_backward(tile, grads, v_grads);
    for (int64_t c = 0; grads.want_candidates && c < block.count; ++c) {
      add_scaled(grads.candidates[c], splat(e_on_e[c]), block.rows[c], shared_);
      if constexpr (kDynamic) {
        add_scaled(grads.candidates[c], splat(of_amounts[c]), block.rows[c] + d_, d_);
        add_scaled(grads.candidates[c] + d_, splat(of_amounts[c]), block.rows[c], d_);
      }
    }
  }

 private:
  // Neighbours that share a direction also share its product for the candidates' gradients.
  void direction_backward(const Tile& tile, TileGradients grads, Matrix g) {
    const bool want_candidates = std::exchange(grads.want_candidates, false);
    dot_tile_backward(tile, grads, k_, shared_, g);
    const Matrix directions = direction_buffer_.reserve(dots_.distinct.size(), shared_);
    for (int64_t i = 0, last = -1; i < tile.count; last = dots_.places[i++]) {
      const int64_t place = dots_.places[i];
      (place == last ? add_row : copy_row)(g[place], g[i], tile.block.count);
      if (place != last) copy_row(directions[place], tile.queries[i] + k_, shared_);
    }
    grads.want_queries = false, grads.want_candidates = want_candidates;
    dot_tile_backward({directions, std::ssize(dots_.distinct), tile.block, {}}, grads, 0, shared_, g);
  }

  // One candidate's projection, rounded as the fold's steps round it, so that a distance of zero is exact.
  struct OneProjection {
    const T *v, *e;
    T amount, scale;
    bool clamps;

    static KGE_INLINE Vec unclamped(T amount, Vec v, Vec e) {
      return kDynamic ? amount * v + e : fma(splat(amount), v, e);
    }
    template <class At>
    KGE_INLINE Vec unclamped(At at) const {
      return unclamped(amount, at.load(v), at.load(e));
    }
  };
  // TransD's a is the candidate's own.
  KGE_INLINE OneProjection project(const T* v, const T* e, Vec own_amount) const {
    OneProjection projected{v, e, (kDynamic ? own_amount : -dot(e, v, d_))[0], 1, false};
    if constexpr (kDynamic) {
      const T length =
          -norm_score<Vec>(L2{{}, false}, d_, [&](auto at) KGE_LAMBDA { return projected.unclamped(at); })[0];
      projected.clamps = !(length < 1);
      projected.scale = 1 / std::max<T>(length, 1);
    }
    return projected;
  }

  Buffer v_grad_buffer_, direction_buffer_, totals_;
};

}  // namespace kge::KGE_TARGET
