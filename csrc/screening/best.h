// The k best of a stream of scores.
#pragma once

#include <bit>
#include <functional>

#include "../simd/lanes.h"

namespace kge::KGE_TARGET {

// A score that is not NaN and its id, as one integer. The better one is the lesser, and no id comes twice.
using Entry = std::conditional_t<KGE_DOUBLE, __uint128_t, uint64_t>;
using Bits = std::make_unsigned_t<Int>;
constexpr Bits kNoId = std::numeric_limits<Bits>::max();

// Turns a score's bits into a number that falls as the score rises, and back.
KGE_INLINE Bits flipped(Bits bits) { return static_cast<Int>(bits) < 0 ? bits : bits ^ kNoId >> 1; }

// Adding zero makes the two zeros one.
KGE_INLINE Entry entry(T score, Bits id) {
  return Entry{flipped(std::bit_cast<Bits>(score + 0))} << 8 * sizeof(T) | id;
}
KGE_INLINE T score_of(Entry x) { return std::bit_cast<T>(flipped(x >> 8 * sizeof(T))); }
KGE_INLINE int64_t id_of(Entry x) {
  return static_cast<Bits>(x) == kNoId ? -1 : int64_t(static_cast<Bits>(x));
}

// Moves the entries that beat one of them to the front, that one next, and returns its place. Comparisons go
// either way at random, so unlike the standard library this does not branch on them.
inline Entry* partition(Entry* begin, Entry* end) {
  // The median of three that are scattered, since sorted stretches are common.
  uint64_t state = static_cast<uint64_t>(*begin) + (end - begin);
  const auto any = [&] {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return begin + static_cast<int64_t>(static_cast<__uint128_t>(state) * (end - begin) >> 64);
  };
  Entry *const a = any(), *const b = any(), *const c = any();
  std::swap(*((*a < *b) == (*b < *c) ? b : (*b < *a) == (*a < *c) ? a : c), *--end);
  const Entry pivot = *end;
  Entry* place = begin;
  for (Entry* at = begin; at < end; ++at) {
    const Entry x = *at;
    *at = *place;
    *place = x;
    place += x < pivot;
  }
  std::swap(*place, *end);
  return place;
}

// So few are sorted by counting the lesser ones of each.
constexpr int kFewEntries = 16;
inline void sort_few(Entry* begin, Entry* end) {
  Entry all[kFewEntries];
  for (int i = 0; i < kFewEntries; ++i) all[i] = i < end - begin ? begin[i] : ~Entry{0};
  int64_t places[kFewEntries] = {};
  for (const Entry* other = begin; other < end; ++other) {
    for (int i = 0; i < kFewEntries; ++i) places[i] += *other < all[i];
  }
  for (int i = 0; i < end - begin; ++i) begin[places[i]] = all[i];
}

// Puts the entries from `first` to `last` where a sort would, with all better ones before them.
inline void sort_between(Entry* begin, Entry* first, Entry* last, Entry* end) {
  while (begin < last && first < end) {
    if (end - begin <= kFewEntries) return sort_few(begin, end);
    Entry* const place = partition(begin, end);
    sort_between(begin, first, last, place);
    begin = place + 1;
  }
}

// Holds the k best entries offered so far, among up to 2 k in no order. It drops the worse half when it is
// full, which costs the same for each entry whatever k is.
class Best {
 public:
  Best(Entry* storage, int64_t k, T floor)
      : entries(storage), threshold(k ? entry(floor, kNoId) : 0), k_(k) {}

  KGE_INLINE void add(Entry x) {
    entries[size++] = x;
    if (size < 2 * k_) return;
    sort_between(entries, entries + k_ - 1, entries + k_, entries + size);
    size = k_;
    threshold = entries[k_ - 1];
  }

  // No lower score is added.
  KGE_INLINE T least() const { return k_ ? score_of(threshold) : kInfinity; }

  Entry* entries;
  int64_t size = 0;
  // Only better ones are added.
  Entry threshold;

 private:
  int64_t k_;
};

// The k-th largest value so far, from a heap with the least on top.
class KthLargest {
 public:
  KthLargest(T* storage, int64_t k) : value(k ? -kInfinity : kInfinity), heap_(storage), k_(k) {}

  KGE_INLINE void offer(T x) {
    if (!(x > value)) return;
    if (size_ < k_) {
      heap_[size_++] = x;
      std::push_heap(heap_, heap_ + size_, std::greater());
    } else {
      int64_t hole = 0;
      for (int64_t child = 1; child < k_; hole = child, child = 2 * child + 1) {
        child += child + 1 < k_ && heap_[child + 1] < heap_[child];
        if (heap_[child] >= x) break;
        heap_[hole] = heap_[child];
      }
      heap_[hole] = x;
    }
    if (size_ == k_) value = heap_[0];
  }

  T value;

 private:
  T* heap_;
  int64_t k_, size_ = 0;
};

}  // namespace kge::KGE_TARGET
