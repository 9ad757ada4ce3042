// Attention over paged KV: writes the rows' keys and values to their pages, then attends.
//
// Keys are taken in chunks that start at fixed positions, and every sum runs in key order. A query
// therefore gets the same bits whether it is decoded alone or prefilled with others.
#pragma once

#include <algorithm>

#include "bfloat16.h"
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
  void* pages;
  const int32_t* positions;     // [rows]; a sequence's rows are adjacent and ascending.
  const int32_t* table_starts;  // [rows]; where the row's sequence starts in block_tables.
  const int32_t* visible;       // [rows]; a row sees the keys before this one. These ascend too.
  const int32_t* skipped;       // [rows]; a row skips this many first keys. These ascend too.
  const int32_t* block_tables;  // A block that every row skips is never looked up.
  const float* rotation;    // [rows][cos, sin][rotary_dim / 2], or null.
  const float* query_gain;  // The gain of an RMS norm of each head, or null.
  const float* key_gain;
  const float* value_gain;
  const float* sinks;  // [heads]; the score of one more key, whose value is zero. Or null.
  int64_t block_stride, head_stride;
  int32_t heads, kv_heads, head_dim, padded_dim, rotary_dim, stores, format;
  float epsilon;
  float softcap;  // If not 0, a score becomes softcap * tanh(score / softcap).
};

// Kv is float, or uint16_t for bfloat16. A product takes PAIR inputs in each lane: one float32, or
// two bfloat16.
template <class Kv, int PAIR>
class AttentionKernel {
 public:
  AttentionKernel(const Attention& op, int rows)
      : op_(op), rows_(rows), group_(op.heads / op.kv_heads), stored_(op.stores * op.kv_heads) {}

  void run(Pool& pool) {
    run_pieces(pool, PIECE_QUERIES, [&](const Piece& piece) { attend(piece); });
  }

 protected:
  template <class F>
  void run_pieces(Pool& pool, int most_queries, F attend) {
    // Even a few rows are shared out, since in decoding each writes to pages that no cache holds.
    const int some = std::clamp(rows_ / (2 * pool.threads()), 1, BLOCK_TOKENS);
    pool.run(ceil_div(rows_, some), [&](int piece) {
      const int first = piece * some, end = std::min(rows_, first + some);
      for (int row = first; row < end; row++) normalize_and_rotate(row);
      // A key is spread over a page's every line, so one head's page is filled before the next.
      for (int head = 0; head < stored_; head++)
        for (int row = first; row < end; row++) write_kv(row, head);
    });
    std::vector<Piece> pieces;
    for (int row = 0, end; row < rows_; row = end) {
      for (end = row; end < rows_ && op_.table_starts[end] == op_.table_starts[row];) end++;
      for (int head = 0; head < op_.kv_heads; head++)
        for (int query = row * group_; query < end * group_; query += most_queries)
          pieces.push_back({head, query, std::min(most_queries, end * group_ - query)});
    }
    // Later queries see more keys, so they go first, and short pieces fill the gaps at the end.
    pool.run(pieces.size(), [&](int piece) { attend(pieces[pieces.size() - 1 - piece]); });
  }

  static constexpr int CHUNK = 256, PIECE_QUERIES = 96;
  static constexpr int SCORE_STRIDE = CHUNK + 2 * LANES, CHUNK_PAGES = CHUNK / BLOCK_TOKENS + 1;
  static constexpr bool NARROW = sizeof(Kv) == 2;
  // With more queries than this, converting a chunk once costs less than doing so for each tile.
  static constexpr int STAGED_QUERIES = 4 * TILE_ROWS;

  // Queries that share a KV head, numbered row * group + place in the group.
  struct Piece {
    int kv_head, first, count;
  };

  // The running softmax of one query.
  struct Softmax {
    vfloat sum;  // Its lanes are added up at the end.
    float max;
    int skipped, visible;
  };

  Softmax new_softmax(const Piece& piece, int i) const {
    const int row = (piece.first + i) / group_;
    return {vfloat{}, -1e30f, op_.skipped[row], op_.visible[row]};
  }

