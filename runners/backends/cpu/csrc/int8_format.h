// 8-bit weights and activations, each with one scale for a group of inputs.
//
// AVX2 can multiply bytes at full rate only if the products are summed in 16 bits. Each 16-bit sum
// covers half of a group: inputs 0 and 1 of every four, or inputs 2 and 3. Scales are chosen to
// bound the Euclidean length of each half, so that by Cauchy-Schwarz the sum fits. Activations
// carry an offset of 128 and sums start at -128 times their weights' total, so a sum may wrap on
// the way but ends exact. Other instruction sets sum in 32 bits, and so use the bytes' whole range.
#pragma once

#include <algorithm>
#include <cmath>

#include "panels.h"

struct Int8 {
  static constexpr int GROUP = 64;
  // Rounding can lengthen a half by sqrt(GROUP / 2) / 2, to 181, and 181 * 181 < 2^15.
  static constexpr float LONGEST_HALF = 178;
  static constexpr bool SHORT_SUMS = LANES == 8;

  // A row's group is its bytes and then its scale. A panel's is in lines of four bytes a column:
  // one with each half's negated total as int16, GROUP / 4 of weights, and one of scales.
  static constexpr int ROW_BYTES = GROUP + 4;
  static constexpr int LINE = 2 * sizeof(vint), PANEL_BYTES = (GROUP / 4 + 2) * LINE;

  static INLINE void pack_row(const float* x, char* to) {
    store(to + GROUP, quantize(x, (uint8_t*)to, [](vfloat v) { return magnitude(v); }));
  }

  // Packs one group of one of a panel's 2 * LANES columns.
  static void pack_column(const float* w, int column, char* panel) {
    uint8_t bytes[GROUP];
    // AVX2 adds neighbouring products with saturation. With bytes of up to 255, the magnitudes
    // of two neighbouring weights may add up to 128, rounding included.
    float scale = quantize(w, bytes, [](vfloat v) {
      typedef uint64_t pairs __attribute__((vector_size(sizeof v)));
      return SHORT_SUMS ? magnitude(v) + (vfloat)((pairs)magnitude(v) >> 32) : magnitude(v);
    });
    int16_t totals[2] = {};
    for (int k = 0; k < GROUP; k += 4) {
      for (int half : {0, 1}) totals[half] += 256 - bytes[k + 2 * half] - bytes[k + 2 * half + 1];
      store(panel + (1 + k / 4) * LINE + column * 4, load<uint32_t>(bytes + k) ^ 0x80808080u);
    }
    std::memcpy(panel + column * 4, totals, sizeof totals);
    store(panel + PANEL_BYTES - LINE + column * 4, scale);
  }

  static vfloat magnitude(vfloat v) { return (vfloat)((vbits)v & 0x7fffffffu); }

  // Writes x / scale + 128, and returns a scale under which `size` is nowhere above 127.
  template <class F>
  static INLINE float quantize(const float* x, uint8_t* to, F size) {
    vfloat squares{}, peaks{};
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
      vfloat v = load(x + i);
      squares = mul_add(v, v, squares);
      peaks = larger(peaks, size(v));
    }
    quad sums = fold_to_quad(squares, [](auto a, auto b) { return a + b; });
    float length = !SHORT_SUMS ? 0 : std::sqrt(std::max(sums[0] + sums[1], sums[2] + sums[3]));
    float scale = std::max(length * (1 / LONGEST_HALF), max_lane(peaks) * (1.f / 127));
    const float inverse = scale > 1e-18f ? 1 / scale : 0;  // Below that, squares underflow.
    auto rounded = [&](int i) { return (vint)(load(x + i) * inverse + (ROUNDER + 128)) & 255; };
#if LANES == 8 && defined(__AVX2__)
    UNROLL for (int i = 0; i < GROUP; i += 32) {
      __m256i low = _mm256_packus_epi32((__m256i)rounded(i), (__m256i)rounded(i + 8));
      __m256i high = _mm256_packus_epi32((__m256i)rounded(i + 16), (__m256i)rounded(i + 24));
      __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
      store(to + i, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
    }
#else
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    for (int i = 0; i < GROUP; i += LANES) store(to + i, __builtin_convertvector(rounded(i), bytes));
#endif
    return scale;
  }

#if LANES == 8 && defined(__AVX2__)
  static INLINE vint start(vint totals) { return (vint)_mm256_slli_epi16((__m256i)totals, 7); }
  static INLINE vint add(vint sum, vint x, vint w) {
    // From intrinsics, compilers regroup the additions and copy every sum between registers.
    vint products;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(x), "x"(w));
    return sum;
  }
  static INLINE vint end(vint sum) {
    return (vint)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  }
#else
  static INLINE vint start(vint totals) {
    return (((vint)((vbits)totals << 16) >> 16) + (totals >> 16)) * 128;
  }
  static INLINE vint add(vint sum, vint x, vint w) {
#if defined(__AVX512VNNI__)
    return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
#else
    UNROLL for (int bit = 0; bit < 32; bit += 8)
      sum += (x >> bit & 255) * ((vint)((vbits)w << (24 - bit)) >> 24);
    return sum;
#endif
  }
  static INLINE vint end(vint sum) { return sum; }
#endif

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    vint dots[R][2 * P];
    UNROLL for (int v = 0; v < 2 * P; v++) {
      vint first = start(panels.template vector<vint>(v));
      UNROLL for (int r = 0; r < R; r++) dots[r][v] = first;
    }
    panels.template advance<LINE>();
    for (size_t k = 0; k < GROUP; k += 4) {
      vint w[2 * P];
      UNROLL for (int v = 0; v < 2 * P; v++) w[v] = panels.template vector<vint>(v);
      UNROLL for (int r = 0; r < R; r++) {
        vint x = load<int32_t>(rows + r * ROW_BYTES + k) + vint{};
        UNROLL for (int v = 0; v < 2 * P; v++) dots[r][v] = add(dots[r][v], x, w[v]);
      }
      panels.template advance<LINE>();
    }
    UNROLL for (int r = 0; r < R; r++) {
      vfloat scale = splat(load<float>(rows + r * ROW_BYTES + GROUP));
      UNROLL for (int v = 0; v < 2 * P; v++) {
        vfloat dot = __builtin_convertvector(end(dots[r][v]), vfloat);
        sums[r][v] = mul_add(dot * panels.template vector<vfloat>(v), scale, sums[r][v]);
      }
    }
    panels.template advance<LINE>();
  }
};
