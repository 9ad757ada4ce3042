// Widens a checkpoint's own quantized weights, such as GPTQ's or FP8's, into a format's panels.
#pragma once

#include "bfloat16_format.h"
#include "float_formats.h"
#include "int16_format.h"

enum QuantFormat { PLAIN, UINT4, UINT8, FP8 };  // It must match QuantFormat in runners/loading.

// How to dequantise a weight. Linear in ops.py has these fields inline. A panel's codes are
// [input][2 * LANES] bytes, or for UINT4 [input][LANES], with the second vector's in the high bits.
struct Quantization {
  const float* tables;    // [panel][group][scales, zeros][2 * LANES]
  const int32_t* groups;  // [input], padded like the inputs.
  // For Int16, either of two ways to its integers. With `units`, [panel][2 * LANES], the tables give
  // each weight in its column's unit. Without, each of Int16's groups lies within one of the tables',
  // and a code gives its integer directly; see write_integers.
  const float* units;
  const int32_t* order;  // [input], or null: for each input of the codes, its place in a row of x.
  int32_t kind, group_count;

  int input_bytes() const { return kind == UINT4 ? LANES : 2 * LANES; }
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

// Returns E4M3 numbers over 256, which is what their bits mean once moved into a float16's. The
// tables' scales make up for that.
INLINE void load_fp8(const uint8_t* from, vfloat (&pair)[2]) {
#if LANES == 16 && defined(__AVX512F__)
  UNROLL for (int v = 0; v < 2; v++) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from + v * LANES)), 7);
    pair[v] = _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves));
  }
#elif LANES == 8 && defined(__F16C__)
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves);
  pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
#else
  UNROLL for (int v = 0; v < 2; v++) {
    const vint code = load_bytes(from + v * LANES), size = code & 127;
    vfloat normal = (vfloat)((size << 20) + (112 << 23));
    vfloat magnitude = size < 8 ? __builtin_convertvector(size, vfloat) * (1.f / 512 / 256) : normal;
    pair[v] = (vfloat)((vbits)magnitude | (vbits)(code & 128) << 24);
  }
#endif
}

// One panel of a quantized weight, which has `inputs` inputs with its padding.
class QuantizedPanel {
 public:
  QuantizedPanel(const Quantization& quant, const char* weight, size_t panel, int inputs)
      : quant_(quant),
        codes_((const uint8_t*)weight + panel * inputs * quant.input_bytes()),
        tables_(quant.tables + panel * quant.group_count * 4 * LANES),
        units_(quant.units ? quant.units + panel * 2 * LANES : nullptr) {}

  const char* codes(int input) const { return (const char*)codes_ + size_t(input) * quant_.input_bytes(); }

  // Writes the inputs from `first` up to `end`, which are whole groups of the format.
  template <class Format>
  void widen(int first, int end, char* to) const {
    if (quant_.kind == UINT4) widen_as<UINT4>(Format{}, first, end, to);
    else if (quant_.kind == UINT8) widen_as<UINT8>(Format{}, first, end, to);
    else widen_as<FP8>(Format{}, first, end, to);
  }

 private:
  static constexpr int LINE = 2 * sizeof(vfloat), AHEAD = 2048;

  // Calls take(weights, scales) for each two neighbouring inputs. Both are [input][vector], and a
  // weight is still to be multiplied by its scale.
  template <int KIND, class F>
  INLINE void for_each_pair(int first, int end, F take) const {
    constexpr int BYTES = KIND == UINT4 ? LANES : 2 * LANES;
    const uint8_t* from = codes_ + size_t(first) * BYTES;
    const float* const tables = tables_;
    const int32_t* const groups = quant_.groups;
    for (int k = first; k < end; k += 2) {
      __builtin_prefetch(from + AHEAD);
      vfloat weights[2][2], scales[2][2];
      UNROLL for (int i = 0; i < 2; i++, from += BYTES) {
        const float* table = tables + groups[k + i] * 4 * LANES;
        if constexpr (KIND == FP8) load_fp8(from, weights[i]);
        UNROLL for (int v = 0; v < 2; v++) {
          scales[i][v] = load(table + v * LANES);
          if constexpr (KIND != FP8) {
            vint code = load_bytes(KIND == UINT4 ? from : from + v * LANES);
            if (KIND == UINT4) code = v ? code >> 4 : code & 15;
            weights[i][v] = __builtin_convertvector(code, vfloat) - load(table + (2 + v) * LANES);
          }
        }
      }
      take(weights, scales);
    }
  }

