// Attention's two products in 16-bit integers, for float32 KV. Keys are chunked as in attention.h.
//
// Each piece converts the keys and values that it sees, which pays only if it has many queries. A
// query, a key, a value and a query's weights for a chunk each have their own scale, so a result
// still does not depend on its batch.
#pragma once

#include "attention.h"
#include "int16_format.h"

#if defined(HAS_INT16_PRODUCT)

class Int16AttentionKernel : AttentionKernel<float, 1> {
 public:
  using AttentionKernel::AttentionKernel;

  void run(Pool& pool) {
    run_pieces(pool, MOST_QUERIES, [&](const Piece& piece) { attend(piece); });
  }

 private:
  // A block of sums is a tile of queries by SIDE keys or dimensions. Heads are padded to a multiple of it.
  static constexpr int SIDE = 2 * LANES, MOST_QUERIES = 88 * TILE_ROWS;
  static_assert(SIDE == BLOCK_TOKENS);
  // A value's largest integer, and the largest sum of a query's weights. Their product is under 2^31.
  static constexpr float LARGEST_VALUE = 8191, LARGEST_TOTAL = 262000;

  // A piece's buffers. Each 32 bits of an operand hold two neighbouring dimensions, or two keys.
  struct Work {
    int32_t* queries;  // [tile][padded / 2][TILE_ROWS]
    float* sums;       // [query][padded]
    vint* keys;        // [key / SIDE][padded / 2][2]
    vint* values;      // [dimension / SIDE][CHUNK / 2][2]
    float query_scales[MOST_QUERIES], key_scales[CHUNK], value_scales[CHUNK];
    Softmax softmax[MOST_QUERIES];
  };

  void attend(const Piece& piece) const {
    static thread_local Scratch queries, sums, keys, values;
    const int dim = op_.head_dim, padded = op_.padded_dim, pairs = padded / 2;
    Work work;
    work.queries = queries.reserve<int32_t>((round_up(piece.count, TILE_ROWS) + 1) * pairs);
    work.sums = sums.reserve<float>(piece.count * padded);
    work.keys = keys.reserve<vint>(CHUNK * pairs / LANES), work.values = values.reserve<vint>(CHUNK * pairs / LANES);
    int32_t* const words = work.queries + round_up(piece.count, TILE_ROWS) * pairs;
    for (int i = 0; i < piece.count; i++) {
      const float *query = query_of(piece, i), *later = query_of(piece, std::min(i + 8, piece.count - 1));
      for (int d = 0; d < padded; d += LANES) {
        __builtin_prefetch(later + d);
        store(work.sums + d, load_first(query + d, dim - d));
      }
      work.query_scales[i] = round_to_words(work.sums, padded, words) * query_scale();
      int32_t* to = work.queries + i / TILE_ROWS * TILE_ROWS * pairs + i % TILE_ROWS;
      for (int pair = 0; pair < pairs; pair++) to[pair * TILE_ROWS] = load<int32_t>(words + pair);
      work.softmax[i] = new_softmax(piece, i);
    }
    std::fill_n(work.sums, piece.count * padded, 0.f);

    const Keys seen = keys_of(piece);
    for (int start = seen.first_chunk(), end; start < seen.end; start = end) {
      end = seen.chunk_end(start);
      for (int key = 0; key < end - start; key += SIDE) {
        const float* from = page(seen.table, seen.nearest(start + key), piece.kv_head);
        convert_keys(from, key, work);
        convert_values(from + values_offset<float>(), key, seen.first - start, end - start, work);
      }
      for (int i = 0; i < piece.count; i += TILE_ROWS)
        with_constant<TILE_ROWS>(std::min(TILE_ROWS, piece.count - i),
                                 [&](auto R) { attend_chunk<R>(work, i, start, end); });
    }
    for (int i = 0; i < piece.count; i++) {
      for (int d = 0; d < dim; d += SIDE) __builtin_prefetch(result_of(piece, std::min(i + 8, piece.count - 1)) + d);
      write_result(piece, i, work.sums + i * padded, work.softmax[i]);
    }
  }

  // Converts one page's keys, the first of which is the chunk's key number `key`.
  void convert_keys(const float* from, int key, Work& work) const {
    const int dim = op_.head_dim, pairs = op_.padded_dim / 2;
    UNROLL for (int v = 0; v < 2; v++, from += LANES) {
      auto dimension = [&](int d) { return d < dim ? load(from + d * BLOCK_TOKENS) : vfloat{}; };
      vfloat squares{};
      for (int d = 0; d < dim; d += 2) squares += mul_add(dimension(d), dimension(d), dimension(d + 1) * dimension(d + 1));
      const vfloat scale = larger(splat(1e-20f), _mm256_sqrt_ps(squares) * (1 / LARGEST_WORD)), inverse = 1 / scale;
      store(work.key_scales + key + v * LANES, scale);
      for (int pair = 0; pair < pairs; pair++)
        work.keys[(key / SIDE * pairs + pair) * 2 + v] = word_pairs(dimension(2 * pair), inverse, dimension(2 * pair + 1), inverse);
    }
  }

