// bfloat16 weights and activations with float32 sums, for processors that have that product.
// A 32-bit lane holds one column's weights for two neighbouring inputs.
#pragma once

#include "bfloat16.h"
#include "panels.h"

struct Bfloat16 {
  static constexpr int BITS = 8, GROUP = 32, ROW_BYTES = GROUP * 2, PANEL_BYTES = GROUP * 2 * LANES * 2;

  static INLINE void pack_row(const float* x, char* to) {
    for (int i = 0; i < GROUP; i += LANES) store_bfloat16(to + i * 2, load(x + i));
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    for (int pair = 0; pair < GROUP / 2; pair++) {
      vbits w[2 * P];
      UNROLL for (int v = 0; v < 2 * P; v++) w[v] = panels.template vector<vbits>(v);
      panels.template advance<2 * sizeof(vbits)>();
      UNROLL for (int r = 0; r < R; r++) {
        vbits x = load<uint32_t>(rows + r * ROW_BYTES + pair * 4) + vbits{};
        UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = add_pair_products(sums[r][v], x, w[v]);
      }
    }
  }
};
