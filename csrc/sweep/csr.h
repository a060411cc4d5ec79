// The candidates that each query filters out, or counts as positive.
#pragma once

#include "../common/workers.h"
#include "../forms/form.h"

namespace kge::KGE_TARGET {

inline bool contains(Csr csr, int64_t b, int64_t id) {
  return csr.offsets &&
         std::binary_search(csr.indices + csr.offsets[2 * b], csr.indices + csr.offsets[2 * b + 1], id);
}

inline int64_t count_in(Csr csr, int64_t b, Range ids) {
  if (!csr.offsets) return 0;
  const int64_t *begin = csr.indices + csr.offsets[2 * b], *end = csr.indices + csr.offsets[2 * b + 1];
  return std::lower_bound(begin, end, ids.end) - std::lower_bound(begin, end, ids.begin);
}

// Walks all queries' ids in step with a worker's blocks.
class CsrCursors {
 public:
  CsrCursors(Csr csr, Range queries, int64_t first_candidate)
      : first_(queries.begin), cursors_(queries.size()) {
    for (int64_t b = queries.begin; csr.offsets && b < queries.end; ++b) {
      Cursor& cursor = cursors_[b - first_];
      cursor.end = csr.indices + csr.offsets[2 * b + 1];
      cursor.seek(std::lower_bound(csr.indices + csr.offsets[2 * b], cursor.end, first_candidate));
    }
  }

  // Calls f(position in the block) for query b's ids there.
  template <class F>
  KGE_INLINE void in_block(int64_t b, const Block& block, const F& f) {
    for (Cursor& cursor = cursors_[b - first_]; cursor.id < block.first + block.count;
         cursor.seek(cursor.at + 1)) {
      f(cursor.id - block.first);
    }
  }

 private:
  struct Cursor {
    // A copy of *at, since most blocks hold none of the ids and need not read them.
    int64_t id = INT64_MAX;
    const int64_t *at = nullptr, *end = nullptr;

    void seek(const int64_t* to) {
      at = to;
      id = at < end ? *at : INT64_MAX;
    }
  };
  int64_t first_;
  std::vector<Cursor> cursors_;
};

}  // namespace kge::KGE_TARGET
