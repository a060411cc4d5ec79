// Ids without their repeats.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels.h"

namespace kge {

// Writes the distinct ones of `count` ids below `limit` to `used`, in increasing order, and the place of each
// id among them to `places`. Returns their number.
inline int64_t find_distinct(Ids ids, int64_t count, int64_t limit, int64_t* used, int64_t* places) {
  if (count == 0) return 0;
  constexpr int64_t kRowsForEachId = 64;
  if (limit > kRowsForEachId * count) {
    // The time must not grow with the table.
    for (int64_t i = 0; i < count; ++i) used[i] = ids[i];
    std::sort(used, used + count);
    int64_t* const end = std::unique(used, used + count);
    for (int64_t i = 0; i < count; ++i) places[i] = std::lower_bound(used, end, ids[i]) - used;
    return end - used;
  }
  std::vector<int64_t> before(limit);
  for (int64_t i = 0; i < count; ++i) before[ids[i]] = 1;
  int64_t found = 0;
  for (int64_t& place : before) found += std::exchange(place, found);
  for (int64_t i = 0; i < count; ++i) used[places[i] = before[ids[i]]] = ids[i];
  return found;
}

}  // namespace kge
