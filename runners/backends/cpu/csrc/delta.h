// A gated delta layer: a short causal convolution, a recurrence over each head's memory, and a
// gated norm. Tokens go one at a time, so a result does not depend on how a sequence is chunked.
#pragma once

#include <algorithm>

#include "norm.h"
#include "pool.h"

// A gated delta operation. Delta in ops.py must match it.
struct Delta {
  // A row is queries and keys, [key_heads][key_dim] each; values and gates, [heads][value_dim]
  // each; and write strengths and time steps, [heads] each. The kernel overwrites it.
  float* x;
  float* out;  // [rows][heads][value_dim]
  // A slot is the last inputs, [taps - 1][channels], and the memory, [heads][key_dim][value_dim].
  float* states;
  const int32_t* slots;  // [rows]; a sequence's rows are adjacent and ascending.
  const float* filter;   // [taps][channels]
  const float* rates;    // [heads]; the logarithm of the decay for each unit of time.
  const float* step_bias;
  const float* gain;  // [value_dim]
  int64_t slot_stride;
  int32_t key_heads, heads, key_dim, value_dim, taps;
  float epsilon;
};

class DeltaKernel {
 public:
  explicit DeltaKernel(const Delta& op)
      : op_(op),
        keys_(op.key_heads * op.key_dim),
        values_(op.heads * op.value_dim),
        channels_(2 * keys_ + values_),
        width_(channels_ + values_ + 2 * op.heads) {}

  void run(Pool& pool, int rows) const {
    std::vector<int> edges;
    for (int row = 0; row <= rows; row++)
      if (row == 0 || row == rows || op_.slots[row] != op_.slots[row - 1]) edges.push_back(row);
    auto spread = [&](int pieces, auto work) {
      pool.run((edges.size() - 1) * pieces,
               [&](int i) { (this->*work)(edges[i / pieces], edges[i / pieces + 1], i % pieces); });
    };
    spread(ceil_div(channels_, BAND), &DeltaKernel::convolve);
    spread(op_.heads, &DeltaKernel::recur);
  }

 private:
  // A head's memory is updated in strips of so many vectors, whose sums hide an addition's latency.
  static constexpr int BAND = 512, STRIP = 4;

  // What one head has of one row.
  struct Token {
    const float *query, *key, *value;
    float* out;
    float strength, decay, key_scale, query_scale;
  };

  float* state(int row) const { return op_.states + op_.slots[row] * op_.slot_stride; }

  void convolve(int first, int end, int band) const {
    for (int row = first; row < end; row++)
      for (int c = band * BAND; c < std::min(channels_, (band + 1) * BAND); c += LANES) {
        const int left = channels_ - c;
        float *x = op_.x + row * width_ + c, *past = state(row) + c;
        vfloat sum{};
        for (int tap = 0; tap < op_.taps; tap++) {
          vfloat input = load_first(tap + 1 < op_.taps ? past + tap * channels_ : x, left);
          sum = mul_add(input, load_first(op_.filter + tap * channels_ + c, left), sum);
          if (tap) store_first(past + (tap - 1) * channels_, input, left);
        }
        store_first(x, silu(sum), left);
      }
  }

  void recur(int first, int end, int head) const {
    const int dk = op_.key_dim, dv = op_.value_dim;
    float* memory = state(first) + (op_.taps - 1) * channels_ + size_t(head) * dk * dv;
    for (int row = first; row < end; row++) {
      const float* x = op_.x + row * width_;
      const float *query = x + head / (op_.heads / op_.key_heads) * dk, *key = query + keys_;
      const float *value = x + 2 * keys_ + head * dv, *gate = value + values_;
      const float* scalars = x + channels_ + values_ + head;
      const float strength = 1 / (1 + std::exp(-scalars[0]));
      const float step = scalars[op_.heads] + op_.step_bias[head];
      const float decay = std::exp(op_.rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));
      const float key_scale = 1 / std::sqrt(dot(key, key, dk) + 1e-6f);
      const float query_scale = 1 / std::sqrt((dot(query, query, dk) + 1e-6f) * dk);
      float* out = op_.out + size_t(row) * values_ + head * dv;
      const Token token{query, key, value, out, strength, decay, key_scale, query_scale};
      int v = 0;
      for (; v + STRIP * LANES <= dv; v += STRIP * LANES) update<STRIP>(memory, token, v, LANES);
      for (; v < dv; v += LANES) update<1>(memory, token, v, dv - v);
      normalize(out, out, dv, op_.gain, nullptr, op_.epsilon);
      for (int v = 0; v < dv; v += LANES)
        store_first(out + v, load_first(out + v, dv - v) * silu(load_first(gate + v, dv - v)), dv - v);
    }
  }

  // Writes a token to V vectors of a memory's columns, each of `lanes` values, and reads its result.
  template <int V>
  INLINE void update(float* memory, const Token& token, int column, int lanes) const {
    const int dk = op_.key_dim, dv = op_.value_dim;
    const Token own = token;  // A copy, which no store can change.
    memory += column;
    vfloat change[V] = {}, result[V] = {};
    for (int k = 0; k < dk; k++)
      UNROLL for (int v = 0; v < V; v++)
        change[v] = mul_add(load_first(memory + k * dv + v * LANES, lanes), splat(own.key[k]), change[v]);
    UNROLL for (int v = 0; v < V; v++) {
      const vfloat recalled = change[v] * (own.decay * own.key_scale);
      change[v] = (load_first(own.value + column + v * LANES, lanes) - recalled) * own.strength * own.key_scale;
    }
    for (int k = 0; k < dk; k++, memory += dv) {
      const vfloat key = splat(own.key[k]), query = splat(own.query[k]);
      UNROLL for (int v = 0; v < V; v++) {
        const vfloat cell = mul_add(change[v], key, load_first(memory + v * LANES, lanes) * own.decay);
        store_first(memory + v * LANES, cell, lanes);
        result[v] = mul_add(cell, query, result[v]);
      }
    }
    UNROLL for (int v = 0; v < V; v++) store_first(own.out + column + v * LANES, result[v] * own.query_scale, lanes);
  }

  const Delta& op_;
  const int keys_, values_, channels_;
  const size_t width_;
};

inline void run(const Delta& op, Pool& pool, int rows) { DeltaKernel(op).run(pool, rows); }
