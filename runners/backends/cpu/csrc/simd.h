// Vectors of LANES floats, and the few functions that the kernels need on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vfloat __attribute__((vector_size(LANES * 4)));
typedef int32_t vint __attribute__((vector_size(LANES * 4)));
typedef uint32_t vbits __attribute__((vector_size(LANES * 4)));

// The rows of a register tile. With two vectors a row, they fill three quarters of the registers.
#if LANES == 16 || defined(__aarch64__)
constexpr int TILE_ROWS = 12;
#else
constexpr int TILE_ROWS = 6;
#endif

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class V = vfloat>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// These two touch only the first `count` lanes, or all of them if `count` is larger.
INLINE vfloat load_first(const float* from, int count) {
  if (count >= LANES) return load(from);
  float lanes[LANES] = {};
  for (int i = 0; i < count; i++) lanes[i] = from[i];
  return load(lanes);
}

INLINE void store_first(float* to, vfloat v, int count) {
  if (count >= LANES) return store(to, v);
  float lanes[LANES];
  store(lanes, v);
  for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE vfloat splat(float x) { return x - vfloat{}; }

INLINE vint lane_numbers() {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<vint>(numbers);
}

INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Returns b if either is NaN, so pass the value whose NaN should spread as b.
INLINE vfloat larger(vfloat a, vfloat b) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_max_ps(a, b);  // Compilers otherwise compare and blend.
#elif LANES == 8 && defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE vfloat smaller(vfloat a, vfloat b) { return a < b ? a : b; }

typedef float quad __attribute__((vector_size(16)));

// These two combine lanes in a fixed order. Lane i ends in place i % 4 of a quad.
template <class F>
INLINE quad fold_to_quad(vfloat v, F combine) {
  quad parts[LANES / 4];
  std::memcpy(parts, &v, sizeof v);
  UNROLL for (int i = 1; i < LANES / 4; i++) parts[0] = combine(parts[0], parts[i]);
  return parts[0];
}

template <class F>
INLINE float fold(vfloat v, F combine) {
  quad q = fold_to_quad(v, combine);
  return combine(combine(q[0], q[2]), combine(q[1], q[3]));
}

INLINE float sum_lanes(vfloat v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

INLINE float max_lane(vfloat v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this leaves a float's nearest integer in the low bits of the sum.
constexpr float ROUNDER = 12582912.f;
constexpr float LOG2_E = 1.44269504089f;

// 2^x for x up to 127, and exactly 1 at 0. It is within two units in the last place; or if ROUGH,
// within 0.011%, which is finer than bfloat16. The floor keeps the exponent from wrapping.
template <bool ROUGH = false>
INLINE vfloat power_of_two(vfloat x) {
#if LANES == 16 && defined(__AVX512DQ__)
  if (ROUGH) {  // Two instructions split off the whole part and apply it, and need no floor.
    const vfloat f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vfloat p = splat(0.07706704f);
    UNROLL for (float c : {0.22764498f, 0.69511679f, 1.f}) p = mul_add(p, f, splat(c));
    return _mm512_scalef_ps(p, x);
  }
#endif
  x = larger(splat(-100.f), x);
  vfloat rounded = x + ROUNDER;
  vfloat f = x - (rounded - ROUNDER);
  vfloat p = splat(ROUGH ? 0.05500893f : 1.5403530e-4f);
  if (ROUGH) {
    UNROLL for (float c : {0.24221096f, 0.69328293f, 1.f}) p = mul_add(p, f, splat(c));
  } else {  // The Taylor series of e^(f ln 2), for |f| <= 1/2.
    UNROLL for (float c : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
      p = mul_add(p, f, splat(c));
  }
  return (vfloat)((vbits)p + ((vbits)rounded << 23));
}

// x * sigmoid(t)
template <bool ROUGH = false>
INLINE vfloat gated(vfloat x, vfloat t) {
#if LANES == 16 && defined(__AVX512F__)
  if (ROUGH) return x * _mm512_rcp14_ps(1.f + power_of_two<true>(t * -LOG2_E));
#endif
  return x / (1.f + power_of_two(smaller(splat(126.f), t * -LOG2_E)));
}

INLINE vfloat silu(vfloat x) { return gated(x, x); }

// cap * tanh(x / cap)
INLINE vfloat soft_cap(vfloat x, float cap) { return gated(splat(2 * cap), x * (2 / cap)) - cap; }

// GELU within 0.0002, from a polynomial for the normal distribution up to 4 deviations.
INLINE vfloat rough_gelu(vfloat x) {
  const vfloat t = smaller(x, splat(4.f)), square = t * t;
  vfloat p = splat(2.25884253e-8f);
  UNROLL for (float c : {-1.58883812e-6f, 4.77641017e-5f, -8.1218951e-4f, 8.76370053e-3f, -0.0645544321f, 0.397870279f})
    p = mul_add(p, square, splat(c));
  // The tail is exactly zero, since a gated activation multiplies it by a value that may be large.
  return x <= -4.f ? vfloat{} : x * mul_add(p, t, splat(0.5f));
}

// It is within 0.0005 of GELU itself. Only AVX-512 has a rough sigmoid that is quicker than that one's polynomial.
template <bool ROUGH = false>
INLINE vfloat gelu_tanh(vfloat x) {
  if (ROUGH && LANES < 16) return rough_gelu(x);
  return gated<ROUGH>(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.5957691216f)));
}

// With formula 7.1.26 of Abramowitz and Stegun for the normal distribution's tail, within 1e-7.
template <bool ROUGH = false>
INLINE vfloat gelu(vfloat x) {
  if (ROUGH) return rough_gelu(x);
  vfloat t = 1.f / mul_add(larger(-x, x), splat(0.231641888f), splat(1.f));
  vfloat p = splat(0.5307027145f);
  UNROLL for (float c : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f})
    p = mul_add(p, t, splat(c));
  vfloat tail = p * t * power_of_two(x * x * (-0.5f * LOG2_E));
  return x * (x > 0 ? 1.f - tail : tail);
}

inline float dot(const float* a, const float* b, int width) {
  vfloat sum{};
  for (int i = 0; i < width; i += LANES)
    sum = mul_add(load_first(a + i, width - i), load_first(b + i, width - i), sum);
  return sum_lanes(sum);
}

// Calls f with `count` as a compile-time constant, so that its loops over registers unroll.
template <int MOST, class F>
INLINE void with_constant(int count, F f) {
  if (count == MOST)
    f(std::integral_constant<int, MOST>{});
  else if constexpr (MOST > 1)
    with_constant<MOST - 1>(count, f);
}

// Calls f(0) to f(COUNT - 1), unrolled four at a time. GCC's own partial unrolling spills a tile's
// sums, and a whole group unrolled is slower too.
template <int COUNT, class F>
INLINE void in_fours(F f) {
  for (size_t first = 0; first < COUNT; first += 4) UNROLL for (size_t i = 0; i < 4; i++) f(first + i);
}

// While it lives, this thread takes denormal floats for zero. GELU's tail makes up to half of a
// layer's inputs denormal, and some x86 processors handle each of those in microcode.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Memory that grows on demand and starts on a cache line.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};
