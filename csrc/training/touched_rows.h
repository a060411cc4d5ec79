// Changing the rows that ids name, in place and each just once.
#pragma once

#include <numeric>

#include "../common/workers.h"

namespace kge::KGE_TARGET {

struct Touch {
  int64_t row, position;
};

// A worker's own rows among the ids, in order of row and then of position.
inline std::vector<Touch> sorted_touches(Ids ids, int64_t count, int64_t rows, int worker, int workers) {
  std::vector<Touch> touches, spare;
  touches.reserve(count / workers + count / 16);
  for (int64_t i = 0; i < count; ++i) {
    if (owner(ids[i], workers) == worker) touches.push_back({ids[i], i});
  }
  if (std::ranges::is_sorted(touches, {}, &Touch::row)) return touches;
  constexpr int kBits = 11, kDigits = 1 << kBits;
  spare.resize(touches.size());
  for (int shift = 0; (rows - 1) >> shift; shift += kBits) {
    int64_t starts[kDigits + 1] = {};
    for (const Touch& touch : touches) ++starts[(touch.row >> shift & (kDigits - 1)) + 1];
    std::partial_sum(starts, starts + kDigits, starts);
    for (const Touch& touch : touches) spare[starts[touch.row >> shift & (kDigits - 1)]++] = touch;
    touches.swap(spare);
  }
  return touches;
}

#if !KGE_DOUBLE
// To the nearest; ties go to the even one.
KGE_INLINE Packed16 narrow(Vec v, Dtype dtype) {
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  const Bits bits = (Bits)v, size = (Bits)abs(v);
  if (dtype == Dtype::kBFloat16)
    return __builtin_convertvector((v != v ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16,
                                   Packed16);
  // Beside 0.5, the last place is that of a subnormal float16. A normal one's exponent is 112 less.
  const Bits subnormal = (Bits)(abs(v) + 0.5f) - (Bits)splat(0.5f);
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits other = v != v ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits magnitude = abs(v) < 0x1p-14f ? subnormal : abs(v) < 0x1p16f ? normal : other;
  return __builtin_convertvector(magnitude | (bits >> 16 & 0x8000), Packed16);
}
#endif

// Calls change(values) on a row in the compute type.
template <class F>
KGE_INLINE void change_row(const Table& table, int64_t row, T* scratch, const F& change) {
  T* values = const_cast<T*>(view_row(table, row, scratch));
  change(values);
#if !KGE_DOUBLE
  if (is_native(table)) return;
  along(table.width, [&](auto at) KGE_LAMBDA {
    const Packed16 packed = narrow(at.load(values), table.dtype);
    std::memcpy(const_cast<char*>(address(table, row)) + 2 * at.at, &packed, 2 * at.count);
  });
#endif
}

// For each distinct row, calls visit(its touches, their number, two rows of scratch), and expect(touch) well
// ahead. Without ids, the rows are the first `count`.
template <class Expect, class Visit>
KGE_INLINE void each_touched_row(const Table& table, Ids ids, int64_t count, const Expect& expect,
                                 const Visit& visit) {
  const int workers = workers_for(count, kTrafficCost * count * table.width);
  in_parallel(workers, [&](int worker) {
    Buffer buffer;
    const Matrix scratch = buffer.reserve(2, table.width);
    const std::vector<Touch> touches = sorted_touches(ids, ids.data ? count : 0, table.rows, worker, workers);
    const Range own = ids.data ? Range{0, std::ssize(touches)} : share(count, worker, workers);
    for (int64_t n = own.begin, end; n < own.end; n = end) {
      const Touch whole{n, n};
      end = n + 1;
      while (ids.data && end < own.end && touches[end].row == touches[n].row) ++end;
      for (int64_t i = n; ids.data && i < std::min(end, own.end - kLookAhead); ++i) {
        prefetch(table, touches[i + kLookAhead].row);
        expect(touches[i + kLookAhead]);
      }
      visit(ids.data ? &touches[n] : &whole, end - n, scratch);
    }
  });
}

}  // namespace kge::KGE_TARGET
