// The sorted set of candidates that each query filters out, or counts as positive.
#pragma once

#include "forms/form.h"
#include "workers.h"

namespace kge::KGE_TARGET {

inline bool contains(Sets sets, int64_t b, int64_t id) {
  return sets.spans &&
         std::binary_search(sets.members + sets.spans[2 * b], sets.members + sets.spans[2 * b + 1], id);
}

inline int64_t count_in(Sets sets, int64_t b, Range ids) {
  if (!sets.spans) return 0;
  const int64_t *begin = sets.members + sets.spans[2 * b], *end = sets.members + sets.spans[2 * b + 1];
  return std::lower_bound(begin, end, ids.end) - std::lower_bound(begin, end, ids.begin);
}

// Walks all queries' sets in step with a worker's blocks.
class SetCursors {
 public:
  SetCursors(Sets sets, Range queries, int64_t first_candidate)
      : first_(queries.begin), cursors_(queries.size()) {
    for (int64_t b = queries.begin; sets.spans && b < queries.end; ++b) {
      Cursor& cursor = cursors_[b - first_];
      cursor.end = sets.members + sets.spans[2 * b + 1];
      cursor.seek(std::lower_bound(sets.members + sets.spans[2 * b], cursor.end, first_candidate));
    }
  }

  // Calls f(position in the block) for the members of query b's set there.
  template <class F>
  KGE_INLINE void in_block(int64_t b, const Block& block, const F& f) {
    for (Cursor& cursor = cursors_[b - first_]; cursor.id < block.first + block.count;
         cursor.seek(cursor.at + 1)) {
      f(cursor.id - block.first);
    }
  }

 private:
  struct Cursor {
    // A copy of *at, since most blocks hold no member and need not touch the set.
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