  // The keys that any query of a piece sees. The first chunk starts late, at a multiple of the most
  // keys that a product takes, which changes no sum.
  struct Keys {
    const int32_t* table;
    int first, end;

    int first_chunk() const { return first / 32 * 32; }
    int chunk_end(int start) const { return std::min(end, (start / CHUNK + 1) * CHUNK); }
    int nearest(int position) const { return std::min(std::max(position, first), end - 1); }
  };

  Keys keys_of(const Piece& piece) const {
    const int first = piece.first / group_, last = (piece.first + piece.count - 1) / group_;
    return {op_.block_tables + op_.table_starts[first], op_.skipped[first], op_.visible[last]};
  }

  // A piece's state from one chunk of keys to the next.
  struct Queries {
    float* lanes;  // [tile][padded / PAIR][TILE_ROWS]
    float* sums;   // [query][padded]
    Softmax softmax[PIECE_QUERIES];
    int count;
  };

  Kv* page(const int32_t* table, int position, int kv_head) const {
    return (Kv*)op_.pages + table[position / BLOCK_TOKENS] * op_.block_stride + kv_head * op_.head_stride;
  }

  static INLINE Kv stored(float x) {
    if constexpr (NARROW) return nearest_bfloat16(load<uint32_t>(&x));
    else return x;
  }

  static INLINE void store_kv(Kv* to, vfloat x) {
    if constexpr (NARROW) store_bfloat16(to, x);
    else store(to, x);
  }

  // A product's operand, from a matrix whose rows are `width` apart. A page of 32-bit values has it
  // ready, and in one of bfloat16 it spans PAIR rows.
  template <class T>
  static INLINE vbits operand(const T* column, int row, int width) {
    if constexpr (sizeof(T) == 4) return load<vbits>(column + row * width);
    else if constexpr (PAIR == 1) return load_halves(column + row * width) << 16;
    else return load_halves(column + 2 * row * width) | load_halves(column + (2 * row + 1) * width) << 16;
  }

  template <class T>
  int values_offset() const {
    return op_.padded_dim * BLOCK_TOKENS / (sizeof(T) == 4 ? PAIR : 1);
  }

  static INLINE vfloat add(vfloat sum, const float* lane, vbits other) {
    if constexpr (PAIR == 2) return add_pair_products(sum, load<uint32_t>(lane) + vbits{}, other);
    else return mul_add(splat(*lane), (vfloat)other, sum);
  }

  float* head_of(int row, int head) const {
    return op_.qkv + (size_t(row) * (op_.heads + 2 * stored_) + head) * op_.head_dim;
  }

  int head_number(const Piece& piece, int i) const { return piece.kv_head * group_ + (piece.first + i) % group_; }

  const float* query_of(const Piece& piece, int i) const {
    return head_of((piece.first + i) / group_, head_number(piece, i));
  }

  float* result_of(const Piece& piece, int i) const {
    return op_.out + (size_t((piece.first + i) / group_) * op_.heads + head_number(piece, i)) * op_.head_dim;
  }

  // Scores come out as powers of two.
  float query_scale() const { return LOG2_E / std::sqrt(float(op_.head_dim)); }

  void write_result(const Piece& piece, int i, const float* sums, const Softmax& softmax) const {
    const int dim = op_.head_dim;
    float* out = result_of(piece, i);
    float sum = softmax.skipped < softmax.visible ? sum_lanes(softmax.sum) : 1;  // No keys give zeros.
    if (op_.sinks) sum += std::exp2(op_.sinks[head_number(piece, i)] * LOG2_E - softmax.max);
    for (int d = 0; d < dim; d += LANES) store_first(out + d, load(sums + d) / sum, dim - d);
  }

  void normalize_and_rotate(int row) const {
    const int dim = op_.head_dim, half = op_.rotary_dim / 2;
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
  }

