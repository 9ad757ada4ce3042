// Weight formats whose arithmetic is float32.
//
// Weights are packed in panels of two vectors of output columns. The input axis is padded to a
// multiple of a format's GROUP, and a format says how to do three things with one group:
//   ROW_BYTES, pack_row   keep one row of activations
//   PANEL_BYTES           keep one panel of weights (packing.py writes these)
//   multiply              add the products of R rows and P panels to their sums
// Every sum takes its terms in input order, whatever R and P are. That is why a row's result does
// not depend on its batch.
#pragma once

#include "simd.h"

struct Float32 {
  static constexpr int GROUP = 16, ROW_BYTES = GROUP * 4, PANEL_BYTES = GROUP * 2 * LANES * 4;

  static INLINE void pack_row(const float* x, char* to) { std::memcpy(to, x, ROW_BYTES); }

  static INLINE void load_pair(const char* panel, int k, vfloat& first, vfloat& second) {
    first = load(panel + k * 2 * sizeof(vfloat));
    second = load(panel + (k * 2 + 1) * sizeof(vfloat));
  }

  template <int R, int P, class Format = Float32>
  static INLINE void multiply(const char* rows, const char* panel, size_t panel_stride,
                              vfloat (&sums)[R][2 * P]) {
    _Pragma("GCC unroll 4") for (int k = 0; k < GROUP; k++) {
      vfloat w[2 * P];
      UNROLL for (int p = 0; p < P; p++)
        Format::load_pair(panel + p * panel_stride, k, w[2 * p], w[2 * p + 1]);
      UNROLL for (int r = 0; r < R; r++) {
        vfloat x = splat(load<float>(rows + r * ROW_BYTES + k * 4));
        UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = mul_add(x, w[v], sums[r][v]);
      }
    }
  }
};

// Weights kept as bfloat16 and widened in registers: Float32's results from half the bytes.
// A 32-bit lane has the first vector's weight in its low half and the second's in its high half.
struct WidenedBfloat16 : Float32 {
  static constexpr int PANEL_BYTES = Float32::PANEL_BYTES / 2;

  static INLINE void load_pair(const char* panel, int k, vfloat& first, vfloat& second) {
    vbits both = load<vbits>(panel + k * sizeof(vbits));
    first = (vfloat)(both << 16);
    second = (vfloat)(both & 0xffff0000u);
  }

  template <int R, int P>
  static INLINE void multiply(const char* rows, const char* panel, size_t panel_stride,
                              vfloat (&sums)[R][2 * P]) {
    Float32::multiply<R, P, WidenedBfloat16>(rows, panel, panel_stride, sums);
  }
};
