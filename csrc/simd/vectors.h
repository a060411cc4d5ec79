// Vectors of the compute type T, on the compiler's vector extensions.
//
// kernels.cpp is compiled once for each instruction set and compute type, each in a namespace of its own.
// Only this file knows which. Multiply-adds are fused where the source says so and nowhere else
// (-ffp-contract=off), so that equal rows give equal scores in tiles of any shape.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KGE_INLINE inline __attribute__((always_inline))
#define KGE_LAMBDA __attribute__((always_inline))

#if KGE_DOUBLE
#define KGE_TYPED(name) name##_pd
#else
#define KGE_TYPED(name) name##_ps
#endif
#if defined(__AVX512F__)
#define KGE_X86(name) KGE_TYPED(_mm512_##name)
#elif defined(__AVX2__)
#define KGE_X86(name) KGE_TYPED(_mm256_##name)
#endif

namespace kge::KGE_TARGET {

using T = std::conditional_t<KGE_DOUBLE, double, float>;
using Int = std::conditional_t<KGE_DOUBLE, int64_t, int32_t>;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
constexpr int kLanes = kVectorBytes / sizeof(T);
constexpr T kInfinity = std::numeric_limits<T>::infinity();
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

typedef T Vec __attribute__((vector_size(kVectorBytes)));
// A vector's bits, and the result of comparing vectors.
typedef Int Mask __attribute__((vector_size(kVectorBytes)));
typedef T UnalignedVec __attribute__((vector_size(kVectorBytes), aligned(alignof(T))));

// Calls f(0), ..., f(N - 1) with compile-time constants, which keeps arrays of vectors in registers.
template <class F, int... I>
KGE_INLINE void unroll(const F& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>()), ...);
}
template <int N, class F>
KGE_INLINE void unroll(const F& f) {
  unroll(f, std::make_integer_sequence<int, N>());
}

// Calls f with `count`, between 1 and Max, as a compile-time constant.
template <int Max, class F>
KGE_INLINE void with_constant(int64_t count, const F& f) {
  if (count == Max) return f(std::integral_constant<int, Max>());
  if constexpr (Max > 1) with_constant<Max - 1>(count, f);
}

template <int... I>
KGE_INLINE Mask lane_numbers(std::integer_sequence<int, I...>) {
  return Mask{I...};
}
KGE_INLINE Mask first_lanes(int64_t count) {
  return lane_numbers(std::make_integer_sequence<int, kLanes>()) < static_cast<Int>(count);
}

KGE_INLINE Vec splat(T x) { return x - Vec{}; }
KGE_INLINE Vec load(const T* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
KGE_INLINE void store(T* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }

// The first `count` lanes; the others read as zero and their memory is not touched.
KGE_INLINE Vec load(const T* p, int count) {
#if defined(__AVX512F__)
  return KGE_X86(maskz_loadu)((1u << count) - 1, p);
#elif defined(__AVX2__)
  return KGE_X86(maskload)(p, (__m256i)first_lanes(count));
#else
  Vec v{};
  unroll<kLanes>([&](auto i) KGE_LAMBDA { v[+i] = i < count ? p[i] : 0; });
  return v;
#endif
}

KGE_INLINE void store(T* p, Vec v, int count) {
#if defined(__AVX512F__)
  KGE_X86(mask_storeu)(p, (1u << count) - 1, v);
#else
  // AVX2's masked store is microcoded on AMD processors.
  if (count == kLanes) return store(p, v);
  unroll<kLanes - 1>([&](auto i) KGE_LAMBDA {
    if (i < count) p[i] = v[+i];
  });
#endif
}

template <class F>
KGE_INLINE Vec each_lane(Vec v, const F& f) {
  for (int i = 0; i < kLanes; ++i) v[i] = f(v[i]);
  return v;
}

// min and max return b where either is NaN, so pass the value that may be NaN second.
#ifdef KGE_X86
KGE_INLINE Vec fma(Vec a, Vec b, Vec c) { return KGE_X86(fmadd)(a, b, c); }
KGE_INLINE Vec max(Vec a, Vec b) { return KGE_X86(max)(a, b); }
KGE_INLINE Vec min(Vec a, Vec b) { return KGE_X86(min)(a, b); }
KGE_INLINE Vec sqrt(Vec v) { return KGE_X86(sqrt)(v); }
#else
KGE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}
KGE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
KGE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
KGE_INLINE Vec sqrt(Vec v) {
  return each_lane(v, [](T x) { return std::sqrt(x); });
}
#endif

// 1 / sqrt(v) for normal v > 0, to about one unit in the last place.
KGE_INLINE Vec inverse_root(Vec v) {
#if defined(__AVX512F__) && !KGE_DOUBLE
  const Vec guess = _mm512_rsqrt14_ps(v);
  return fma(T{0.5} * guess, fma(-v * guess, guess, splat(1)), guess);
#else
  return 1 / sqrt(v);
#endif
}

