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
    int visible[MOST_QUERIES];
    int skipped;
  };

  int width() const { return round_up(op_.head_dim, SIDE); }

  void attend(const Piece& piece) const {
    static thread_local Scratch queries, sums, keys, values;
    const amx::Tiles registers(std::min(piece.count, amx::ROWS));
    const int dim = op_.head_dim, width = this->width(), padded_count = round_up(piece.count, SIDE);
    const int32_t* table = op_.block_tables + op_.table_starts[piece.first / group_];
    Work work;
    work.queries = queries.reserve<uint16_t>(padded_count * width);
    work.sums = sums.reserve<float>(padded_count * width);
    work.keys = keys.reserve<char>(CHUNK * width * 2), work.values = values.reserve<char>(CHUNK * width * 2);
    work.skipped = op_.skipped[piece.first / group_];
    for (int i = 0; i < piece.count; i++) {
      const float* query = query_of(piece, i);
      if (i + 8 < piece.count)
        for (int d = 0; d < dim; d += LANES) __builtin_prefetch(query_of(piece, i + 8) + d);
      for (int d = 0; d < width; d += LANES)
        store_bfloat16(work.queries + i * width + d, load_first(query + d, dim - d) * query_scale());
      work.softmax[i] = {vfloat{}, -INFINITY};
      work.visible[i] = op_.visible[(piece.first + i) / group_];
    }
    std::fill_n(work.sums, piece.count * width, 0.f);

    const int context = work.visible[piece.count - 1];
    for (int start = 0; start < context; start += CHUNK) {
      stage(table, piece.kv_head, start, context, work);
      for (int i = 0; i < piece.count; i += SIDE)
        if (const int rows = std::min(SIDE, piece.count - i); rows > amx::ROWS)
          attend_chunk<true>(work, i, rows, start);
        else
          attend_chunk<false>(work, i, rows, start);
    }
    for (int i = 0; i < piece.count; i++) {
      if (i + 8 < piece.count)
        for (int d = 0; d < dim; d += LANES) __builtin_prefetch(result_of(piece, i + 8) + d);
      write_result(piece, i, work.sums + i * width, work.softmax[i], context);
    }
  }

  // Interleaves a chunk's keys by pairs of dimensions, and its values by pairs of keys. What pads
  // them becomes zero, since it may be NaN.
  void stage(const int32_t* table, int kv_head, int start, int context, const Work& work) const {
    const int padded = op_.padded_dim, width = this->width(), pairs = ceil_div(op_.head_dim, 2);
    const int count = std::min(CHUNK, context - start);
    for (int key = 0; key < round_up(count, SIDE); key += BLOCK_TOKENS) {
      const uint16_t* from = page(table, std::min(start + key, context - 1), kv_head);
      const uint16_t* next = page(table, std::min(start + key + 2 * BLOCK_TOKENS, context - 1), kv_head);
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
  __attribute__((noinline)) void attend_chunk(Work& work, int first, int rows, int start) const {
    using Block = amx::Block<TALL>;
    const int width = this->width(), *visible = work.visible + first;
    const int keys = round_up(std::clamp(visible[rows - 1] - start, 0, CHUNK), SIDE);
    if (!keys) return;
    alignas(64) float scores[SIDE][STRIDE];
    const char* columns = work.keys;
    for (int key = 0; key < keys; key += SIDE) {
      Block::zero();
      for (int d = 0; d < width; d += SIDE, columns += OPERAND_BYTES)
        Block::template multiply<false, true>((const char*)(work.queries + first * width + d), width * 2, columns);
      Block::store(scores[0] + key, STRIDE);
    }
    if (work.skipped && !start)
      for (int r = 0; r < rows; r++) std::fill_n(scores[r], work.skipped, -INFINITY);
    float max[SIDE];
    int seen[SIDE];
    for (int r = 0; r < rows; r++) {
      seen[r] = std::clamp(visible[r] - start, 0, keys);
      max[r] = largest(scores[r], seen[r], work.softmax[first + r].max);
    }
    float* sums = work.sums + first * width;
    for (int r = 0; r < rows; r++) {
      const float rescale = update_softmax(scores[r], keys, seen[r], max[r], work.softmax[first + r]);
      for (float* sum = sums + r * width; sum < sums + (r + 1) * width; sum += LANES) store(sum, load(sum) * rescale);
    }
    for (int d = 0; d < width; d += SIDE) {
      Block::load(sums + d, width);
      columns = work.values + d / SIDE * OPERAND_BYTES;
      for (int key = 0; key < keys; key += SIDE, columns += width / SIDE * OPERAND_BYTES)
        Block::template multiply<false, true>((const char*)scores + key * 2, sizeof scores[0], columns);
      Block::store(sums + d, width);
    }
  }
};
