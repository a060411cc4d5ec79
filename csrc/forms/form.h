// A form scores query rows against candidate rows: one pair at a time for the paired kernel, a tile at a
// time for the sweep. The calls are virtual, so code grows as forms plus skeletons, not as their product.
#pragma once

#include "../gemm.h"

namespace kge::KGE_TARGET {

// Candidates that fit in the second-level cache, both as rows and as panels (see `pack`). With candidates
// along the lanes, any number of queries fills the vectors, and no sum over d crosses lanes.
struct Block {
  int64_t first = 0, count = 0, width = 0;
  Matrix rows;
  T* panels = nullptr;
  // A bit for each panel whose rows are made only when `row` asks for one.
  mutable uint64_t unwritten = 0;
  // A streamed block may stay in bfloat16, with two numbers in each element here. Then `rows` is one spare
  // row.
  Matrix words = {};

  // Tiles have this many columns; those past `count` hold copies of the last candidate.
  int64_t padded() const { return round_up(count, kPanel); }
  // Element j of the candidates from c on, for c a multiple of kLanes.
  KGE_INLINE T* line(int64_t c, int64_t j) const {
    return panels + (c / kPanel * width + j) * kPanel + c % kPanel;
  }
  // For the few candidates that score_tile reads as rows.
  KGE_INLINE const T* row(int64_t c) const {
    if (words.data) return widen_words(c);
    if (unwritten >> c / kPanel & 1) write_rows(c / kPanel);
    return rows[c];
  }

  __attribute__((noinline)) const T* widen_words(int64_t c) const {
    read_row(rows.data, {words[c], 1, width, 0, Dtype::kBFloat16}, 0);
    return rows.data;
  }

  __attribute__((noinline)) void write_rows(int64_t panel) const {
    transpose({line(panel * kPanel, 0), kPanel}, width, kPanel, rows.from_row(panel * kPanel));
    unwritten &= ~(uint64_t{1} << panel);
  }
};

struct Tile {
  Matrix queries;
  int64_t count;  // of queries
  const Block& block;
  Matrix scores;
  // Optional room for what score_tile leaves behind: state_rows() padded rows for each query.
  Matrix state = {};
};

struct TileGradients {
  // Zero in the padding. A form may overwrite it.
  Matrix scores;
  // Added to. Both exist even where they are not wanted.
  Matrix queries, candidates;
  bool want_queries, want_candidates;
};

// Up to kMaxRun pairs of one candidate, each with the gradient of its score.
constexpr int kMaxRun = 32;
struct Run {
  struct Pair {
    uint32_t candidate, query;
    T g;
  };
  const Pair* pairs;
  int64_t count;
  const T *queries, *e;
  T *query_grads, *de;
  // Of the queries and their gradients.
  int64_t stride;

  KGE_INLINE const T* q(int64_t n) const { return queries + pairs[n].query * stride; }
  KGE_INLINE T* dq(int64_t n) const { return query_grads + pairs[n].query * stride; }
};

// What a form can estimate: nothing, its scores s, or s |s|.
enum class Estimated { kNothing, kScore, kSquare };

// Each thread has its own.
class Form {
 public:
  virtual ~Form() = default;

  virtual T score(const T* q, const T* e) = 0;
  // Adds g times the score's gradients to dq and de.
  virtual void backward(const T* q, const T* e, T g, T* dq, T* de) = 0;
  virtual void backward_run(const Run& run) {
    for (int64_t n = 0; n < run.count; ++n) backward(run.q(n), run.e, run.pairs[n].g, run.dq(n), run.de);
  }

  // Called once for a block, before its tiles.
  virtual void prepare(const Block&) {}
  virtual void score_tile(const Tile&) = 0;
  // Whether score_tile reads the block's rows, and not only its panels.
  virtual bool needs_rows() const { return true; }
  // Whether a tile may have no panels, and its candidates' gradients any row numbers. That is faster for one
  // query, but sums in another order.
  virtual bool takes_rows_alone() const { return false; }
  // Whether a single query's tile may have no panels and no `prepare`, and still gives the same bits.
  virtual bool streams() const { return false; }
  // A column of the queries, if neighbours that agree in it are likely to share work; else -1.
  virtual int64_t shared_column() const { return -1; }
  // Whether backward_tile reads the tile's scores and what `prepare` made.
  virtual bool needs_scores() const { return needs_own_scoring(); }
  // Whether it also reads what score_tile left behind, and so must come right after it.
  virtual bool needs_own_scoring() const { return false; }
  // Unless it can leave that in a tile's state, which takes so many rows for each query.
  virtual int64_t state_rows() const { return 0; }
  // Where scores and state were kept, a form that needs_scores() is offered a block without panels in place
  // of `prepare`. Returns whether that will do for backward_tile.
  virtual bool prepare_backward(const Block&) { return false; }
  virtual void backward_tile(const Tile& tile, const TileGradients& grads) {
    for (int64_t i = 0; i < tile.count; ++i) {
      for (int64_t c = 0; c < tile.block.count; ++c) {
        backward(tile.queries[i], tile.block.rows[c], grads.scores[i][c], grads.queries[i],
                 grads.candidates[c]);
      }
    }
  }

  // A form may have a cheaper way to the scores of score_tile, within a margin for each query; see screen.h.
  // A margin covers all rounding, with room for a few more steps. An estimate of NaN says nothing.
  virtual Estimated estimated() const { return Estimated::kNothing; }
  // Called after `prepare`.
  virtual void prepare_estimates(const Block&) {}
  virtual void estimate_tile(const Tile&, T* /*margins*/) {}

