// RMS and layer normalisation of one row.
#pragma once

#include <cmath>

#include "simd.h"

// With a shift this is a layer norm, and without one an RMS norm. `out` may be `x`.
inline void normalize(const float* x, float* out, int width, const float* gain, const float* shift,
                      float epsilon) {
  float mean = 0;
  if (shift) {
    vfloat sum{};
    for (int i = 0; i < width; i += LANES) sum += load_first(x + i, width - i);
    mean = sum_lanes(sum) / width;
  }
  vfloat squares{};
  for (int i = 0; i < width; i += LANES) {
    vfloat centred = lane_numbers() < width - i ? load_first(x + i, width - i) - mean : vfloat{};
    squares = mul_add(centred, centred, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
  for (int i = 0; i < width; i += LANES) {
    int left = width - i;
    vfloat y = (load_first(x + i, left) - mean) * scale * load_first(gain + i, left);
    store_first(out + i, shift ? y + load_first(shift + i, left) : y, left);
  }
}