  // The same for its values. Those outside [first, end) may be NaN, and get a scale of zero.
  void convert_values(const float* from, int key, int first, int end, Work& work) const {
    const int dim = op_.head_dim, padded = op_.padded_dim;
    for (const int last = key + SIDE; key < last; key += 2, from += 2 * padded) {
      vfloat inverse[2];
      UNROLL for (int i = 0; i < 2; i++) {
        vfloat peaks{};
        for (int d = 0; d < dim; d += LANES) peaks = larger(peaks, magnitude(load(from + i * padded + d)));
        const float scale = std::max(max_lane(peaks) * (1 / LARGEST_VALUE), 1e-30f);
        work.value_scales[key + i] = first <= key + i && key + i < end ? scale : 0;
        inverse[i] = splat(1 / scale);
      }
      for (int d = 0; d < padded; d += LANES)
        work.values[d / SIDE * CHUNK + key + d / LANES % 2] = word_pairs(load(from + d), inverse[0], load(from + padded + d), inverse[1]);
    }
  }

  // Calls take(row, vector, its sums) for a block's products. `count` pairs, a multiple of 4, go into each.
  template <int R, int ROW_STRIDE, int PAIR_STRIDE, class F>
  static INLINE void multiply(const int32_t* rows, const vint* columns, int count, F take) {
    vint dots[R][2];
    UNROLL for (int r = 0; r < R; r++) dots[r][0] = dots[r][1] = vint{};
    const vint* const end = columns + 2 * count;
    do
      UNROLL for (int i = 0; i < 4; i++, rows += PAIR_STRIDE, columns += 2) {
        const vint column[2] = {columns[0], columns[1]};
        UNROLL for (int r = 0; r < R; r++) {
          const vint x = load<int32_t>(rows + r * ROW_STRIDE) + vint{};
          UNROLL for (int v = 0; v < 2; v++) dots[r][v] = add_word_products(dots[r][v], x, column[v]);
        }
      }
    while (columns < end);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
      take(r, v, __builtin_convertvector(dots[r][v], vfloat));
  }

  template <int R>
  __attribute__((noinline)) void attend_chunk(Work& work, int first, int start, int end) const {
    const int padded = op_.padded_dim, pairs = padded / 2, used_pairs = round_up(op_.head_dim, 8) / 2;
    const int keys = round_up(std::clamp(work.softmax[first + R - 1].visible, start, end) - start, SIDE);
    if (!keys) return;
    alignas(64) float scores[R][SCORE_STRIDE];
    for (int key = 0; key < keys; key += SIDE)
      multiply<R, 1, TILE_ROWS>(work.queries + first * pairs, work.keys + key / SIDE * pairs * 2, used_pairs,
                                [&](int r, int v, vfloat dot) __attribute__((always_inline)) {
        const vfloat scale = load(work.key_scales + key + v * LANES) * work.query_scales[first + r];
        store(scores[r] + key + v * LANES, dot * scale);
      });
    float rescale[R], units[R];
    to_weights<true>(scores, R, start, keys, work.softmax + first, rescale);
    for (int r = 0; r < R; r++) units[r] = scale_weights(scores[r], keys, work.value_scales);
    for (int r = 0; r < R; r++) to_words(scores[r], keys, units[r], scores[r]);
    for (int d = 0; d < padded; d += SIDE)
      multiply<R, SCORE_STRIDE, 1>((const int32_t*)scores, work.values + d / SIDE * CHUNK, keys / 2,
                                   [&](int r, int v, vfloat dot) __attribute__((always_inline)) {
        float* sum = work.sums + (first + r) * padded + d + v * LANES;
        store(sum, mul_add(dot, splat(units[r]), load(sum) * rescale[r]));
      });
  }

  // Multiplies each of a query's weights by its value's scale, and returns the unit of their integers.
  static INLINE float scale_weights(float* weights, int keys, const float* scales) {
    vfloat totals{}, peaks{};
    for (int key = 0; key < keys; key += SIDE) {
      const vfloat first = load(weights + key) * load(scales + key);
      const vfloat second = load(weights + key + LANES) * load(scales + key + LANES);
      store(weights + key, first), store(weights + key + LANES, second);
      totals += first + second;
      peaks = larger(peaks, larger(first, second));
    }
    return std::max(sum_lanes(totals) * (1 / LARGEST_TOTAL), max_lane(peaks) * (1 / LARGEST_WORD));
  }
};

#endif
