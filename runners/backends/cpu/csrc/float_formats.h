// Weight formats whose arithmetic is float32.
#pragma once

#include "panels.h"

struct Float32 {
  static constexpr int BITS = 24, GROUP = 16, ROW_BYTES = GROUP * 4, PANEL_BYTES = GROUP * 2 * LANES * 4;

  static INLINE void pack_row(const float* x, char* to) { std::memcpy(to, x, ROW_BYTES); }

  template <int P>
  static INLINE void load_pair(const Panels<P>& panels, int k, int p, vfloat* pair) {
    UNROLL for (int v = 0; v < 2; v++)
      pair[v] = panels.template vector<vfloat>(2 * p + v, k * 2 * sizeof(vfloat));
  }

  template <int R, int P, class Format = Float32>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    constexpr int STEP = 2;
    for (const char* end = rows + ROW_BYTES; rows < end; rows += STEP * 4) {
      UNROLL for (int k = 0; k < STEP; k++) {
        vfloat w[2 * P];
        UNROLL for (int p = 0; p < P; p++) Format::load_pair(panels, k, p, w + 2 * p);
        UNROLL for (int r = 0; r < R; r++) {
          vfloat x = splat(load<float>(rows + r * ROW_BYTES + k * 4));
          UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = mul_add(x, w[v], sums[r][v]);
        }
      }
      panels.template advance<Format::PANEL_BYTES * STEP / GROUP>();
    }
  }
};

// Weights kept as bfloat16 and widened in registers: Float32's results from half the bytes.
// A 32-bit lane has the first vector's weight in its low half and the second's in its high half.
struct WidenedBfloat16 : Float32 {
  static constexpr int PANEL_BYTES = Float32::PANEL_BYTES / 2;

  template <int P>
  static INLINE void load_pair(const Panels<P>& panels, int k, int p, vfloat* pair) {
    vbits both = panels.template vector<vbits>(2 * p, k * sizeof(vbits));
#if LANES == 8 && defined(__AVX2__)
    asm("" : "+x"(both));  // Without this, the compiler loads it twice.
#endif
    pair[0] = (vfloat)(both << 16);
    pair[1] = (vfloat)(both & 0xffff0000u);
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, Panels<P>& panels, vfloat (&sums)[R][2 * P]) {
    Float32::multiply<R, P, WidenedBfloat16>(rows, panels, sums);
  }
};