  void write_kv(int row, int head) const {
    const int dim = op_.head_dim, position = op_.positions[row], slot = position % BLOCK_TOKENS;
    Kv* to = page(op_.block_tables + op_.table_starts[row], position, head);
    const float* key = head_of(row, op_.heads + head);
    float* value = head_of(row, op_.heads + op_.kv_heads + head);
    if (op_.value_gain) normalize(value, value, dim, op_.value_gain, nullptr, op_.epsilon);
    // Stores miss the cache one after another, and prefetches many at a time.
    if (!slot || !row || op_.table_starts[row - 1] != op_.table_starts[row])
      for (int at = 0; at < dim * BLOCK_TOKENS; at += 64 / sizeof(Kv)) __builtin_prefetch(to + at, 1);
    Kv* const values = to + (BLOCK_TOKENS + slot) * op_.padded_dim;
    for (int d = 0; d < dim; d += LANES) {
      __builtin_prefetch(key + dim + d), __builtin_prefetch(value + dim + d);  // The next head's.
      Kv lanes[LANES];
      store_kv(lanes, load_first(key + d, dim - d));
      UNROLL for (int i = 0; i < LANES; i++) to[(d + i) * BLOCK_TOKENS + slot] = lanes[i];
      store_kv(values + d, load_first(value + d, dim - d));
    }
  }

  void attend(const Piece& piece) const {
    static thread_local Scratch scratch, staging;
    const int dim = op_.head_dim, padded = op_.padded_dim;
    Queries queries;
    queries.lanes = scratch.reserve<float>(2 * PIECE_QUERIES * padded);
    queries.sums = queries.lanes + PIECE_QUERIES * padded;
    queries.count = piece.count;
    const float scale = query_scale();
    for (int i = 0; i < piece.count; i++) {
      const float* query = query_of(piece, i);
      float* to = queries.lanes + i / TILE_ROWS * TILE_ROWS * padded + i % TILE_ROWS;
      for (int d = 0; d < dim; d += PAIR, to += TILE_ROWS)
        if constexpr (PAIR == 1) *to = query[d] * scale;
        else store(to, stored(query[d] * scale) | uint32_t(stored(d + 1 < dim ? query[d + 1] * scale : 0)) << 16);
      queries.softmax[i] = new_softmax(piece, i);
    }
    std::fill_n(queries.sums, piece.count * padded, 0.f);

    const Keys keys = keys_of(piece);
    for (int start = keys.first_chunk(), end; start < keys.end; start = end) {
      end = keys.chunk_end(start);
      const Kv* pages[CHUNK_PAGES];
      for (int i = 0; i < CHUNK_PAGES; i++)
        pages[i] = page(keys.table, keys.nearest(start + i * BLOCK_TOKENS), piece.kv_head);
      if (NARROW && piece.count > STAGED_QUERIES) {
        const float* staged[CHUNK_PAGES];
        stage(pages, ceil_div(end - start, BLOCK_TOKENS), staging, staged);
        attend_chunk(queries, staged, start, end);
      } else {
        attend_chunk(queries, pages, start, end);
      }
    }

    for (int i = 0; i < piece.count; i++) write_result(piece, i, queries.sums + i * padded, queries.softmax[i]);
  }

  // Copies pages into ones that hold the products' operands.
  void stage(const Kv* const* pages, int count, Scratch& scratch, const float** staged) const {
    const int padded = op_.padded_dim, size = 2 * values_offset<float>();
    float* const first = scratch.reserve<float>(size_t(count) * size);
    float* to = first;
    for (int i = 0; i < count; i++) {
      for (int row = 0; row < padded / PAIR; row++)
        UNROLL for (int slot = 0; slot < BLOCK_TOKENS; slot += LANES, to += LANES)
          store(to, operand(pages[i] + slot, row, BLOCK_TOKENS));
      for (int row = 0; row < BLOCK_TOKENS / PAIR; row++)
        for (int d = 0; d < padded; d += LANES, to += LANES)
          store(to, operand(pages[i] + values_offset<Kv>() + d, row, padded));
    }
    for (int i = 0; i < CHUNK_PAGES; i++) staged[i] = first + std::min(i, count - 1) * size;
  }

