// Vectors of int16, which x86 multiplies and adds at twice the rate of float32.
#pragma once

#include "vectors.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace kge::KGE_TARGET {

typedef int16_t Int16s __attribute__((vector_size(kVectorBytes)));
// Sums that wrap around, and words that hold two int16.
typedef std::make_unsigned_t<Int> Words __attribute__((vector_size(kVectorBytes)));

inline bool has_fast_int16() {
#if KGE_DOUBLE || !defined(__SSE2__)
  return false;
#elif defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return true;
#endif
}

// Whether adding int16 takes other units than multiplying them, so that both can run at full rate.
inline bool has_spare_adders() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Adds the products of each word's two int16. Only where has_fast_int16().
KGE_INLINE Words add_products(Words sums, Int16s a, Int16s b) {
#if defined(__AVX512F__)
  // An intrinsic would let the compiler use VNNI anywhere in the unit.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  sums += (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  // Or the compiler takes all products first, and spills them.
  asm("" : "+x"(sums));
#elif defined(__SSE2__)
  sums += (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
  asm("" : "+x"(sums));
#endif
  return sums;
}

}  // namespace kge::KGE_TARGET