  virtual void set_weight_gradient(Matrix) {}
};

// Calls f(candidate) for the lanes in `bits`, of the vectors that start at candidate c.
template <class F>
KGE_INLINE void for_candidates(uint64_t bits, int64_t c, int64_t count, const F& f) {
  for (; bits; bits &= bits - 1) {
    if (const int64_t candidate = c + __builtin_ctzll(bits); candidate < count) f(candidate);
  }
}

// Calls add(j, line) for the first lines of the candidates from c on, as `Block::line` would give them. They
// are transposed in registers, since one query would not repay storing them.
template <class F>
KGE_INLINE void stream_lines(const Block& block, int64_t c, int64_t depth, const F& add) {
  const auto transposed = [&](Matrix rows, int64_t columns, const auto& put) KGE_LAMBDA {
    rows_to_lanes(rows, block.count - c, columns, put, expect_rows<3>(rows, kLanes));
  };
  if (KGE_DOUBLE || !block.words.data) return transposed(block.rows.from_row(c), depth, add);
  transposed(block.words.from_row(c), depth / 2, [&](int64_t j, Vec both) KGE_LAMBDA {
    add(2 * j, (Vec)((Mask)both << 16));
    add(2 * j + 1, (Vec)((Mask)both & ~0xffff));
  });
}

// out[i][c] = <queries[i], elements [0, depth) of candidate c>
inline void dot_tile(Matrix queries, int64_t count, int64_t depth, const Block& block, Matrix out) {
  for (int64_t c = 0; c < block.count; c += kPanel) {
    for (int64_t i = 0; i < count; i += kTileRows) {
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, count - i), [&](auto M) KGE_LAMBDA {
        gemm_tile<M, kTileVectors, false>(depth, {queries.from_row(i)}, {block.line(c, 0), kPanel},
                                          out.from_row(i).from_column(c), kLanes, Write::kAssign);
      });
    }
  }
}

// The same from the block's rows. Lanes run along d, and each register tile's sums become one vector.
inline void dot_rows(Matrix queries, int64_t count, int64_t depth, const Block& block, Matrix out) {
  constexpr int M = std::min(4, kLanes), N = kLanes / M;
  for (int64_t c = 0; c < round_up(block.count, kLanes); c += N) {
    const T *e[N], *q[M];
    unroll<N>([&](auto n) KGE_LAMBDA { e[n] = block.rows[std::min(c + n, block.count - 1)]; });
    for (int64_t i = 0; i < count; i += M) {
      unroll<M>([&](auto m) KGE_LAMBDA { q[m] = queries[std::min(i + m, count - 1)]; });
      Vec sums[kLanes] = {};
      along(depth, [&](auto at) KGE_LAMBDA {
        unroll<kLanes>([&](auto k)
                           KGE_LAMBDA { sums[k] = fma(at.load(q[k / N]), at.load(e[k % N]), sums[k]); });
      });
      T dots[kLanes];
      store(dots, lane_sums(sums));
      unroll<M>([&](auto m) KGE_LAMBDA {
        if (i + m < count) std::memcpy(out[i + m] + c, dots + m * N, N * sizeof(T));
      });
    }
  }
}

// Its gradients, for the query elements from `column` on and the gradient g of the dots. Their lanes run
// along d, but the few columns that would leave most of a vector empty are made transposed.
inline void dot_tile_backward(const Tile& tile, const TileGradients& grads, int64_t column, int64_t depth,
                              Matrix g) {
  const Block& block = tile.block;
  const int64_t few = tile.count >= 4 * kTileRows && depth % kLanes <= kLanes / 2 ? depth % kLanes : 0,
                most = depth - few;
  Buffer buffer;
  const Matrix lines = buffer.reserve(2 * few, std::max(tile.count, block.count)), sums = lines.from_row(few);
  const auto add_sums = [&](Matrix to, int64_t count) {
    for (int64_t i = 0; few && i < count; ++i) {
      T* row = to[i] + most;
      for (int64_t j = 0; j < few; ++j) row[j] += sums.data[j * sums.stride + i];
    }
  };
  if (grads.want_candidates) {
    const Matrix queries = tile.queries.from_column(column);
    gemm(block.count, most, tile.count, transposed(g), queries, grads.candidates, Write::kAdd);
    if (few)
      gemm(few, block.count, tile.count, transposed(queries.from_column(most)), g, sums, Write::kAssign);
    add_sums(grads.candidates, block.count);
  }
  if (grads.want_queries) {
    const Matrix to = grads.queries.from_column(column);
    gemm(tile.count, most, block.count, {g}, block.rows, to, Write::kAdd);
    transpose(block.rows.from_column(most), block.count, few, lines);
    if (few) dot_rows(lines, few, block.count, {0, tile.count, block.count, g}, sums);
    add_sums(to, tile.count);
  }
}

// out[c] = sum over j < depth of e[j] e[offset + j], for each row e of a block. Lanes run along d: one long
// sum for each lane would round too coarsely to tell on which side of TransD's clamp a length lies.
inline T* candidate_dots(const Block& block, int64_t depth, int64_t offset, Buffer& buffer) {
  T* out = buffer.reserve(block.padded());
  for (int64_t c = 0; c < block.count; ++c) out[c] = dot(block.rows[c], block.rows[c] + offset, depth)[0];
  std::fill(out + block.count, out + block.padded(), out[block.count - 1]);
  return out;
}

}  // namespace kge::KGE_TARGET
