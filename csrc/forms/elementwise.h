// The tiles of forms that sum one term for each of d positions. A Term gives the mathematics:
//
//   X                               Vec or Complex
//   kQueryParts, kCandidateParts    how many vectors of d elements a row holds, one after another
//   kRows, kVectors                 a tile that fits in registers
//   Sum, add(sum, q, e)             takes in one position's parts; a Sum{} is empty
//   add_otherwise(sum, q, e)        optional: the same bits from other units, for half of a tile
//   kTidyEvery                      optional: after this many positions, a tile calls sum.tidied()
//   total(sum), finish(total)       the score
//   weight(g, score)                what backward needs of a pair
//   backward(q, e, weight, score, dq, de)   adds one position's gradients
#pragma once

#include "../common/workers.h"
#include "../simd/norms.h"
#include "runs.h"

namespace kge::KGE_TARGET {

// A row's Parts at position j, where real(i) gives its i-th real as a vector.
template <class X, int Parts, class F>
KGE_INLINE std::array<X, Parts> position(int64_t j, int64_t reals, const F& real) {
  std::array<X, Parts> result;
  unroll<Parts>([&](auto p) KGE_LAMBDA {
    if constexpr (kReals<X> == 1) {
      result[p] = real(p * reals + j);
    } else {
      result[p] = {real(p * reals + j), real(p * reals + j + 1)};
    }
  });
  return result;
}

template <bool kOtherwise, class Term, class... Args>
KGE_INLINE auto add_term(const Term& term, const Args&... args) {
  if constexpr (kOtherwise && requires { term.add_otherwise(args...); }) {
    return term.add_otherwise(args...);
  } else {
    return term.add(args...);
  }
}

// M queries from i on, against kVectors vectors of candidates from c on.
template <int M, class Term>
__attribute__((noinline)) void score_registers(Term term, int64_t reals, const Tile& tile, int64_t i,
                                               int64_t c) {
  using X = typename Term::X;
  constexpr int N = Term::kVectors;
  const T *lines = tile.block.line(c, 0), *rows[M];
  unroll<M>([&](auto m) KGE_LAMBDA { rows[m] = tile.queries[i + m]; });
  // Initialised one by one, since a loop would keep them in memory.
  auto sums = []<int... I>(std::integer_sequence<int, I...>) KGE_LAMBDA {
    return std::array{(void(I), typename Term::Sum{})...};
  }(std::make_integer_sequence<int, M * N>());
  const auto add = [&](int64_t j) KGE_LAMBDA {
    std::array<X, Term::kCandidateParts> e[N];
    unroll<N>([&](auto n) KGE_LAMBDA {
      e[n] = position<X, Term::kCandidateParts>(
          j, reals, [&](int64_t k) KGE_LAMBDA { return load(lines + k * kPanel + n * kLanes); });
    });
    unroll<M>([&](auto m) KGE_LAMBDA {
      const auto q =
          position<X, Term::kQueryParts>(j, reals, [&](int64_t k) KGE_LAMBDA { return splat(rows[m][k]); });
      unroll<N>([&](auto n)
                    KGE_LAMBDA { sums[m * N + n] = add_term<n % 2>(term, sums[m * N + n], q, e[n]); });
    });
  };
  if constexpr (requires { Term::kTidyEvery; }) {
    for (int64_t j = 0; j < reals;) {
      for (const int64_t end = std::min(reals, j + Term::kTidyEvery); j < end; ++j) add(j);
      unroll<M * N>([&](auto k) KGE_LAMBDA { sums[k] = sums[k].tidied(); });
    }
  } else {
    for (int64_t j = 0; j < reals; j += kReals<X>) add(j);
  }
  unroll<M>([&](auto m) KGE_LAMBDA {
    T* out = tile.scores[i + m] + c;
    unroll<N>([&](auto n) KGE_LAMBDA { store(out + n * kLanes, term.finish(term.total(sums[m * N + n]))); });
  });
}

template <class Term>
void score_terms(const Term& term, int64_t reals, const Tile& tile) {
  for (int64_t c = 0; c < tile.block.count; c += Term::kVectors * kLanes) {
    for (int64_t i = 0; i < tile.count; i += Term::kRows) {
      with_constant<Term::kRows>(std::min<int64_t>(Term::kRows, tile.count - i),
                                 [&](auto M) KGE_LAMBDA { score_registers<M>(term, reals, tile, i, c); });
    }
  }
}

template <class Term>
class Elementwise : public Form {
 protected:
  using X = typename Term::X;
  using Sum = typename Term::Sum;
  using Query = std::array<X, Term::kQueryParts>;
  using Candidate = std::array<X, Term::kCandidateParts>;

 public:
  // Each part has `reals` reals.
  Elementwise(Term term, int64_t reals) : term_(term), reals_(reals) {}

  T score(const T* q, const T* e) override {
    const auto add = [&](const Sum& sum, auto at) KGE_LAMBDA {
      return at.keep(term_.add(sum, parts<Query>(at, q), parts<Candidate>(at, e)), sum);
    };
    // Terms of few instructions would wait for their sum.
    if constexpr (std::is_base_of_v<Summed, Term> && kReals<X> == 1 && Term::kRows > 1) {
      return term_.finish(sum_along(reals_, add))[0];
    } else {
      Sum sum{};
      along<X>(reals_, [&](auto at) KGE_LAMBDA { sum = add(sum, at); });
      const auto merge = [](Vec a, Vec b) KGE_LAMBDA { return Term::merge(a, b); };
      return term_.finish(across_lanes(term_.total(sum), merge))[0];
    }
  }