  template <class T>
  void attend_chunk(Queries& queries, const T* const* pages, int start, int end) const {
    const int padded = op_.padded_dim;
    for (int i = 0; i < queries.count; i += TILE_ROWS) {
      int rows = std::min(TILE_ROWS, queries.count - i);
      int keys = std::min(end, queries.softmax[i + rows - 1].visible) - start;
      if (keys <= 0) continue;
      alignas(64) float scores[TILE_ROWS][SCORE_STRIDE];
      float rescale[TILE_ROWS];
      with_constant<TILE_ROWS>(rows, [&](auto R) {
        score<R>(queries.lanes + i * padded, pages, keys, scores, /*cold=*/i == 0);
      });
      to_weights(scores, rows, start, keys, queries.softmax + i, rescale);
      with_constant<TILE_ROWS>(rows, [&](auto R) {
        int d = 0;
        for (; d + 2 * LANES <= padded; d += 2 * LANES)
          weigh<R, 2>(scores, pages, keys, d, rescale, queries.sums + i * padded);
        if (d < padded) weigh<R, 1>(scores, pages, keys, d, rescale, queries.sums + i * padded);
      });
    }
  }

  // The first tile to read a chunk finds it `cold`, and prefetches its values and the next keys.
  template <int R, class T>
  __attribute__((noinline)) void score(const float* queries, const T* const* pages, int keys,
                                       float (*scores)[SCORE_STRIDE], bool cold) const {
    const int steps = ceil_div(op_.head_dim, PAIR), values = values_offset<T>();
    for (int key = 0; key < keys; key += 2 * LANES) {
      const T* from[2];
      vfloat sums[R][2];
      UNROLL for (int v = 0; v < 2; v++) {
        from[v] = pages[(key + v * LANES) / BLOCK_TOKENS] + (key + v * LANES) % BLOCK_TOKENS;
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = vfloat{};
      }
      auto step = [&](int d) __attribute__((always_inline)) {
        vbits k[2] = {operand(from[0], d, BLOCK_TOKENS), operand(from[1], d, BLOCK_TOKENS)};
        UNROLL for (int r = 0; r < R; r++)
          UNROLL for (int v = 0; v < 2; v++) sums[r][v] = add(sums[r][v], queries + d * TILE_ROWS + r, k[v]);
      };
      if (cold) {
        constexpr int BLOCKS = ceil_div(2 * LANES, BLOCK_TOKENS);
        constexpr int APART = BLOCK_TOKENS * (sizeof(T) == 4 ? 1 : PAIR);
        const T* const* here = pages + key / BLOCK_TOKENS;
        for (int d = 0; d < steps; d++) {
          UNROLL for (int b = 0; b < BLOCKS; b++) __builtin_prefetch(here[b] + values + d * APART);
          __builtin_prefetch(here[BLOCKS] + d * APART);
          step(d);
        }
      } else {
        _Pragma("GCC unroll 4") for (int d = 0; d < steps; d++) step(d);
      }
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
        store(scores[r] + key + v * LANES, sums[r][v]);
    }
  }

  // Turns some queries' scores of a chunk into weights, and gives each query's factor for its sums
  // of earlier chunks.
  template <bool ROUGH = NARROW, int ROWS, int STRIDE>
  INLINE void to_weights(float (&scores)[ROWS][STRIDE], int rows, int start, int keys, Softmax* softmax,
                         float* rescale) const {
    if (const float cap = op_.softcap * LOG2_E)
      for (int r = 0; r < rows; r++)
        for (int key = 0; key < keys; key += LANES) store(scores[r] + key, soft_cap(load(scores[r] + key), cap));
    // Two passes, so that one row's reduction does not hold up the next row's.
    float max[ROWS];
    int skipped[ROWS], seen[ROWS];
    for (int r = 0; r < rows; r++) {
      seen[r] = std::clamp(softmax[r].visible - start, 0, keys);
      skipped[r] = std::clamp(softmax[r].skipped - start, 0, seen[r]);
      std::fill_n(scores[r], skipped[r], -INFINITY);
      max[r] = largest(scores[r], seen[r], softmax[r].max);
    }
    for (int r = 0; r < rows; r++)
      rescale[r] = update_softmax<ROUGH>(scores[r], keys, skipped[r], seen[r], max[r], softmax[r]);
  }

