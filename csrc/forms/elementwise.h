// The tiles of forms that sum one term for each of d positions. A Term gives the mathematics:
//
//   X                               Vec or Complex
//   kQueryParts, kCandidateParts    how many vectors of d elements a row holds, one after another
//   kRows, kVectors                 a tile that fits in registers
//   Sum, add(sum, q, e)             takes in one position's parts; a Sum{} is empty
//   kTidyEvery                      optional: after this many positions, a tile calls sum.tidied()
//   total(sum), finish(total)       the score
//   weight(g, score)                what backward needs of a pair
//   backward(q, e, weight, score, dq, de)   adds one position's gradients
#pragma once

#include "../norms.h"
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
      unroll<N>([&](auto n) KGE_LAMBDA { sums[m * N + n] = term.add(sums[m * N + n], q, e[n]); });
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
    tile.block.upcoming.fetch();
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

  void backward_run(const Run& run) override {
    // Terms of many instructions do not wait for memory.
    if constexpr (Term::kRows == 1) {
      Form::backward_run(run);
    } else {
      T scores[kMaxRun], weights[kMaxRun];
      for (int64_t n = 0; n < run.count; ++n) {
        scores[n] = Term::kNeedsScores ? Elementwise::score(run.q(n), run.e) : 0;
        weights[n] = term_.weight(splat(run.pairs[n].g), splat(scores[n]))[0];
      }
      spread_run<X, Term::kQueryParts, Term::kCandidateParts>(
          run, reals_, [&, term = term_](int64_t n) KGE_LAMBDA {
            return [term, weight = splat(weights[n]), own = splat(scores[n])](
                       const Query& q, const Candidate& e, Query& dq, Candidate& de)
                       KGE_LAMBDA { term.backward(q, e, weight, own, dq, de); };
          });
    }
  }

  void score_tile(const Tile& tile) override { score_terms(term_, reals_, tile); }

  bool needs_scores() const override { return Term::kNeedsScores; }

  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    const Block& block = tile.block;
    for (int64_t i = 0; i < tile.count; ++i) {
      along(block.count, [&](auto at) KGE_LAMBDA {
        const Vec own = Term::kNeedsScores ? at.load(tile.scores[i]) : Vec{};
        at.store(grads.scores[i], term_.weight(at.load(grads.scores[i]), own));
      });
    }
    constexpr int kAtOnce =
        std::max<int>(1, kRegisters / 4 * sizeof(Vec) / sizeof(Candidate) / Term::kQueryParts);
    int64_t c = 0;
    for (; c + kAtOnce <= block.count; c += kAtOnce) backward_registers<kAtOnce>(tile, grads, c);
    for (; c < block.count; ++c) backward_registers<1>(tile, grads, c);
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
  // Gradients are rows, so here the lanes run along d: N candidates stay in registers while the queries pass.
  template <int N>
  __attribute__((noinline)) void backward_registers(const Tile& tile, const TileGradients& grads,
                                                    int64_t c) const {
    const Term term = term_;
    const int64_t reals = reals_, count = tile.count, stride = tile.queries.stride,
                  grad_stride = grads.queries.stride;
    const int64_t weight_stride = grads.scores.stride, score_stride = tile.scores.stride;
    along<X>(reals_, [&](auto at) KGE_LAMBDA {
      Candidate e[N], de[N] = {};
      unroll<N>([&](auto n) KGE_LAMBDA { e[n] = parts<Candidate>(at, tile.block.rows[c + n]); });
      const T *row = tile.queries.data, *weights = grads.scores.data + c, *scores = tile.scores.data;
      T* grad_row = grads.queries.data;
      for (int64_t i = 0; i < count; ++i, row += stride, grad_row += grad_stride, weights += weight_stride) {
        const Query q = parts<Query>(at, row);
        Query dq{};
        unroll<N>([&](auto n) KGE_LAMBDA {
          const Vec own = Term::kNeedsScores ? splat(scores[i * score_stride + c + n]) : Vec{};
          term.backward(q, e[n], splat(weights[n]), own, dq, de[n]);
        });
        unroll<Term::kQueryParts>([&](auto p) KGE_LAMBDA { at.add(grad_row + p * reals, dq[p]); });
      }
      unroll<N>([&](auto n) KGE_LAMBDA {
        unroll<Term::kCandidateParts>(
            [&](auto p) KGE_LAMBDA { at.add(grads.candidates[c + n] + p * reals_, de[n][p]); });
      });
    });
  }
};

}  // namespace kge::KGE_TARGET
