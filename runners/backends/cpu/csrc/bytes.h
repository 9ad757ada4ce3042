// What the integer formats share: rounding floats to bytes, and products of four bytes a lane.
//
// Without VNNI, x86 multiplies bytes at full rate only if the products are summed in 16 bits. Each
// such short sum covers a half of the inputs: 0 and 1 of every four, or 2 and 3. A format bounds
// the Euclidean length of each half, so that by Cauchy-Schwarz the sum fits. One operand carries an
// offset that makes it unsigned, and a sum starts at minus the offset's share, so it may wrap on
// the way but ends exact. Other instruction sets sum in 32 bits, and so use the bytes' whole range.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool SHORT_SUMS = true;
#else
constexpr bool SHORT_SUMS = false;
#endif

// Arm multiplies signed bytes by signed ones, and so needs no offset.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool OFFSET_BYTES = false;
#else
constexpr bool OFFSET_BYTES = true;
#endif

constexpr int ROTATED_INPUTS = 64;

// Multiplies a group of inputs by an orthogonal matrix: fixed signs, then a Hadamard transform.
// Done to both weights and activations it leaves their product as it was, and spreads out the few
// large values that would otherwise set the scale of the whole group.
INLINE void rotate_group(const float* x, float* to) {
  constexpr int COUNT = ROTATED_INPUTS / LANES;
  constexpr uint64_t SIGNS = 0x9e3779b97f4a7c15;
  vfloat v[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) {
    vfloat factor{};
    UNROLL for (int lane = 0; lane < LANES; lane++)
      factor[lane] = SIGNS >> (i * LANES + lane) & 1 ? -0.125f : 0.125f;
    v[i] = load(x + i * LANES) * factor;
    UNROLL for (int level = 0; level < __builtin_ctz(LANES); level++) {
      vfloat other{}, sign{};
      UNROLL for (int lane = 0; lane < LANES; lane++)
        other[lane] = v[i][lane ^ 1 << level], sign[lane] = lane >> level & 1 ? -1 : 1;
      v[i] = mul_add(v[i], sign, other);
    }
  }
  UNROLL for (int level = 0; level < __builtin_ctz(COUNT); level++)
    UNROLL for (int i = 0; i < COUNT; i++)
      if (const int j = i ^ 1 << level; i < j) {
        const vfloat sum = v[i] + v[j];
        v[j] = v[i] - v[j], v[i] = sum;
      }
  UNROLL for (int i = 0; i < COUNT; i++) store(to + i * LANES, v[i]);
}

INLINE vfloat magnitude(vfloat v) { return (vfloat)((vbits)v & 0x7fffffffu); }

// Writes the bytes x / scale + offset. The scale, which it returns, leaves `size` nowhere above
// 127; and with short sums, neither half longer than `longest`.
template <int COUNT, class F>
INLINE float round_to_bytes(const float* x, void* bytes, int offset, float longest, F size) {
  vfloat squares{}, peaks{};
  UNROLL for (int i = 0; i < COUNT; i += LANES) {
    vfloat v = load(x + i);
    squares = mul_add(v, v, squares);
    peaks = larger(peaks, size(v));
  }
  quad sums = fold_to_quad(squares, [](auto a, auto b) { return a + b; });
  float length = !SHORT_SUMS ? 0 : std::sqrt(std::max(sums[0] + sums[1], sums[2] + sums[3]));
  float scale = std::max(length * (1 / longest), max_lane(peaks) * (1.f / 127));
  const float inverse = scale > 1e-18f ? 1 / scale : 0;  // Below that, squares underflow.
  auto rounded = [&](int i) { return (vint)(load(x + i) * inverse + (ROUNDER + offset)) & 255; };
  char* to = static_cast<char*>(bytes);
#if LANES == 8 && defined(__AVX2__)
  UNROLL for (int i = 0; i < COUNT; i += 32) {
    __m256i low = _mm256_packus_epi32((__m256i)rounded(i), (__m256i)rounded(i + 8));
    __m256i high = _mm256_packus_epi32((__m256i)rounded(i + 16), (__m256i)rounded(i + 24));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(to + i, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
  }
#else
  typedef uint8_t narrow __attribute__((vector_size(LANES)));
  for (int i = 0; i < COUNT; i += LANES) store(to + i, __builtin_convertvector(rounded(i), narrow));
#endif
  return scale;
}

// Where a sum starts, as a lane's bits: minus what an offset on the other operand will add to the
// products with these signed bytes.
template <int COUNT>
INLINE uint32_t sum_start(const int8_t* bytes, int offset) {
  int halves[2] = {};
  for (int k = 0; k < COUNT; k += 4)
    halves[0] -= bytes[k] + bytes[k + 1], halves[1] -= bytes[k + 2] + bytes[k + 3];
  if (!SHORT_SUMS) return (halves[0] + halves[1]) * offset;
  return uint16_t(halves[0] * offset) | uint32_t(halves[1] * offset) << 16;
}

// Adds the four products in each lane. With OFFSET_BYTES, the first operand's bytes are unsigned.
INLINE vint add_byte_products(vint sum, vint first, vint second) {
#if defined(__AVX512VNNI__)
  return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)first, (__m512i)second);
#elif defined(__AVX2__) && defined(EMULATE)
  for (int i = 0; i < LANES * 4; i += 32) {  // The same instructions, on a part at a time.
    auto part = [&](const vint& v) { return load<__m256i>((const char*)&v + i); };
    store((char*)&sum + i, _mm256_add_epi16(part(sum), _mm256_maddubs_epi16(part(first), part(second))));
  }
  return sum;
#elif defined(__AVX2__)
  // From intrinsics, compilers regroup the additions and copy every sum between registers.
  vint products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(first), "v"(second));
  return sum;
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)first, (int8x16_t)second);
#else
  UNROLL for (int bit = 0; bit < 32; bit += 8)
    sum += (first >> bit & 255) * ((vint)((vbits)second << (24 - bit)) >> 24);
  return sum;
#endif
}

INLINE vfloat end_sum(vint sum) {
#if LANES == 16 && defined(__AVX512BW__)
  if (SHORT_SUMS) sum = (vint)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
#elif LANES == 8 && defined(__AVX2__)
  sum = (vint)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#else
  if (SHORT_SUMS) sum = ((vint)((vbits)sum << 16) >> 16) + (sum >> 16);
#endif
  return __builtin_convertvector(sum, vfloat);
}

// Replaces each byte, which must be under 16, by that entry of a table.
INLINE vint look_up_bytes(const uint8_t (&table)[16], vint indices) {
#if LANES == 16 && defined(__AVX512BW__)
  return (vint)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
#elif LANES == 8 && defined(__AVX2__)
  return (vint)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
  return (vint)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  uint8_t bytes[LANES * 4];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<vint>(bytes);
#endif
}
