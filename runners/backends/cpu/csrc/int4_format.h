// 4-bit weights and 8-bit activations, each rotated, and with one scale for a block of 32 inputs.
//
// Rotated weights are close to normal, so a code stands for one of 16 levels that crowd around
// zero. The levels come from Lloyd's algorithm on normal blocks, with the search for a scale below.
#pragma once

#include "bfloat16.h"
#include "bytes.h"
#include "panels.h"

struct Int4 {
  static constexpr int BITS = 8, GROUP = ROTATED_INPUTS, BLOCK = GROUP / 2, OFFSET = OFFSET_BYTES ? 32 : 0;
  // A half of the weights is at most 32 * 4 long. Rounding adds 2 to this, and 128 * 255 < 2^15.
  static constexpr float LONGEST_HALF = 253;

  // A row's block is its bytes, its sum's start and its scale. A panel's group is in lines of four
  // bytes a column: BLOCK / 4 of codes, with the second block's in the high bits, and then one with
  // both scales as bfloat16.
  static constexpr int BLOCK_BYTES = BLOCK + 8, ROW_BYTES = 2 * BLOCK_BYTES;
  static constexpr int LINE = 2 * sizeof(vint), CODE_BYTES = BLOCK / 4 * LINE;
  static constexpr int PANEL_BYTES = CODE_BYTES + LINE;

  static INLINE void pack_row(const float* x, char* to) {
    float rotated[GROUP];
    rotate_group(x, rotated);
    auto size = [](vfloat v) { return magnitude(v); };
    for (int first = 0; first < GROUP; first += BLOCK, to += BLOCK_BYTES) {
      store(to + BLOCK + 4, round_to_bytes<BLOCK>(rotated + first, to, 0, LONGEST_HALF, size));
      store(to + BLOCK, sum_start<BLOCK>((const int8_t*)to, OFFSET));
    }
  }

  // Packs one group of one of a panel's 2 * LANES columns.
  static void pack_column(const float* w, int column, char* panel) {
    float rotated[GROUP];
    int32_t codes[GROUP];
    rotate_group(w, rotated);
    const uint32_t low = fit(rotated, codes), high = fit(rotated + BLOCK, codes + BLOCK);
    panel += column * 4;
    for (int k = 0; k < BLOCK; k++) panel[k / 4 * LINE + k % 4] = codes[k] | codes[BLOCK + k] << 4;
    store(panel + CODE_BYTES, low | high << 16);
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    const Panels<P> group = panels;
    UNROLL for (int block = 0; block < 2; block++, rows += BLOCK_BYTES) {
      vint dots[R][2 * P];
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2 * P; v++)
        dots[r][v] = load<int32_t>(rows + r * ROW_BYTES + BLOCK) + vint{};
      for (size_t k = 0; k < BLOCK; k += 4) {
        vint w[2 * P];
        UNROLL for (int v = 0; v < 2 * P; v++) {
          const vbits both = group.template vector<vbits>(v, k * (LINE / 4));
          w[v] = look_up_bytes(LEVELS<OFFSET>, (vint)(both >> 4 * block) & 0x0f0f0f0f);
        }
        UNROLL for (int r = 0; r < R; r++) {
          vint x = load<int32_t>(rows + r * ROW_BYTES + k) + vint{};
          UNROLL for (int v = 0; v < 2 * P; v++) dots[r][v] = add_byte_products(dots[r][v], w[v], x);
        }
        panels.template advance<LINE / 2>();
      }
      UNROLL for (int v = 0; v < 2 * P; v++) {
        const vbits both = group.template vector<vbits>(v, CODE_BYTES);
        const vfloat scale = (vfloat)(block ? both & 0xffff0000u : both << 16);
        UNROLL for (int r = 0; r < R; r++) {
          const vfloat own = splat(load<float>(rows + r * ROW_BYTES + BLOCK + 4));
          sums[r][v] = mul_add(end_sum(dots[r][v]) * scale, own, sums[r][v]);
        }
      }
    }
    panels.template advance<LINE>();
  }

 private:
  template <int AT>
  static constexpr uint8_t LEVELS[16] = {
      uint8_t(AT - 32), uint8_t(AT - 26), uint8_t(AT - 20), uint8_t(AT - 16), uint8_t(AT - 12),
      uint8_t(AT - 9),  uint8_t(AT - 6),  uint8_t(AT - 3),  AT, AT + 3, AT + 6, AT + 9, AT + 12,
      AT + 16, AT + 21, AT + 27};

  static INLINE vfloat level_of(vint code) {
    return __builtin_convertvector(look_up_bytes(LEVELS<32>, code) - 32, vfloat);
  }

  static INLINE vint nearest_code(vfloat x) {
    vint code{};
    UNROLL for (int step : {8, 4, 2, 1})
      code += (x + x > level_of(code + step - 1) + level_of(code + step)) & step;
    return code;
  }

  // Tries the largest weight at several places near the lowest level, and keeps the codes with the
  // least squared error. Returns the bits of their least-squares scale, as bfloat16.
  static uint32_t fit(const float* w, int32_t* codes) {
    const float peak = *std::max_element(w, w + BLOCK, [](float a, float b) { return a * a < b * b; });
    float best = 0, scale = 0;
    std::fill_n(codes, BLOCK, 0);
    for (float place = -35; place <= -28 && std::abs(peak) > 1e-18f; place++) {
      vint tried[BLOCK / LANES];
      vfloat products{}, squares{};
      UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        const vfloat x = load(w + i * LANES), level = level_of(tried[i] = nearest_code(x * (place / peak)));
        products = mul_add(x, level, products), squares = mul_add(level, level, squares);
      }
      const float product = sum_lanes(products), own = product / sum_lanes(squares);
      if (product * own > best) best = product * own, scale = own, std::memcpy(codes, tried, sizeof tried);
    }
    return nearest_bfloat16(load<uint32_t>(&scale));
  }
};
