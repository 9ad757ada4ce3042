// Attention over paged KV: writes the rows' keys and values to their pages, then attends.
//
// Keys are taken in chunks that start at fixed positions, and every sum runs in key order. A query
// therefore gets the same bits whether it is decoded alone or prefilled with others.
#pragma once

#include <algorithm>

#include "norm.h"
#include "pool.h"

constexpr int BLOCK_TOKENS = 16;

// An attention operation. Attention in ops.py must match it.
struct Attention {
  // [rows][heads + 2 * kv_heads][head_dim]; overwritten. To attend to other rows' keys, one
  // operation has no query heads and only stores, and another has only query heads.
  float* qkv;
  float* out;  // [rows][heads][head_dim]
  // A page holds one head of one block: keys as [padded_dim][BLOCK_TOKENS], then values as
  // [BLOCK_TOKENS][padded_dim].
  float* pages;
  const int32_t* positions;     // [rows]; a sequence's rows are adjacent and ascending.
  const int32_t* table_starts;  // [rows]; where the row's sequence starts in block_tables.
  const int32_t* visible;       // [rows]; a row sees the keys before this one. These ascend too.
  const int32_t* skipped;       // [rows]; a row skips this many first keys, fewer than a block.
  const int32_t* block_tables;
  const float* rotation;    // [rows][cos, sin][rotary_dim / 2], or null.
  const float* query_gain;  // The gain of an RMS norm of each head, or null.
  const float* key_gain;
  int64_t block_stride, head_stride;
  int32_t heads, kv_heads, head_dim, padded_dim, rotary_dim, stores;
  float epsilon;
};

class AttentionKernel {
 public:
  AttentionKernel(const Attention& op, int rows)
      : op_(op), rows_(rows), group_(op.heads / op.kv_heads), stored_(op.stores * op.kv_heads) {}

  void run(Pool& pool) {
    pool.run(ceil_div(rows_, BLOCK_TOKENS), [&](int piece) {
      for (int row = piece * BLOCK_TOKENS; row < std::min(rows_, (piece + 1) * BLOCK_TOKENS); row++)
        write_row(row);
    });
    std::vector<Piece> pieces;
    for (int row = 0, end; row < rows_; row = end) {
      for (end = row; end < rows_ && op_.table_starts[end] == op_.table_starts[row];) end++;
      for (int head = 0; head < op_.kv_heads; head++)
        for (int query = row * group_; query < end * group_; query += PIECE_QUERIES)
          pieces.push_back({head, query, std::min(PIECE_QUERIES, end * group_ - query)});
    }
    // Later queries see more keys, so they go first, and short pieces fill the gaps at the end.
    pool.run(pieces.size(), [&](int piece) { attend(pieces[pieces.size() - 1 - piece]); });
  }

 private:
  static constexpr int CHUNK = 256, PIECE_QUERIES = 96;
  static constexpr int SCORE_STRIDE = CHUNK + 2 * LANES;

  // Queries that share a KV head, numbered row * group + place in the group.
  struct Piece {
    int kv_head, first, count;
  };

  // The running softmax of one query.
  struct Softmax {
    vfloat sum;  // Its lanes are added up at the end.
    float max;
  };

  float* page(const int32_t* table, int position, int kv_head) const {
    return op_.pages + table[position / BLOCK_TOKENS] * op_.block_stride + kv_head * op_.head_stride;
  }

  float* head_of(int row, int head) const {
    return op_.qkv + (size_t(row) * (op_.heads + 2 * stored_) + head) * op_.head_dim;
  }

