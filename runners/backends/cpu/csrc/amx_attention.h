// Attention's two products on AMX, for bfloat16 KV. Keys are chunked as in attention.h.
#pragma once

#include "amx.h"
#include "attention.h"

class AmxAttentionKernel : AttentionKernel<uint16_t, 2> {
 public:
  using AttentionKernel::AttentionKernel;

  void run(Pool& pool) {
    run_pieces(pool, MOST_QUERIES, [&](const Piece& piece) { attend(piece); });
  }

 private:
  // A block of sums is this many queries by this many keys or dimensions, and a product takes as
  // many inputs. Heads are padded to a multiple of it.
  static constexpr int SIDE = 2 * amx::ROWS, MOST_QUERIES = 16 * SIDE;
  static constexpr int OPERAND_BYTES = 2 * amx::BYTES;
  // Rows of scores are an odd number of cache lines apart, so that a tile's rows share no cache set.
  static constexpr int STRIDE = CHUNK + LANES;

  // A piece's buffers.
  struct Work {
    uint16_t* queries;  // [query][width]
    float* sums;        // [query][width]
    char* keys;         // A chunk as products' columns: [key / SIDE][dimension / SIDE][OPERAND_BYTES]
    char* values;       // Likewise.
    Softmax softmax[MOST_QUERIES];
  };

  int width() const { return round_up(op_.head_dim, SIDE); }

  void attend(const Piece& piece) const {
    static thread_local Scratch queries, sums, keys, values;
    const amx::Tiles registers(std::min(piece.count, amx::ROWS));
    const int dim = op_.head_dim, width = this->width(), padded_count = round_up(piece.count, SIDE);
    Work work;
    work.queries = queries.reserve<uint16_t>(padded_count * width);
    work.sums = sums.reserve<float>(padded_count * width);
    work.keys = keys.reserve<char>(CHUNK * width * 2), work.values = values.reserve<char>(CHUNK * width * 2);
    for (int i = 0; i < piece.count; i++) {
      const float* query = query_of(piece, i);
      if (i + 8 < piece.count)
        for (int d = 0; d < dim; d += LANES) __builtin_prefetch(query_of(piece, i + 8) + d);
      for (int d = 0; d < width; d += LANES)
        store_bfloat16(work.queries + i * width + d, load_first(query + d, dim - d) * query_scale());
      work.softmax[i] = new_softmax(piece, i);
    }
    std::fill_n(work.sums, piece.count * width, 0.f);

    const Keys seen = keys_of(piece);
    for (int start = seen.first_chunk(), end; start < seen.end; start = end) {
      end = seen.chunk_end(start);
      stage(seen, piece.kv_head, start, work);
      for (int i = 0; i < piece.count; i += SIDE)
        if (const int rows = std::min(SIDE, piece.count - i); rows > amx::ROWS)
          attend_chunk<true>(work, i, rows, start, end);
        else
          attend_chunk<false>(work, i, rows, start, end);
    }
    for (int i = 0; i < piece.count; i++) {
      if (i + 8 < piece.count)
        for (int d = 0; d < dim; d += LANES) __builtin_prefetch(result_of(piece, i + 8) + d);
      write_result(piece, i, work.sums + i * width, work.softmax[i]);
    }
  }

  // Interleaves a chunk's keys by pairs of dimensions, and its values by pairs of keys. What pads
  // them becomes zero, since it may be NaN.
  void stage(const Keys& seen, int kv_head, int start, const Work& work) const {
    const int padded = op_.padded_dim, width = this->width(), pairs = ceil_div(op_.head_dim, 2);
    const int count = seen.chunk_end(start) - start;
    for (int key = 0; key < round_up(count, SIDE); key += BLOCK_TOKENS) {
      const uint16_t* from = page(seen.table, seen.nearest(start + key), kv_head);
      const uint16_t* next = page(seen.table, seen.nearest(start + key + 2 * BLOCK_TOKENS), kv_head);
      const size_t side = key / SIDE * width / SIDE * OPERAND_BYTES, half = key / BLOCK_TOKENS % 2;
      char* to = work.keys + side + half * amx::ROW_BYTES;
      for (int pair = 0; pair < width / 2; pair++, to += 2 * amx::ROW_BYTES) {
        __builtin_prefetch(next + pair * 2 * BLOCK_TOKENS, 0, 2);
        store(to, pair < pairs ? operand(from, pair, BLOCK_TOKENS) : vbits{});
      }
      from += values_offset<uint16_t>(), next += values_offset<uint16_t>();
      for (int pair = 0; pair < BLOCK_TOKENS / 2; pair++) {
        const int left = count - key - 2 * pair;
        const uint32_t mask = left > 1 ? ~0u : left > 0 ? 0xffff : 0;
        to = work.values + side + half * amx::BYTES + pair * 2 * amx::ROW_BYTES;
        for (int d = 0; d < width; d += LANES) {
          __builtin_prefetch(next + pair * 2 * padded + 2 * d, 0, 2);
          store(to + d / SIDE * OPERAND_BYTES + d % SIDE * 4, d < padded ? operand(from + d, pair, padded) & mask : vbits{});
        }
      }
    }
  }

  template <bool TALL>
  __attribute__((noinline)) void attend_chunk(Work& work, int first, int rows, int start, int end) const {
    using Block = amx::Block<TALL>;
    const int width = this->width();
    const int keys = round_up(std::clamp(work.softmax[first + rows - 1].visible, start, end) - start, SIDE);
    if (!keys) return;
    alignas(64) float scores[SIDE][STRIDE];
    const char* columns = work.keys;
    for (int key = 0; key < keys; key += SIDE) {
      Block::zero();
      for (int d = 0; d < width; d += SIDE, columns += OPERAND_BYTES)
        Block::template multiply<false, true>((const char*)(work.queries + first * width + d), width * 2, columns);
      Block::store(scores[0] + key, STRIDE);
    }
    float rescale[SIDE], *sums = work.sums + first * width;
    to_weights(scores, rows, start, keys, work.softmax + first, rescale);
    for (int r = 0; r < rows; r++)
      for (float* sum = sums + r * width; sum < sums + (r + 1) * width; sum += LANES) store(sum, load(sum) * rescale[r]);
    for (int d = 0; d < width; d += SIDE) {
      Block::load(sums + d, width);
      columns = work.values + d / SIDE * OPERAND_BYTES;
      for (int key = 0; key < keys; key += SIDE, columns += width / SIDE * OPERAND_BYTES)
        Block::template multiply<false, true>((const char*)scores + key * 2, sizeof scores[0], columns);
      Block::store(sums + d, width);
    }
  }
};