  template <int KIND>
  __attribute__((noinline)) void widen_as(Float32, int first, int end, char* to) const {
    for_each_pair<KIND>(first, end, [&](auto& weights, auto& scales) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < 2; i++) UNROLL for (int v = 0; v < 2; v++, to += sizeof(vfloat))
        store(to, weights[i][v] * scales[i][v]);
    });
  }

  template <int KIND>
  __attribute__((noinline)) void widen_as(Bfloat16, int first, int end, char* to) const {
    for_each_pair<KIND>(first, end, [&](auto& weights, auto& scales) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < 2; v++, to += sizeof(vfloat)) {
        auto rounded = [&](int i) { return (vbits)(weights[i][v] * scales[i][v]) + 0x8000; };
        store(to, rounded(0) >> 16 | (rounded(1) & 0xffff0000u));
      }
    });
  }

#if defined(HAS_INT16_PRODUCT)
  template <int KIND>
  __attribute__((noinline)) void widen_as(Int16, int first, int end, char* to) const {
    for (; first < end; first += Int16::GROUP, to += LINE) {
      const float* table = tables_ + quant_.groups[first] * 4 * LANES;
      __builtin_prefetch(table + 16 * LANES), __builtin_prefetch(table + 18 * LANES);
      if (units_)
        for_each_pair<KIND>(first, first + Int16::GROUP, [&](auto& weights, auto& scales) __attribute__((always_inline)) {
          UNROLL for (int v = 0; v < 2; v++, to += sizeof(vfloat))
            store(to, word_pairs(weights[0][v], scales[0][v], weights[1][v], scales[1][v]));
        });
      else
        to = write_integers<KIND>(first, table + 2 * LANES, to);
      std::memcpy(to, units_ ? units_ : table, LINE);
    }
  }

  // Writes one of Int16's groups, up to its scales, and returns where those go. An integer is a code
  // less its zero, or eight times an FP8 number. Each 32 bytes of codes are two neighbouring inputs, in
  // the order that unpacking undoes: [half of a vector][vector][lane][input]. UINT4 has the next two
  // inputs in the high bits.
  template <int KIND>
  INLINE char* write_integers(int first, const float* zeros, char* to) const {
    const __m256i none = _mm256_setzero_si256(), nibble = _mm256_set1_epi8(15);
    __m256i zero[2];
    UNROLL for (int v = 0; v < 2; v++) {
      const vint whole = __builtin_convertvector(load(zeros + v * LANES), vint);
      zero[v] = (__m256i)(whole | whole << 16);
    }
    auto put = [&](__m256i low, __m256i high) __attribute__((always_inline)) {
      store(to, low), store(to + sizeof low, high);
      to += LINE;
    };
    auto put_codes = [&](__m256i codes) __attribute__((always_inline)) {
      put(_mm256_sub_epi16(_mm256_unpacklo_epi8(codes, none), zero[0]),
          _mm256_sub_epi16(_mm256_unpackhi_epi8(codes, none), zero[1]));
    };
    // The rounded product of (8 + mantissa) * 2^11 and 2^(exponent - 3), over 2^15.
    auto put_fp8 = [&](__m256i codes) __attribute__((always_inline)) {
      static constexpr uint8_t MANTISSAS[16] = {64, 72, 80, 88, 96, 104, 112, 120, 64, 72, 80, 88, 96, 104, 112, 120};
      static constexpr uint8_t LOW[16] = {0, 0, 0, 1, 2, 4, 8, 16, 32, 64, 128};
      static constexpr uint8_t HIGH[16] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16};
      const vint exponents = (vint)(_mm256_srli_epi16(codes, 3) & nibble);
      const __m256i low = (__m256i)look_up_bytes(LOW, exponents), high = (__m256i)look_up_bytes(HIGH, exponents);
      const __m256i mantissas = _mm256_sign_epi8((__m256i)look_up_bytes(MANTISSAS, (vint)(codes & nibble)), codes);
      put(_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(none, mantissas), _mm256_unpacklo_epi8(low, high)),
          _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(none, mantissas), _mm256_unpackhi_epi8(low, high)));
    };
    for (const char *from = codes(first), *end = codes(first + Int16::GROUP); from < end; from += 64) {
      __builtin_prefetch(from + AHEAD);
      UNROLL for (int at = 0; at < 64; at += 32) {
        const __m256i bytes = load<__m256i>(from + at);
        if (KIND == FP8) put_fp8(bytes);
        else if (KIND == UINT8) put_codes(bytes);
        else put_codes(bytes & nibble), put_codes(_mm256_srli_epi16(bytes, 4) & nibble);
      }
    }
    return to;
  }
#endif

  const Quantization& quant_;
  const uint8_t* const codes_;
  const float *const tables_, *const units_;
};

template <class Format>
constexpr bool CAN_WIDEN = std::is_same_v<Format, Float32> || std::is_same_v<Format, Bfloat16>;
#if defined(HAS_INT16_PRODUCT)
template <>
constexpr bool CAN_WIDEN<Int16> = true;
#endif
