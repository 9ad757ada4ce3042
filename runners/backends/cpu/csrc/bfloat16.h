// Conversions to and from bfloat16, and its product, which takes two values in each 32-bit lane.
#pragma once

#include "simd.h"

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || defined(EMULATE)
#define HAS_BFLOAT16_PRODUCT
#endif

typedef uint16_t vhalves __attribute__((vector_size(LANES * 2)));

// The nearest bfloat16, in the low half. It takes a float's bits, or a vector of them.
template <class Bits>
INLINE Bits nearest_bfloat16(Bits bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store_halves(void* to, vbits low_halves) {
  store(to, __builtin_convertvector(low_halves, vhalves));
}

INLINE void store_bfloat16(void* to, vfloat x) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(x));
#else
  store_halves(to, nearest_bfloat16((vbits)x));
#endif
}

INLINE vbits load_halves(const uint16_t* from) {
#if LANES == 16 && defined(__AVX512F__)
  return (vbits)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif LANES == 8 && defined(__AVX2__)
  return (vbits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<vhalves>(from), vbits);
#endif
}

// Adds the products of both halves of each lane.
INLINE vfloat add_pair_products(vfloat sum, vbits x, vbits w) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(w), vreinterpretq_bf16_u32(x));
#else
  sum += (vfloat)(x & 0xffff0000u) * (vfloat)(w & 0xffff0000u);
  return sum + (vfloat)(x << 16) * (vfloat)(w << 16);
#endif
}
