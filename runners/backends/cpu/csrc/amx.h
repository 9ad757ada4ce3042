// Intel's Advanced Matrix Extensions: eight tile registers of up to 16 rows of 64 bytes.
//
// A product adds A @ B to C. A row of A holds one row's inputs. A row of B holds 32 bits of inputs
// for each of 16 columns, as a vector of a panel does. Each sum of C depends only on its own row and
// column, so the rows that pad a tile may hold anything.
#pragma once

#include "bfloat16.h"

namespace amx {

constexpr int ROWS = 16, ROW_BYTES = 64, BYTES = ROWS * ROW_BYTES;

// The roles of the registers: two tiles of rows, two of columns, and the four blocks of their sums.
enum Tile { C00, C01, C10, C11, A0, A1, B0, B1 };

#if !defined(EMULATE)

// While it lives, this thread's A and C tiles have `rows` rows.
struct Tiles {
  explicit Tiles(int rows = ROWS) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int t = C00; t <= B1; t++) config.row_bytes[t] = ROW_BYTES, config.rows[t] = t < B0 ? rows : ROWS;
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~Tiles() { asm volatile("tilerelease"); }  // Or the system saves them at every context switch.
};

template <Tile T>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(T));
}

// With ONCE, the rows pass through the first-level cache and displace little of what it holds.
template <Tile T, bool ONCE = false>
INLINE void load(const void* from, size_t stride = ROW_BYTES) {
  if (ONCE) asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(T) : "memory");
  else asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(T) : "memory");
}

template <Tile T>
INLINE void store(void* to, size_t stride = ROW_BYTES) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(T) : "memory");
}

template <Tile C, Tile A, Tile B>
INLINE void add_pair_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

// A's bytes are unsigned, and B's signed.
template <Tile C, Tile A, Tile B>
INLINE void add_byte_products() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

#else  // The same in vectors, for the tests on other processors.

inline thread_local vbits registers[8][ROWS];
inline thread_local int height;

struct Tiles {
  explicit Tiles(int rows = ROWS) { height = rows; }
  ~Tiles() { height = 0; }
};

template <Tile T>
void zero() {
  std::memset(registers[T], 0, BYTES);
}

template <Tile T, bool ONCE = false>
void load(const void* from, size_t stride = ROW_BYTES) {
  for (int r = 0; r < (T < B0 ? height : ROWS); r++) registers[T][r] = ::load<vbits>((const char*)from + r * stride);
}

template <Tile T>
void store(void* to, size_t stride = ROW_BYTES) {
  for (int r = 0; r < height; r++) ::store((char*)to + r * stride, registers[T][r]);
}

template <Tile C, Tile A, Tile B>
void add_pair_products() {
  for (int r = 0; r < height; r++)
    for (int k = 0; k < ROWS; k++)
      registers[C][r] = (vbits)::add_pair_products((vfloat)registers[C][r], registers[A][r][k] + vbits{}, registers[B][k]);
}

template <Tile C, Tile A, Tile B>
void add_byte_products() {
  for (int r = 0; r < height; r++)
    for (int k = 0; k < ROWS; k++)
      for (int bit = 0; bit < 32; bit += 8)
        registers[C][r] += (registers[A][r][k] >> bit & 255) * (vbits)((vint)(registers[B][k] << (24 - bit)) >> 24);
}

#endif

// A block of sums of two tiles of columns, by one tile of rows or, if TALL, by two.
template <bool TALL>
struct Block {
  static INLINE void zero() {
    amx::zero<C00>(), amx::zero<C01>();
    if (TALL) amx::zero<C10>(), amx::zero<C11>();
  }

  static INLINE void load(const float* from, size_t stride) {
    amx::load<C00>(from, stride * 4), amx::load<C01>(from + LANES, stride * 4);
    from += ROWS * stride;
    if (TALL) amx::load<C10>(from, stride * 4), amx::load<C11>(from + LANES, stride * 4);
  }

  static INLINE void store(float* to, size_t stride) {
    amx::store<C00>(to, stride * 4), amx::store<C01>(to + LANES, stride * 4);
    to += ROWS * stride;
    if (TALL) amx::store<C10>(to, stride * 4), amx::store<C11>(to + LANES, stride * 4);
  }

  // Adds the products of 32 bfloat16 inputs. The columns' two tiles alternate, row by row.
  template <bool ROWS_ONCE, bool COLUMNS_ONCE>
  static INLINE void multiply(const char* rows, size_t stride, const char* columns) {
    amx::load<A0, ROWS_ONCE>(rows, stride);
    amx::load<B0, COLUMNS_ONCE>(columns, 2 * ROW_BYTES);
    add_pair_products<C00, A0, B0>();
    amx::load<B1, COLUMNS_ONCE>(columns + ROW_BYTES, 2 * ROW_BYTES);
    add_pair_products<C01, A0, B1>();
    if (!TALL) return;
    amx::load<A1, ROWS_ONCE>(rows + ROWS * stride, stride);
    add_pair_products<C10, A1, B0>();
    add_pair_products<C11, A1, B1>();
  }
};

}  // namespace amx
