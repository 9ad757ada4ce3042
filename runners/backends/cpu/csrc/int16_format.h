// 16-bit weights and activations, each with one scale for a group of inputs. AVX2 multiplies them at
// twice float32's rate, and they keep about 13 bits of each value, where bfloat16 keeps 8.
//
// A group's products are summed in 32 bits. Each operand is scaled to a Euclidean length under
// sqrt(2^31), so by Cauchy-Schwarz the sum fits. A 32-bit lane holds two neighbouring inputs.
#pragma once

#include "bytes.h"
#include "panels.h"

#if LANES == 8 && defined(__AVX2__)
#define HAS_INT16_PRODUCT

// The longest operand and the largest integer. Both leave room for rounding.
constexpr float LONGEST_WORDS = 46300, LARGEST_WORD = 32750;

// Writes the 16-bit integers x / scale, which may overwrite x. `count` is a multiple of 2 * LANES.
INLINE void to_words(const float* x, int count, float scale, void* words) {
  const float inverse = scale > 1e-35f ? 1 / scale : 0;
  for (int i = 0; i < count; i += 2 * LANES) {
    const __m256i both = _mm256_packs_epi32(_mm256_cvtps_epi32(load(x + i) * inverse),
                                            _mm256_cvtps_epi32(load(x + i + LANES) * inverse));
    store((char*)words + 2 * i, _mm256_permute4x64_epi64(both, 0xd8));
  }
}

// The same, with the finest scale that an operand may have, which it returns.
INLINE float round_to_words(const float* x, int count, void* words) {
  vfloat squares{}, peaks{};
  for (int i = 0; i < count; i += 2 * LANES) {
    const vfloat first = load(x + i), second = load(x + i + LANES);
    squares += mul_add(first, first, second * second);
    peaks = larger(peaks, larger(magnitude(first), magnitude(second)));
  }
  float scale = std::max(std::sqrt(sum_lanes(squares)) * (1 / LONGEST_WORDS), max_lane(peaks) * (1 / LARGEST_WORD));
  scale = std::max(scale, 1e-20f);  // Below that, squares underflow.
  to_words(x, count, scale, words);
  return scale;
}

// Rounds two products to the low and the high half of each lane.
INLINE vint word_pairs(vfloat low, vfloat low_factor, vfloat high, vfloat high_factor) {
  const vbits first = (vbits)mul_add(low, low_factor, splat(ROUNDER));
  const vbits second = (vbits)mul_add(high, high_factor, splat(ROUNDER));
  return (vint)_mm256_blend_epi16((__m256i)first, (__m256i)(second << 16), 0xaa);
}

// Adds the products of both halves of each lane.
INLINE vint add_word_products(vint sum, vint first, vint second) {
  // From intrinsics, compilers regroup the additions and copy every sum between registers.
  vint products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(first), "x"(second));
  return sum;
}

struct Int16 {
  // A row's group is its integers and then its scale. A panel's is in lines of four bytes a column:
  // GROUP / 2 of weights, and one of scales.
  static constexpr int BITS = 13, GROUP = ROTATED_INPUTS, ROW_BYTES = GROUP * 2 + 4;
  static constexpr int LINE = 2 * sizeof(vint), PANEL_BYTES = (GROUP / 2 + 1) * LINE;

  static INLINE void pack_row(const float* x, char* to) { store(to + GROUP * 2, round_to_words(x, GROUP, to)); }

  // Packs one group of one of a panel's 2 * LANES columns.
  static void pack_column(const float* w, int column, char* panel) {
    char row[ROW_BYTES];
    pack_row(w, row);
    UNROLL for (int line = 0; line <= GROUP / 2; line++)
      store(panel + line * LINE + column * 4, load<uint32_t>(row + line * 4));
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    vint dots[R][2 * P];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2 * P; v++) dots[r][v] = vint{};
    in_fours<GROUP / 2>([&](size_t pair) __attribute__((always_inline)) {
      vint w[2 * P];
      UNROLL for (int v = 0; v < 2 * P; v++) w[v] = panels.template vector<vint>(v);
      UNROLL for (int r = 0; r < R; r++) {
        vint x = load<int32_t>(rows + r * ROW_BYTES + pair * 4) + vint{};
        UNROLL for (int v = 0; v < 2 * P; v++) dots[r][v] = add_word_products(dots[r][v], x, w[v]);
      }
      panels.template advance<LINE>();
    });
    UNROLL for (int r = 0; r < R; r++) {
      vfloat scale = splat(load<float>(rows + r * ROW_BYTES + GROUP * 2));
      UNROLL for (int v = 0; v < 2 * P; v++) {
        const vfloat dot = __builtin_convertvector(dots[r][v], vfloat);
        sums[r][v] = mul_add(dot * panels.template vector<vfloat>(v), scale, sums[r][v]);
      }
    }
    panels.template advance<LINE>();
  }
};

#endif