  void write_row(int row) const {
    const int dim = op_.head_dim, half = op_.rotary_dim / 2, position = op_.positions[row];
    for (int head = 0; head < op_.heads + stored_; head++) {
      float* x = head_of(row, head);
      if (const float* gain = head < op_.heads ? op_.query_gain : op_.key_gain)
        normalize(x, x, dim, gain, nullptr, op_.epsilon);
      if (!op_.rotation) continue;
      const float* angles = op_.rotation + size_t(row) * op_.rotary_dim;
      for (int i = 0; i < half; i += LANES) {
        int left = half - i;
        vfloat cos = load_first(angles + i, left), sin = load_first(angles + half + i, left);
        vfloat a = load_first(x + i, left), b = load_first(x + half + i, left);
        store_first(x + i, a * cos - b * sin, left);
        store_first(x + half + i, b * cos + a * sin, left);
      }
    }
    for (int head = 0, slot = position % BLOCK_TOKENS; head < stored_; head++) {
      float* to = page(op_.block_tables + op_.table_starts[row], position, head);
      const float* key = head_of(row, op_.heads + head);
      for (int d = 0; d < dim; d++) to[d * BLOCK_TOKENS + slot] = key[d];
      std::copy_n(head_of(row, op_.heads + op_.kv_heads + head), dim,
                  to + (BLOCK_TOKENS + slot) * op_.padded_dim);
    }
  }

  void attend(const Piece& piece) const {
    static thread_local Scratch scratch;
    const int dim = op_.head_dim, padded = op_.padded_dim;
    const int32_t* table = op_.block_tables + op_.table_starts[piece.first / group_];
    float* queries = scratch.reserve<float>(2 * PIECE_QUERIES * padded);  // [tile][dim][TILE_ROWS]
    float* sums = queries + PIECE_QUERIES * padded;                       // [query][padded]
    Softmax softmax[PIECE_QUERIES];
    int visible[PIECE_QUERIES] = {};
    const float scale = LOG2_E / std::sqrt(float(dim));
    for (int i = 0; i < piece.count; i++) {
      int row = (piece.first + i) / group_;
      const float* query = head_of(row, piece.kv_head * group_ + (piece.first + i) % group_);
      float* to = queries + i / TILE_ROWS * TILE_ROWS * dim + i % TILE_ROWS;
      for (int d = 0; d < dim; d++) to[d * TILE_ROWS] = query[d] * scale;
      softmax[i] = {vfloat{}, -INFINITY};
      visible[i] = op_.visible[row];
    }
    std::fill_n(sums, piece.count * padded, 0.f);

    const int context = visible[piece.count - 1], skipped = op_.skipped[piece.first / group_];
    for (int start = 0; start < context; start += CHUNK) {
      const float* pages[CHUNK / BLOCK_TOKENS + 1];
      for (int i = 0; i <= CHUNK / BLOCK_TOKENS; i++)
        pages[i] = page(table, std::min(start + i * BLOCK_TOKENS, context - 1), piece.kv_head);
      for (int i = 0; i < piece.count; i += TILE_ROWS) {
        int rows = std::min(TILE_ROWS, piece.count - i);
        int keys = std::min(CHUNK, visible[i + rows - 1] - start);
        if (keys <= 0) continue;
        alignas(64) float scores[TILE_ROWS][SCORE_STRIDE];
        float rescale[TILE_ROWS];
        with_constant<TILE_ROWS>(rows, [&](auto R) {
          score<R>(queries + i * dim, pages, keys, scores, /*cold=*/i == 0);
        });
        if (skipped && !start)
          for (int r = 0; r < rows; r++) std::fill_n(scores[r], skipped, -INFINITY);
        // Two passes, so that one row's reduction does not hold up the next row's.
        float max[TILE_ROWS];
        int seen[TILE_ROWS];
        for (int r = 0; r < rows; r++) {
          seen[r] = std::clamp(visible[i + r] - start, 0, keys);
          max[r] = largest(scores[r], seen[r], softmax[i + r].max);
        }
        for (int r = 0; r < rows; r++)
          rescale[r] = update_softmax(scores[r], keys, seen[r], max[r], softmax[i + r]);
        with_constant<TILE_ROWS>(rows, [&](auto R) {
          int d = 0;
          for (; d + 2 * LANES <= padded; d += 2 * LANES)
            weigh<R, 2>(scores, pages, keys, d, rescale, sums + i * padded);
          if (d < padded) weigh<R, 1>(scores, pages, keys, d, rescale, sums + i * padded);
        });
      }
    }

    for (int i = 0; i < piece.count; i++) {
      int row = (piece.first + i) / group_, head = piece.kv_head * group_ + (piece.first + i) % group_;
      float* out = op_.out + (size_t(row) * op_.heads + head) * dim;
      const float sum = context ? sum_lanes(softmax[i].sum) : 1;  // No keys give zeros.
      for (int d = 0; d < dim; d += LANES)
        store_first(out + d, load(sums + i * padded + d) / sum, dim - d);
    }
  }