  static INLINE float largest(const float* scores, int visible, float so_far) {
    vfloat most = splat(so_far);
    int key = 0;
    for (; key + 4 * LANES <= visible; key += 4 * LANES) {
      auto part = [&](int i) { return load(scores + key + i * LANES); };
      most = larger(most, larger(larger(part(0), part(1)), larger(part(2), part(3))));
    }
    for (; key + LANES <= visible; key += LANES) most = larger(most, load(scores + key));
    if (key < visible) most = lane_numbers() < visible - key ? larger(most, load(scores + key)) : most;
    return max_lane(most);
  }

  // Turns a chunk's scores into weights, in place and in the product's type. Returns the factor for
  // the sums of earlier chunks.
  template <bool ROUGH>
  static INLINE float update_softmax(float* scores, int keys, int skipped, int visible, float max,
                                     Softmax& softmax) {
    vfloat total{};
    int key = 0;
    auto put = [&](vfloat weight) __attribute__((always_inline)) {
      if constexpr (PAIR == 2) store_bfloat16((char*)scores + 2 * key, weight);
      else store(scores + key, weight);
      total += weight;
      key += LANES;
    };
    auto put_visible = [&]() __attribute__((always_inline)) {
      const auto seen = (lane_numbers() >= skipped - key) & (lane_numbers() < visible - key);
      put(seen ? power_of_two<ROUGH>(load(scores + key) - max) : vfloat{});
    };
    while (key < skipped) put_visible();
#if defined(__AVX512BF16__)
    for (; PAIR == 2 && key + 2 * LANES <= visible; key += 2 * LANES) {  // One conversion takes two vectors.
      const vfloat first = power_of_two<true>(load(scores + key) - max);
      const vfloat second = power_of_two<true>(load(scores + key + LANES) - max);
      store((char*)scores + 2 * key, _mm512_cvtne2ps_pbh(second, first));
      total += first, total += second;
    }
#endif
    while (key + LANES <= visible) put(power_of_two<ROUGH>(load(scores + key) - max));
    if (key < visible) put_visible();
    while (key < keys) put(vfloat{});
    float rescale = power_of_two(splat(softmax.max - max))[0];
    softmax.sum = softmax.sum * rescale + total, softmax.max = max;
    return rescale;
  }

  template <int R, int V, class T>
  __attribute__((noinline)) void weigh(const float (*weights)[SCORE_STRIDE],
                                       const T* const* pages, int keys, int d,
                                       const float* rescale, float* out) const {
    const int padded = op_.padded_dim;
    vfloat sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      sums[r][v] = load(out + r * padded + d + v * LANES) * rescale[r];
    constexpr int PAGE_STEPS = BLOCK_TOKENS / PAIR;
    auto step = [&](const T* from, int row, int at, uint32_t mask) __attribute__((always_inline)) {
      vbits values[V];
      UNROLL for (int v = 0; v < V; v++) values[v] = operand(from + v * LANES, row, padded) & mask;
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = add(sums[r][v], weights[r] + at, values[v]);
    };
    const int whole = keys / PAIR, offset = values_offset<T>() + d;
    for (int at = 0; at < whole;) {
      const T* from = pages[at / PAGE_STEPS] + offset;
      for (int end = std::min(whole, at + PAGE_STEPS); at < end; at++) {
        step(from, 0, at, ~0u);
        from += padded * (sizeof(T) == 4 ? 1 : PAIR);
      }
    }
    // The last key's neighbour may be anything, and zero times NaN is NaN.
    if (keys % PAIR) step(pages[whole / PAGE_STEPS] + offset, whole % PAGE_STEPS, whole, 0xffff);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      store(out + r * padded + d + v * LANES, sums[r][v]);
  }

  const Attention& op_;
  const int rows_, group_, stored_;
};