// 1 / v, to 14 bits or better.
KGE_INLINE Vec fast_inverse(Vec v) {
#if defined(__AVX512F__)
  return KGE_X86(rcp14)(v);
#else
  return 1 / v;
#endif
}

KGE_INLINE Vec abs(Vec v) { return (Vec)((Mask)v & std::numeric_limits<Int>::max()); }

// The nearest integer; ties go to the even one.
KGE_INLINE Vec round(Vec v) {
#if defined(__AVX512F__)
  return KGE_X86(roundscale)(v, _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return KGE_X86(round)(v, _MM_FROUND_NO_EXC);
#else
  const Vec whole = v < 0 ? splat(-1 / kEpsilon) : splat(1 / kEpsilon);
  return abs(v) < 1 / kEpsilon ? (v + whole) - whole : v;
#endif
}

// For a and b without a sign. Magnitudes order as their bits do, with NaN above all.
KGE_INLINE Vec larger_magnitude(Vec a, Vec b) { return (Vec)((Mask)a > (Mask)b ? (Mask)a : (Mask)b); }

// v, negated where x is negative.
KGE_INLINE Vec with_sign_of(Vec x, Vec v) {
  return (Vec)((Mask)v ^ ((Mask)x & std::numeric_limits<Int>::min()));
}

// counts + 1 in the lanes that a comparison holds for.
KGE_INLINE Mask count_lanes(Mask counts, Mask holds) {
  return kVectorBytes == 64 ? (holds ? counts + 1 : counts) : counts - holds;
}

// Bit i is set unless a[i] < b[i]: so also where either is NaN.
KGE_INLINE uint32_t lanes_not_below(Vec a, Vec b) {
#if defined(__AVX512F__) && KGE_DOUBLE
  return _mm512_cmp_pd_mask(a, b, _CMP_NLT_UQ);
#elif defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ);
#elif defined(__AVX2__)
  return KGE_X86(movemask)(KGE_X86(cmp)(a, b, _CMP_NLT_UQ));
#else
  const Mask below = a < b;
  uint32_t bits = 0;
  unroll<kLanes>([&](auto i) KGE_LAMBDA { bits |= ~below[+i] & (1u << i); });
  return bits;
#endif
}

KGE_INLINE uint32_t lanes_not_outside(Vec x, Vec low, Vec high) {
#if defined(__AVX512F__) && !KGE_DOUBLE
  return _mm512_mask_cmp_ps_mask(lanes_not_below(x, low), high, x, _CMP_NLT_UQ);
#else
  return lanes_not_below(x, low) & lanes_not_below(high, x);
#endif
}

// Lane j of the result is lane Pick::from(j) of a and b laid end to end.
template <class Pick, class V, int... J>
KGE_INLINE V shuffle(V a, V b, std::integer_sequence<int, J...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(J)...);
#else
  return __builtin_shuffle(a, b, Mask{Pick::from(J)...});
#endif
}
template <class Pick, class V>
KGE_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int Distance>
struct Partner {
  static constexpr int from(int j) { return j ^ Distance; }
};

// Combines all lanes, and leaves the result in each.
template <int Distance = kLanes / 2, class V, class F>
KGE_INLINE V across_lanes(V v, const F& combine) {
  v = combine(v, shuffle<Partner<Distance>>(v, v));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(v, combine);
  return v;
}
template <class V>
KGE_INLINE V lane_sum(V v) {
  return across_lanes(v, [](V a, V b) KGE_LAMBDA { return a + b; });
}

// The even, or odd, runs of Size lanes of a and b, taking turns.
template <int Size, bool Odd>
struct Runs {
  static constexpr int from(int j) { return (j & Size ? kLanes + j - Size : j) + Odd * Size; }
};
template <int Size>
KGE_INLINE void exchange_runs(Vec& a, Vec& b) {
  const Vec even = shuffle<Runs<Size, false>>(a, b);
  b = shuffle<Runs<Size, true>>(a, b);
  a = even;
}

// Lane i of the result is the sum of the lanes of rows[i], which are overwritten.
template <int Size = kLanes / 2>
KGE_INLINE Vec lane_sums(Vec (&rows)[kLanes]) {
  unroll<Size>([&](auto i) KGE_LAMBDA {
    exchange_runs<Size>(rows[i], rows[i + Size]);
    rows[i] += rows[i + Size];
  });
  if constexpr (Size > 1) return lane_sums<Size / 2>(rows);
  return rows[0];
}

template <int Size = kLanes / 2>
KGE_INLINE void transpose(Vec (&rows)[kLanes]) {
  unroll<kLanes>([&](auto i) KGE_LAMBDA {
    if constexpr ((i & Size) == 0) exchange_runs<Size>(rows[i], rows[i + Size]);
  });
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

}  // namespace kge::KGE_TARGET