  // The first tile to read a chunk finds it `cold`, and prefetches its values and the next keys.
  template <int R>
  __attribute__((noinline)) void score(const float* queries, const float* const* pages, int keys,
                                       float (*scores)[SCORE_STRIDE], bool cold) const {
    const int dim = op_.head_dim, values = op_.padded_dim * BLOCK_TOKENS;
    for (int key = 0; key < keys; key += 2 * LANES) {
      const float* from[2];
      vfloat sums[R][2];
      UNROLL for (int v = 0; v < 2; v++) {
        from[v] = pages[(key + v * LANES) / BLOCK_TOKENS] + (key + v * LANES) % BLOCK_TOKENS;
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = vfloat{};
      }
      auto step = [&](int d) __attribute__((always_inline)) {
        vfloat k[2] = {load(from[0] + d * BLOCK_TOKENS), load(from[1] + d * BLOCK_TOKENS)};
        UNROLL for (int r = 0; r < R; r++) {
          vfloat q = splat(queries[d * TILE_ROWS + r]);
          UNROLL for (int v = 0; v < 2; v++) sums[r][v] = mul_add(q, k[v], sums[r][v]);
        }
      };
      if (cold) {
        constexpr int BLOCKS = ceil_div(2 * LANES, BLOCK_TOKENS);
        const float* const* here = pages + key / BLOCK_TOKENS;
        for (int d = 0; d < dim; d++) {
          UNROLL for (int b = 0; b < BLOCKS; b++)
            __builtin_prefetch(here[b] + values + d * BLOCK_TOKENS);
          __builtin_prefetch(here[BLOCKS] + d * BLOCK_TOKENS);
          step(d);
        }
      } else {
        _Pragma("GCC unroll 4") for (int d = 0; d < dim; d++) step(d);
      }
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
        store(scores[r] + key + v * LANES, sums[r][v]);
    }
  }

  static INLINE float largest(const float* scores, int visible, float so_far) {
    vfloat most = splat(so_far);
    int key = 0;
    for (; key + LANES <= visible; key += LANES) most = larger(most, load(scores + key));
    if (key < visible) most = lane_numbers() < visible - key ? larger(most, load(scores + key)) : most;
    return max_lane(most);
  }

  // Turns a chunk's scores into weights, and returns the factor for the sums of earlier chunks.
  static INLINE float update_softmax(float* scores, int keys, int visible, float max,
                                     Softmax& softmax) {
    vfloat total{};
    int key = 0;
    auto put = [&](vfloat weight) __attribute__((always_inline)) {
      store(scores + key, weight);
      total += weight;
      key += LANES;
    };
    while (key + LANES <= visible) put(power_of_two(load(scores + key) - max));
    if (key < visible)
      put(lane_numbers() < visible - key ? power_of_two(load(scores + key) - max) : vfloat{});
    for (; key < keys; key += LANES) store(scores + key, vfloat{});
    float rescale = power_of_two(splat(softmax.max - max))[0];
    softmax = {softmax.sum * rescale + total, max};
    return rescale;
  }

  template <int R, int V>
  __attribute__((noinline)) void weigh(const float (*weights)[SCORE_STRIDE],
                                       const float* const* pages, int keys, int d,
                                       const float* rescale, float* out) const {
    const int padded = op_.padded_dim;
    vfloat sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      sums[r][v] = load(out + r * padded + d + v * LANES) * rescale[r];
    for (int key = 0; key < keys;) {
      const float* from = pages[key / BLOCK_TOKENS] + padded * BLOCK_TOKENS + d;
      for (int end = std::min(keys, key + BLOCK_TOKENS); key < end; key++, from += padded) {
        vfloat values[V];
        UNROLL for (int v = 0; v < V; v++) values[v] = load(from + v * LANES);
        UNROLL for (int r = 0; r < R; r++) {
          vfloat weight = splat(weights[r][key]);
          UNROLL for (int v = 0; v < V; v++) sums[r][v] = mul_add(weight, values[v], sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      store(out + r * padded + d + v * LANES, sums[r][v]);
  }

  const Attention& op_;
  const int rows_, group_, stored_;
};
