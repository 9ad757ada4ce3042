// bfloat16 weights and activations with float32 sums, for processors that have that product.
// A 32-bit lane holds one column's weights for two neighbouring inputs.
#pragma once

#include "panels.h"

#if defined(__AVX512BF16__) || defined(EMULATE)
#define HAS_BFLOAT16_PRODUCT

struct Bfloat16 {
  static constexpr int GROUP = 32, ROW_BYTES = GROUP * 2, PANEL_BYTES = GROUP * 2 * LANES * 2;

  static INLINE void pack_row(const float* x, char* to) {
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
    for (int i = 0; i < GROUP; i += LANES) {
      vbits bits = load<vbits>(x + i);
      vbits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      store(to + i * 2, __builtin_convertvector(nearest_even, halves));
    }
  }

  static INLINE vfloat add(vfloat sum, vbits x, vbits w) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
#else
    sum += (vfloat)(x & 0xffff0000u) * (vfloat)(w & 0xffff0000u);
    return sum + (vfloat)(x << 16) * (vfloat)(w << 16);
#endif
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    for (int pair = 0; pair < GROUP / 2; pair++) {
      vbits w[2 * P];
      UNROLL for (int v = 0; v < 2 * P; v++) w[v] = panels.template vector<vbits>(v);
      panels.template advance<2 * sizeof(vbits)>();
      UNROLL for (int r = 0; r < R; r++) {
        vbits x = load<uint32_t>(rows + r * ROW_BYTES + pair * 4) + vbits{};
        UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = add(sums[r][v], x, w[v]);
      }
    }
  }
};
#endif