  void backward(const T* q, const T* e, T g, T* dq, T* de) override {
    const Vec own = splat(Term::kNeedsScores ? Elementwise::score(q, e) : 0);
    const Vec weight = term_.weight(splat(g), own);
    along<X>(reals_, [&](auto at) KGE_LAMBDA {
      Query query_grad = parts<Query>(at, dq);
      Candidate candidate_grad = parts<Candidate>(at, de);
      term_.backward(parts<Query>(at, q), parts<Candidate>(at, e), weight, own, query_grad, candidate_grad);
      put(at, dq, query_grad);
      put(at, de, candidate_grad);
    });
  }

  void backward_run(const PairRun& run) override {
    // Terms of many instructions do not wait for memory.
    if constexpr (Term::kRows == 1) {
      Form::backward_run(run);
    } else {
      T scores[kMaxPairRun], weights[kMaxPairRun];
      for (int64_t n = 0; n < run.count; ++n)
        scores[n] = Term::kNeedsScores ? Elementwise::score(run.q(n), run.e) : 0;
      for (int64_t n = 0; n < run.count; ++n)
        weights[n] = term_.weight(splat(run.pairs[n].g), splat(scores[n]))[0];
      spread_run<X, Term::kQueryParts, Term::kCandidateParts>(
          run, reals_, [&, term = term_](int64_t n) KGE_LAMBDA {
            return [term, weight = splat(weights[n]), own = splat(scores[n])](
                       const Query& q, const Candidate& e, Query& dq, Candidate& de)
                       KGE_LAMBDA { term.backward(q, e, weight, own, dq, de); };
          });
    }
  }

  void score_tile(const Tile& tile) override { score_terms(term_, reals_, tile); }

  TileTraits traits() const override { return {.backward_reads_scores = Term::kNeedsScores}; }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    for (int64_t i = 0; i < tile.count; ++i) {
      along(block.count, [&](auto at) KGE_LAMBDA {
        const Vec own = Term::kNeedsScores ? at.load(tile.scores[i]) : Vec{};
        at.store(grads.scores[i], term_.weight(at.load(grads.scores[i]), own));
      });
    }
    for (int part = 0, parts = ceil_div(tile.count, kStripQueries); part < parts; ++part) {
      const Range own = share(tile.count, part, parts);
      along<X>(reals_, [&](auto at) KGE_LAMBDA { backward_strip(tile, grads, own, at); });
    }
  }

 protected:
  template <class Parts, class At>
  KGE_INLINE Parts parts(At at, const T* row) const {
    Parts result;
    unroll<std::tuple_size_v<Parts>>([&](auto p) KGE_LAMBDA { result[p] = at.load(row + p * reals_); });
    return result;
  }

  template <class Parts, class At>
  KGE_INLINE void put(At at, T* row, const Parts& values) const {
    unroll<std::tuple_size_v<Parts>>([&](auto p) KGE_LAMBDA { at.store(row + p * reals_, values[p]); });
  }

  const Term term_;
  const int64_t reals_;

 private:
  // So many queries' strips and gradients fill half the first-level cache, and so many candidates' the
  // registers.
  static constexpr int64_t kStripQueries = std::min<int64_t>(48, (12 << 10) / sizeof(Query));
  static constexpr int kAtOnce =
      Term::kRows == 1 ? 1 : std::max<int>(1, kRegisters / 4 * sizeof(Vec) / sizeof(Candidate));

  // Gradients are rows, so here the lanes run along d: one strip of some queries passes all candidates.
  template <class At>
  __attribute__((noinline)) void backward_strip(const Tile& tile, const TileGradients& grads, Range own,
                                                const At at) const {
    const Term term = term_;
    const int64_t count = own.size(), weight_stride = grads.scores.stride,
                  score_stride = Term::kNeedsScores ? tile.scores.stride : 0;
    Query queries[kStripQueries], query_grads[kStripQueries];
    for (int64_t i = 0; i < count; ++i) {
      queries[i] = parts<Query>(at, tile.queries[own.begin + i]);
      query_grads[i] = {};
    }
    const auto add = [&](T* row, const auto& values) KGE_LAMBDA {
      unroll<std::tuple_size_v<std::decay_t<decltype(values)>>>(
          [&](auto p) KGE_LAMBDA { at.add(row + p * reals_, values[p]); });
    };
    const auto meet = [&](auto N, int64_t c) KGE_LAMBDA {
      Candidate e[N], de[N] = {};
      unroll<N>([&](auto n) KGE_LAMBDA { e[n] = parts<Candidate>(at, tile.block.rows[c + n]); });
      const T *weights = grads.scores[own.begin] + c,
              *scores = Term::kNeedsScores ? tile.scores[own.begin] + c : weights;
      for (int64_t i = 0; i < count; ++i, weights += weight_stride, scores += score_stride) {
        const auto q = queries[i];
        Query dq{};
        unroll<N>([&](auto n) KGE_LAMBDA {
          term.backward(q, e[n], splat(weights[n]), Term::kNeedsScores ? splat(scores[n]) : Vec{}, dq, de[n]);
        });
        unroll<Term::kQueryParts>([&](auto p) KGE_LAMBDA { query_grads[i][p] = query_grads[i][p] + dq[p]; });
      }
      unroll<N>([&](auto n) KGE_LAMBDA { add(grads.candidates[c + n], de[n]); });
    };
    int64_t c = 0;
    for (; c + kAtOnce <= tile.block.count; c += kAtOnce) meet(std::integral_constant<int, kAtOnce>(), c);
    for (; kAtOnce > 1 && c < tile.block.count; ++c) meet(std::integral_constant<int, 1>(), c);
    for (int64_t i = 0; i < count; ++i) add(grads.queries[own.begin + i], query_grads[i]);
  }
};

}  // namespace kge::KGE_TARGET
