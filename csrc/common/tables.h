// Rows of tables in the compute type, and scratch memory.
#pragma once

#include <memory>

#include "../kernels.h"
#include "../simd/lanes.h"

namespace kge::KGE_TARGET {

constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;
  // Optional row numbers.
  Ids rows = {};

  KGE_INLINE T* operator[](int64_t i) const { return data + rows[i] * stride; }
  KGE_INLINE Matrix from_row(int64_t i) const {
    return rows.data ? Matrix{data, stride, {rows.data + i}} : Matrix{data + i * stride, stride};
  }
  KGE_INLINE Matrix from_column(int64_t j) const { return {data + j, stride, rows}; }
};

inline Matrix matrix(const Table& table) { return {static_cast<T*>(table.data), table.stride}; }

inline Table as_table(Matrix m, int64_t rows, int64_t width) {
  return {m.data, rows, width, m.stride, KGE_DOUBLE ? Dtype::kFloat64 : Dtype::kFloat32};
}

// Aligned, uninitialised memory that grows on demand, and then forgets its contents.
class Buffer {
 public:
  T* reserve(int64_t size) {
    if (size > size_) {
      // glibc seldom reuses what its aligned allocation has freed, so each thread's heap would grow.
      memory_.reset(new char[size * sizeof(T) + kCacheLine - 1]);
      data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kCacheLine));
      size_ = size;
      ask_for_huge_pages(data_, size * sizeof(T));
    }
    return data_;
  }
  Matrix reserve(int64_t rows, int64_t width) {
    const int64_t stride = round_up(width, kLanes);
    return {reserve(rows * stride), stride};
  }
  Table table(int64_t rows, int64_t width) { return as_table(reserve(rows, width), rows, width); }
  Matrix zeros(int64_t rows, int64_t width) {
    const Matrix result = reserve(rows, width);
    std::fill_n(result.data, rows * result.stride, T{0});
    return result;
  }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_ = nullptr;
  int64_t size_ = 0;
};

// The distance between rows of `width` in scratch memory: whole vectors, and spread over the cache's sets.
inline int64_t spread(int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  return (ceil_div(width, kLine) | 1) * kLine;
}

inline bool is_native(const Table& table) { return table.dtype == Dtype::kFloat32 || KGE_DOUBLE; }

inline int64_t element_bytes(const Table& table) { return is_native(table) ? sizeof(T) : 2; }

inline const char* address(const Table& table, int64_t row) {
  return static_cast<const char*>(table.data) + row * table.stride * element_bytes(table);
}

// Gathered rows go through each stage of a kernel a few at a time. That spreads the cost of finding out what
// to do, and lets the processor wait for several rows at once.
constexpr int kMaxFew = 16;

struct Few {
  int64_t numbers[kMaxFew];
  int count = 0;
};

// How many gathered rows ahead to ask for.
constexpr int64_t kLookAhead = 6;

// Asks for the start of a row that is needed soon; the hardware follows on from there. The last, masked
// vector of a row waits for all the lines that it spans.
KGE_INLINE void prefetch(const Table& table, int64_t row) {
  constexpr int64_t kStaysCached = 3 << 16;
  if (table.rows * table.width <= kStaysCached) return;
  const int64_t bytes = std::min<int64_t>(round_up(table.width, kLanes) * element_bytes(table), 2048);
  const uintptr_t start = reinterpret_cast<uintptr_t>(address(table, row));
  for (uintptr_t at = start & -kCacheLine; at < start + bytes; at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
}

// For a list that is read in order, but was written by another core, whose cache is slow to reach.
template <class Element>
KGE_INLINE void prefetch_list(const Element* list, int64_t at) {
  if (list) __builtin_prefetch(reinterpret_cast<const char*>(list + at) + 8 * kCacheLine);
}

KGE_INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t at = 0; at < width; at += kCacheLine / sizeof(T)) __builtin_prefetch(row + at);
  __builtin_prefetch(row + width);
}

// For a row that is about to be overwritten, and that another core may hold in its cache.
KGE_INLINE void claim_row(const T* row, int64_t width) {
  for (int64_t at = 0; at < width; at += kCacheLine / sizeof(T)) {
#if defined(__AVX2__)
    asm volatile("prefetchw %0" : : "m"(row[at]));
#else
    __builtin_prefetch(row + at, 1);
#endif
  }
}

