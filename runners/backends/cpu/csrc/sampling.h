// Samples a token from each row of scores.
//
// The arithmetic is that of execution/sampling.py, so a seed gives the same token on either path.
// Only the order of the float64 sums differs. No row is sorted: top-p finds its cut-off through a
// histogram of the weights.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "pool.h"

// SAMPLING_ROW in ops.py must match this.
struct SamplingRow {
  const float* scores;
  double uniform, top_p;
  float temperature, min_p;  // A temperature of 0 is greedy.
  int32_t top_k;
  int32_t token;  // The result: -1 if the scores hold a NaN, or their maximum is infinite.
};

namespace sampling {

constexpr int BLOCK = 256;  // Values that are summed or searched together.

// e^x for x <= 0, as a ratio of polynomials. With NumPy's coefficients and order of operations it
// has the bits of NumPy's float32 exp on x86. Results that would be denormal are 0.
INLINE vfloat exponential(vfloat x) {
  const vfloat rounded = mul_add(x, splat(LOG2_E), splat(ROUNDER)), whole = rounded - ROUNDER;
  const vfloat f = mul_add(whole, splat(-1.42860677e-6f), mul_add(whole, splat(-0.693145752f), x));
  vfloat above = splat(5.0827625276e-4f);
  UNROLL for (float c : {6.7578969905e-3f, 5.1145120816e-2f, 0.24736154349f, 0.72576646132f, 1.f})
    above = mul_add(above, f, splat(c));
  const vfloat below = mul_add(mul_add(splat(2.1595093757e-2f), f, splat(-0.27423353904f)), f, splat(1.f));
  return x > -87.f ? (vfloat)((vbits)(above / below) + ((vbits)rounded << 23)) : vfloat{};
}

INLINE bool any(vint mask) {
#if LANES == 8 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#elif LANES == 16 && defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#else
  int32_t found = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) found |= mask[lane];
  return found;
#endif
}

// The first index of the largest score, or -1.
inline int argmax(const float* scores, int count) {
  float best = -INFINITY;
  int best_block = 0;
  vfloat nans{};
  for (int block = 0; block < count; block += BLOCK) {
    const int end = std::min(count, block + BLOCK);
    vfloat peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
    int i = block;
    for (; i + 2 * LANES <= end; i += 2 * LANES) {
      const vfloat a = load(scores + i), b = load(scores + i + LANES);
      peaks[0] = larger(peaks[0], a), peaks[1] = larger(peaks[1], b);
      nans = (vfloat)((vint)nans | (a != a) | (b != b));
    }
    float peak = max_lane(larger(peaks[0], peaks[1]));
    for (; i < end; i++) {
      if (std::isnan(scores[i])) return -1;
      peak = std::max(peak, scores[i]);
    }
    if (peak > best) best = peak, best_block = block;
  }
  if (any((vint)nans) || !std::isfinite(best)) return -1;
  return int(std::find(scores + best_block, scores + count, best) - scores);
}

struct Candidate {
  float score;
  int id;
  bool operator<(const Candidate& other) const {
    return score != other.score ? score > other.score : id < other.id;
  }
};

// The k best of scores - peak, best first, and lowest id first among equals.
inline void top_k(const float* scores, int count, float peak, size_t k, std::vector<Candidate>& best) {
  best.clear();
  float floor = -INFINITY;  // A later score must beat this. One of -infinity has no weight anyway.
  for (int i = 0; i < count; i += LANES) {
    const vfloat shifted = load_first(scores + i, count - i) - peak;
    if (!any(shifted > floor)) continue;
    for (int lane = 0; lane < std::min(LANES, count - i); lane++)
      if (shifted[lane] > floor) best.push_back({shifted[lane], i + lane});
    if (best.size() >= 2 * k + BLOCK) {
      std::nth_element(best.begin(), best.begin() + k - 1, best.end());
      best.resize(k);
      floor = best.back().score;
    }
  }
  std::sort(best.begin(), best.end());
  best.resize(std::min(k, best.size()));
}

