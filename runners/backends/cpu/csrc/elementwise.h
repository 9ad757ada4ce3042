// Row-wise operations that cannot be fused into a linear operation.
#pragma once

#include <algorithm>

#include "norm.h"
#include "pool.h"

// Normalize and Scale in ops.py must match these two structs. `out` may be any of the inputs.
struct Normalize {
  const float* x;
  const float* gain;
  const float* shift;
  float* out;
  int32_t width;
  float epsilon;
};

// out = soft_cap(x * factor, softcap) * gate + add, where a null pointer or a cap of 0 does nothing.
struct Scale {
  const float* x;
  const float* gate;  // [rows][gate_width], which is 1 or `width`.
  const float* add;
  float* out;
  int32_t width, gate_width, sigmoid;
  float factor, softcap;
};

template <class F>
void for_each_row(Pool& pool, int rows, int width, F f) {
  constexpr int PIECE_VALUES = 16 << 10;
  const int some = ceil_div(PIECE_VALUES, width);
  pool.run(ceil_div(rows, some), [&](int piece) {
    for (int row = piece * some; row < std::min(rows, (piece + 1) * some); row++) f(size_t(row));
  });
}

inline void run(const Normalize& op, Pool& pool, int rows) {
  for_each_row(pool, rows, op.width, [&](size_t row) {
    normalize(op.x + row * op.width, op.out + row * op.width, op.width, op.gain, op.shift, op.epsilon);
  });
}

inline void run(const Scale& op, Pool& pool, int rows) {
  for_each_row(pool, rows, op.width, [&](size_t row) {
    for (int i = 0; i < op.width; i += LANES) {
      const size_t at = row * op.width + i;
      const int left = op.width - i;
      vfloat y = load_first(op.x + at, left) * op.factor;
      if (op.softcap) y = soft_cap(y, op.softcap);
      if (op.gate) {
        vfloat gate = op.gate_width == 1 ? splat(op.gate[row]) : load_first(op.gate + at, left);
        y = op.sigmoid ? gated(y, gate) : y * gate;
      }
      store_first(op.out + at, op.add ? y + load_first(op.add + at, left) : y, left);
    }
  });
}
