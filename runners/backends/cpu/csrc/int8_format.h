// 8-bit weights and activations, each rotated, and with one scale for a group of inputs.
#pragma once

#include "bytes.h"
#include "panels.h"

struct Int8 {
  static constexpr int BITS = 8, GROUP = ROTATED_INPUTS, OFFSET = OFFSET_BYTES ? 128 : 0;
  // Rounding can lengthen a half by sqrt(GROUP / 2) / 2, to 181, and 181 * 181 < 2^15.
  static constexpr float LONGEST_HALF = 178;

  // A row's group is its bytes, with the offset, and then its scale. A panel's is in lines of four
  // bytes a column: one of sums' starts, GROUP / 4 of weights, and one of scales.
  static constexpr int ROW_BYTES = GROUP + 4;
  static constexpr int LINE = 2 * sizeof(vint), PANEL_BYTES = (GROUP / 4 + 2) * LINE;

  static INLINE void pack_row(const float* x, char* to) {
    float rotated[GROUP];
    rotate_group(x, rotated);
    auto size = [](vfloat v) { return magnitude(v); };
    store(to + GROUP, round_to_bytes<GROUP>(rotated, to, OFFSET, LONGEST_HALF, size));
  }

  // Packs one group of one of a panel's 2 * LANES columns.
  static void pack_column(const float* w, int column, char* panel) {
    float rotated[GROUP];
    int8_t bytes[GROUP];
    rotate_group(w, rotated);
    // Short sums add neighbouring products with saturation. With bytes of up to 255, the magnitudes
    // of two neighbouring weights may add up to 128, rounding included.
    float scale = round_to_bytes<GROUP>(rotated, bytes, 0, LONGEST_HALF, [](vfloat v) {
      typedef uint64_t pairs __attribute__((vector_size(sizeof v)));
      return SHORT_SUMS ? magnitude(v) + (vfloat)((pairs)magnitude(v) >> 32) : magnitude(v);
    });
    panel += column * 4;
    store(panel, sum_start<GROUP>(bytes, OFFSET));
    for (int k = 0; k < GROUP; k += 4) store(panel + (1 + k / 4) * LINE, load<uint32_t>(bytes + k));
    store(panel + PANEL_BYTES - LINE, scale);
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    vint dots[R][2 * P];
    UNROLL for (int v = 0; v < 2 * P; v++) {
      vint first = panels.template vector<vint>(v);
      UNROLL for (int r = 0; r < R; r++) dots[r][v] = first;
    }
    panels.template advance<LINE>();
    in_fours<GROUP / 4>([&](size_t line) __attribute__((always_inline)) {
      vint w[2 * P];
      UNROLL for (int v = 0; v < 2 * P; v++) w[v] = panels.template vector<vint>(v);
      UNROLL for (int r = 0; r < R; r++) {
        vint x = load<int32_t>(rows + r * ROW_BYTES + line * 4) + vint{};
        UNROLL for (int v = 0; v < 2 * P; v++) dots[r][v] = add_byte_products(dots[r][v], x, w[v]);
      }
      panels.template advance<LINE>();
    });
    UNROLL for (int r = 0; r < R; r++) {
      vfloat scale = splat(load<float>(rows + r * ROW_BYTES + GROUP));
      UNROLL for (int v = 0; v < 2 * P; v++)
        sums[r][v] = mul_add(end_sum(dots[r][v]) * panels.template vector<vfloat>(v), scale, sums[r][v]);
    }
    panels.template advance<LINE>();
  }
};