// The sum of those of a block's weights that reach the floor.
INLINE double sum_from(const float* weights, float floor) {
  typedef double vdouble __attribute__((vector_size(LANES * 4)));
  typedef float vhalf __attribute__((vector_size(LANES * 2)));
  vdouble sums[4] = {};
  for (int i = 0; i < BLOCK; i += 2 * LANES)
    UNROLL for (int part = 0; part < 4; part++) {
      const vhalf some = load<vhalf>(weights + i + part * LANES / 2);
      sums[part] += __builtin_convertvector(some >= floor ? some : vhalf{}, vdouble);
    }
  const vdouble lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = 0;
  UNROLL for (int lane = 0; lane < LANES / 2; lane++) sum += lanes[lane];
  return sum;
}

// The least weight in the nucleus: the largest weights whose sum first reaches top_p of the total.
inline float nucleus_floor(const float* weights, int padded, double top_p) {
  // The bits of a float from 0 to 1 rank as it does, so their upper part serves as its bin.
  constexpr int SHIFT = 19, BINS = (0x3f800000 >> SHIFT) + 1;
  double total = 0, bins[BINS] = {};
  for (int i = 0; i < padded; i += BLOCK) total += sum_from(weights + i, 0);
  // Weights under this cannot add up to what the nucleus leaves out. In a model's, most are.
  const float negligible = float(0.5 * (1 - top_p) * total / padded);
  for (int i = 0; i < padded; i += LANES)
    if (any(load(weights + i) > negligible))
      UNROLL for (int j = i; j < i + LANES; j++) bins[load<uint32_t>(weights + j) >> SHIFT] += weights[j];

  int bin = BINS - 1;
  double sum = 0;
  for (; bin > 0 && sum + bins[bin] < top_p * total; bin--) sum += bins[bin];
  thread_local std::vector<float> members;
  members.clear();
  for (int i = 0; i < padded; i += LANES)
    if (const vint inside = load<vint>(weights + i) >> SHIFT == bin; any(inside))
      for (int lane = 0; lane < LANES; lane++)
        if (inside[lane]) members.push_back(weights[i + lane]);
  std::sort(members.begin(), members.end(), std::greater<>());
  for (float weight : members)
    if ((sum += weight) >= top_p * total) return weight;
  return members.empty() ? 0 : members.back();  // Rounding has kept the sum just short.
}

// The index at which the running sum of the weights that reach the floor passes its share.
inline int invert(const float* weights, int padded, float floor, double uniform) {
  thread_local std::vector<double> before;
  before.assign(1, 0);
  for (int i = 0; i < padded; i += BLOCK) before.push_back(before.back() + sum_from(weights + i, floor));
  const double wanted = std::min(uniform * before.back(), std::nextafter(before.back(), 0));
  const int block = int(std::upper_bound(before.begin(), before.end(), wanted) - before.begin()) - 1;
  double sum = before[block];
  int found = block * BLOCK;
  for (int i = found; i < (block + 1) * BLOCK && sum <= wanted; i++)
    if (weights[i] >= floor && weights[i] > 0) sum += weights[found = i];
  return found;
}

inline int sample(const SamplingRow& row, int count) {
  const int greedy = argmax(row.scores, count);
  if (greedy < 0 || row.temperature == 0) return greedy;

  thread_local std::vector<Candidate> best;
  thread_local Scratch scratch;
  float* weights = scratch.reserve<float>(round_up(count, BLOCK));
  const float* scores = row.scores;
  float peak = scores[greedy];
  if (row.top_k) {
    top_k(scores, count, peak, row.top_k, best);
    count = int(best.size()), scores = weights, peak = 0;
    for (int i = 0; i < count; i++) weights[i] = best[i].score;
  }
  const int padded = round_up(count, BLOCK);
  const float temperature = row.temperature;
  for (int i = 0; i < count; i += LANES)
    store(weights + i, exponential((load_first(scores + i, count - i) - peak) / temperature));
  std::fill(weights + count, weights + padded, 0.f);

  const float floor = row.top_p < 1 ? nucleus_floor(weights, padded, row.top_p) : 0;
  const int index = invert(weights, padded, std::max(floor, row.min_p), row.uniform);
  return row.top_k ? best[index].id : index;
}

}  // namespace sampling