#if !KGE_DOUBLE
typedef uint16_t Packed16 __attribute__((vector_size(kVectorBytes / 2)));

template <Dtype kDtype>
KGE_INLINE Vec widen(Packed16 packed) {
#if defined(__AVX512F__)
  if (kDtype == Dtype::kFloat16) return _mm512_cvtph_ps((__m256i)packed);
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)packed), 16);
#elif defined(__AVX2__)
  if (kDtype == Dtype::kFloat16) return _mm256_cvtph_ps((__m128i)packed);
  return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)packed), 16);
#else
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  const Bits bits = __builtin_convertvector(packed, Bits);
  if (kDtype == Dtype::kBFloat16) return (Vec)(bits << 16);
  // In place as a float32, the exponent is 112 too small; the product also normalises subnormals.
  const Bits moved = (bits & 0x7fff) << 13;
  const Bits magnitude = (bits & 0x7c00) == 0x7c00 ? moved | 0x7f800000 : (Bits)((Vec)moved * 0x1p112f);
  return (Vec)(magnitude | (bits & 0x8000) << 16);
#endif
}

template <Dtype kDtype>
void widen_row(T* to, const char* from, int64_t n) {
  Packed16 packed{};
  if (n < kLanes) {
    for (int i = 0; i < n; ++i) packed[i] = reinterpret_cast<const uint16_t*>(from)[i];
    return store(to, widen<kDtype>(packed), n);
  }
  const auto vector = [&](int64_t at) KGE_LAMBDA {
    std::memcpy(&packed, from + 2 * at, sizeof(packed));
    store(to + at, widen<kDtype>(packed));
  };
  for (int64_t at = 0; at < n - kLanes; at += kLanes) vector(at);
  // It may overlap the one before.
  vector(n - kLanes);
}
#endif

inline void read_row(T* to, const Table& table, int64_t row) {
  const char* from = address(table, row);
#if !KGE_DOUBLE
  if (table.dtype == Dtype::kBFloat16) return widen_row<Dtype::kBFloat16>(to, from, table.width);
  if (table.dtype == Dtype::kFloat16) return widen_row<Dtype::kFloat16>(to, from, table.width);
#endif
  copy_row(to, reinterpret_cast<const T*>(from), table.width);
}

// A row in place where it has the compute type, else converted into `scratch`.
KGE_INLINE const T* view_row(const Table& table, int64_t row, T* scratch) {
  if (is_native(table)) return matrix(table)[row];
  read_row(scratch, table, row);
  return scratch;
}

// The same for `count` selected rows, from selection `first` on.
inline Matrix view_rows(const Table& table, Ids ids, int64_t first, int64_t count, Buffer& scratch) {
  if (is_native(table)) return Matrix{static_cast<T*>(table.data), table.stride, ids}.from_row(first);
  const Matrix rows = scratch.reserve(count, table.width);
  for (int64_t i = 0; i < count; ++i) read_row(rows[i], table, ids[first + i]);
  return rows;
}

// The tables whose rows, concatenated, are the candidates.
class Candidates {
 public:
  explicit Candidates(const std::vector<Operand>& parts) : parts(parts) {
    for (const Operand& part : parts) {
      width += part.table.width;
      want_grad |= part.grad.data != nullptr;
    }
    in_place = parts.size() == 1 && is_native(parts[0].table);
    grad_in_place = parts.size() == 1 && want_grad;
  }

  void read(T* to, int64_t row) const {
    for (const Operand& part : parts) {
      read_row(to, part.table, row);
      to += part.table.width;
    }
  }

  void add_to_grad(int64_t row, const T* from) const {
    for (const Operand& part : parts) {
      if (part.grad.data) add_row(matrix(part.grad)[row], from, part.grad.width);
      from += part.table.width;
    }
  }

  KGE_INLINE void prefetch(int64_t row) const {
    for (const Operand& part : parts) KGE_TARGET::prefetch(part.table, row);
  }

  KGE_INLINE void prefetch_grad(int64_t row) const {
    for (const Operand& part : parts) {
      if (part.grad.data) KGE_TARGET::prefetch(part.grad, row);
    }
  }

  Matrix values() const { return matrix(parts[0].table); }
  Matrix grad() const { return matrix(parts[0].grad); }

  const std::vector<Operand>& parts;
  int64_t width = 0;
  bool want_grad = false, in_place, grad_in_place;
};

}  // namespace kge::KGE_TARGET
