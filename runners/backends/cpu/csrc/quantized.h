// Reads a panel of a checkpoint's own quantized weights, GPTQ or FP8, as float32.
#pragma once

#include "simd.h"

enum QuantFormat { PLAIN, UINT4, UINT8, FP8 };  // It must match QuantFormat in runners/loading.

// How to dequantise a weight. Linear in ops.py has these fields inline. A panel's codes are
// [input][2 * LANES] bytes, or for UINT4 [input][LANES], with the second vector's in the high bits.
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

INLINE vfloat load_fp8(const uint8_t* from) {
  // Moved into a float16's bits, an E4M3 number is 256 times too small.
#if LANES == 16 && defined(__AVX512F__)
  const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves)) * 256;
#elif LANES == 8 && defined(__F16C__)
  const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), halves)) * 256;
#else
  const vint code = load_bytes(from), size = code & 127;
  vfloat normal = (vfloat)((size << 20) + (120 << 23));
  vfloat magnitude = size < 8 ? __builtin_convertvector(size, vfloat) * (1.f / 512) : normal;
  return (vfloat)((vbits)magnitude | (vbits)(code & 128) << 24);
#endif
}

template <int KIND, class F>
INLINE void dequantize_as(const Quantization& quant, const char* weight, size_t panel, int inputs, F take) {
  constexpr int BYTES = KIND == UINT4 ? LANES : 2 * LANES;
  const uint8_t* from = (const uint8_t*)weight + panel * inputs * BYTES;
  const float* tables = quant.tables + panel * quant.group_count * 4 * LANES;
  const int32_t* groups = quant.groups;
  for (int first = 0; first < inputs; first += 4) {
    UNROLL for (int line = 0; line < 4 * BYTES; line += 64) __builtin_prefetch(from + line + 1024);
    UNROLL for (int k = first; k < first + 4; k++, from += BYTES) {
      const float* table = tables + groups[k] * 4 * LANES;
      vfloat pair[2];
      UNROLL for (int v = 0; v < 2; v++) {
        if constexpr (KIND == FP8) {
          pair[v] = load_fp8(from + v * LANES);
        } else {
          vint code = load_bytes(KIND == UINT4 ? from : from + v * LANES);
          if (KIND == UINT4) code = v ? code >> 4 : code & 15;
          pair[v] = __builtin_convertvector(code, vfloat) - load(table + (2 + v) * LANES);
        }
        pair[v] *= load(table + v * LANES);
      }
      take(k, pair[0], pair[1]);
    }
  }
}

// Calls take(input, first vector, second vector) with each input's weights, in order.
template <class F>
INLINE void dequantize(const Quantization& quant, const char* weight, int panel, int inputs, F take) {
  if (quant.kind == UINT4) dequantize_as<UINT4>(quant, weight, panel, inputs, take);
  else if (quant.kind == UINT8) dequantize_as<UINT8>(quant, weight, panel, inputs, take);
  else dequantize_as<FP8>(quant, weight, panel, inputs, take);
}

// A panel in Float32's layout, in memory that stays in the cache.
inline const char* widened(const Quantization& quant, const char* weight, int panel, int inputs) {
  static thread_local Scratch scratch;
  float* to = scratch.reserve<float>(size_t(inputs) * 2 * LANES);
  dequantize(quant, weight, panel, inputs, [to](size_t k, vfloat first, vfloat second) {
    store(to + k * 2 * LANES, first), store(to + (k * 2 + 1) * LANES, second);
  });
  return (const char*)to;
}
