// Widens one panel of quantized weights to Float32's layout, in memory that stays in the cache.
#pragma once

#include "simd.h"

enum QuantFormat { PLAIN, INT4, UINT8, FP8 };  // It must match QuantFormat in runners/loading.

// How to dequantise a weight. Linear in ops.py has these fields inline. A panel's codes are
// [input][2 * LANES] bytes, or for INT4 [input][LANES], with the second vector's in the high bits.
struct Quantization {
  const float* tables;    // [panel][group][scales, zeros][2 * LANES]
  const int32_t* groups;  // [input], padded like the inputs.
  int32_t kind, group_count;
};

INLINE vint load_bytes(const uint8_t* from) {
#if LANES == 16 && defined(__AVX512F__)
  return (vint)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif LANES == 8 && defined(__AVX2__)
  return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  typedef uint8_t bytes __attribute__((vector_size(LANES)));
  return __builtin_convertvector(load<bytes>(from), vint);
#endif
}

template <int KIND>
INLINE vfloat value_of(vint code) {
  if (KIND != FP8) return __builtin_convertvector(code, vfloat);
  vint size = code & 127;
  vfloat normal = (vfloat)((size << 20) + (120 << 23));
  vfloat magnitude = size < 8 ? __builtin_convertvector(size, vfloat) * (1.f / 512) : normal;
  return (vfloat)((vbits)magnitude | (vbits)(code & 128) << 24);
}

template <int KIND>
void widen(const Quantization& quant, const char* weight, size_t panel, int inputs, float* to) {
  constexpr int BYTES = KIND == INT4 ? LANES : 2 * LANES;
  const uint8_t* from = (const uint8_t*)weight + panel * inputs * BYTES;
  const float* tables = quant.tables + panel * quant.group_count * 4 * LANES;
  for (int k = 0; k < inputs; k++, from += BYTES, to += 2 * LANES) {
    __builtin_prefetch(from + 2048);
    const float* table = tables + quant.groups[k] * 4 * LANES;
    vint codes[2] = {load_bytes(from)};
    if (KIND == INT4)
      codes[1] = codes[0] >> 4, codes[0] &= 15;
    else
      codes[1] = load_bytes(from + LANES);
    UNROLL for (int v = 0; v < 2; v++)
      store(to + v * LANES,
            (value_of<KIND>(codes[v]) - load(table + (2 + v) * LANES)) * load(table + v * LANES));
  }
}

inline const char* widened(const Quantization& quant, const char* weight, int panel, int inputs) {
  static thread_local Scratch scratch;
  float* to = scratch.reserve<float>(size_t(inputs) * 2 * LANES);
  auto fill = quant.kind == INT4 ? widen<INT4> : quant.kind == FP8 ? widen<FP8> : widen<UINT8>;
  fill(quant, weight, panel, inputs, to);
  return (const char*)to;
}
