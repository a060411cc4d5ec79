// A form scores query rows against candidate rows: a pair at a time for the paired kernel, and a tile at a
// time for the sweep. The calls are virtual, so code grows as forms plus kernels, not as their product.
#pragma once

#include "../matmul/gemm.h"

namespace kge::KGE_TARGET {

// Candidates that fit in the second-level cache, both as rows and as panels (see `pack`). With candidates
// along the lanes, any number of queries fills the vectors, and no sum over d crosses lanes.
struct Block {
  int64_t first = 0, count = 0, width = 0;
  Matrix rows;
  T* panels = nullptr;
  // Differs from that of every block that its loader held before.
  int64_t version = 0;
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

// For what a form derives from a block once, and keeps for the next tiles.
class BlockWatch {
 public:
  bool is_new(const Block& block) { return std::exchange(version_, block.version) != block.version; }

 private:
  int64_t version_ = -1;
};

struct Tile {
  Matrix queries;
  int64_t count;  // of queries
  const Block& block;
  Matrix scores;
  // What score_tile leaves for backward_tile: TileTraits::state_rows more such rows for each query.
  Matrix state = {};
};

struct TileGradients {
  // Zero in the padding. A form may overwrite it.
  Matrix scores;
  // Added to. Both exist even where they are not wanted.
  Matrix queries, candidates;
  bool want_queries, want_candidates;
};

// Up to kMaxPairRun pairs of one candidate, each with the gradient of its score.
constexpr int kMaxPairRun = 32;
struct PairRun {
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

// Forms hold scratch memory, so each thread has its own.
class PairForm {
 public:
  virtual ~PairForm() = default;

  virtual T score(const T* q, const T* e) = 0;
  // Adds g times the score's gradients to dq and de.
  virtual void backward(const T* q, const T* e, T g, T* dq, T* de) = 0;
  virtual void backward_run(const PairRun& run) {
    for (int64_t n = 0; n < run.count; ++n) backward(run.q(n), run.e, run.pairs[n].g, run.dq(n), run.de);
  }
};

struct TileTraits {
  // Whether score_tile reads the block's rows, and not only its panels.
  bool reads_rows = true;
  // Whether a single query's block may have no panels, and still gives the same bits.
  bool streams = false;
  // Whether any block may have no panels, and its gradients any row numbers. That is faster for one query,
  // but sums in another order.
  bool takes_rows_alone = false;
  // A column of the queries, if neighbours that agree in it are likely to share work; else -1.
  int64_t shared_column = -1;
  bool backward_reads_scores = false;
  int64_t state_rows = 0;

  bool backward_reads_results() const { return backward_reads_scores || state_rows; }
};

class TileForm {
 public:
  virtual ~TileForm() = default;

  virtual TileTraits traits() const { return {}; }
  // Writes the tile's scores and state.
  virtual void score_tile(const Tile&) = 0;
  // Reads the block's rows, and what the traits name of the tile's scores and state. It needs no panels.
  virtual void backward_tile(const Tile&, const TileGradients&) = 0;
};

// Most forms are both, since their tiles fall back on single pairs.
class Form : public PairForm, public TileForm {
 public:
  void backward_tile(const Tile& tile, const TileGradients& grads) override {
    for (int64_t i = 0; i < tile.count; ++i) {
      for (int64_t c = 0; c < tile.block.count; ++c) {
        backward(tile.queries[i], tile.block.rows[c], grads.scores[i][c], grads.queries[i],
                 grads.candidates[c]);
      }
    }
  }
};

// Calls f(candidate) for the lanes in `bits`, of the vectors that start at candidate c.
template <class F>
KGE_INLINE void for_candidates(uint64_t bits, int64_t c, int64_t count, const F& f) {
  for (; bits; bits &= bits - 1) {
    if (const int64_t candidate = c + __builtin_ctzll(bits); candidate < count) f(candidate);
  }
}

}  // namespace kge::KGE_TARGET
