// A mixture of experts: each row adds the weighted results of the few that its logits choose.
// Experts take their turns in a fixed order, so a row's result does not depend on its batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "linear.h"

// A mixture-of-experts operation. FusedMoe in ops.py must match it.
struct FusedMoe {
  const float* x;       // [rows][width]
  const float* logits;  // [rows][experts]
  const Linear* halves;  // [experts][up, down], with no buffers.
  float* out;            // The experts' results are added to this.
  const float* scales;   // [experts]; a factor for each one's results, or null.
  int32_t experts, top_k, renormalize;
};

void run(const Linear& op, Pool& pool, int rows, Adapters adapters);

inline void run(const FusedMoe& op, Pool& pool, int rows) {
  struct Share {
    size_t row;
    float weight;
  };
  std::vector<std::vector<Share>> shares(op.experts);
  std::vector<int> order(op.experts);
  for (size_t row = 0; row < size_t(rows); row++) {
    auto logit = [&](int i) { return std::fmax(op.logits[row * op.experts + i], -INFINITY); };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + op.top_k, order.end(),
                      [&](int a, int b) { return logit(a) != logit(b) ? logit(a) > logit(b) : a < b; });
    auto odds = [&](int place) { return std::exp(logit(order[place]) - logit(order[0])); };
    float total = 0;
    for (int i = 0; i < (op.renormalize ? op.top_k : op.experts); i++) total += odds(i);
    for (int i = 0; i < op.top_k; i++)
      shares[order[i]].push_back({row, odds(i) / total * (op.scales ? op.scales[order[i]] : 1)});
  }

  static thread_local Scratch scratch;
  for (int expert = 0; expert < op.experts; expert++) {
    const size_t count = shares[expert].size();
    if (!count) continue;
    Linear up = op.halves[2 * expert], down = op.halves[2 * expert + 1];
    const int width = up.inputs;
    float* own = scratch.reserve<float>(count * (width + up.outputs));
    up.x = down.out = own, down.x = up.out = own + count * width;
    for (size_t i = 0; i < count; i++)
      std::copy_n(op.x + shares[expert][i].row * width, width, own + i * width);
    run(up, pool, count, nullptr);
    run(down, pool, count, nullptr);
    for (auto [row, weight] : shares[expert]) {
      for (int i = 0; i < width; i += LANES) {
        float* to = op.out + row * width + i;
        const int left = width - i;
        store_first(to, mul_add(load_first(own + i, left), splat(weight), load_first(to, left)), left);
      }
      own += width;
    }
  }
}
