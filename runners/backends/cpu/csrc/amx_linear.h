// The linear kernel's products on AMX, from the same panels that vectors read.
#pragma once

#include "amx.h"
#include "bfloat16_format.h"
#include "int8_format.h"
#include "linear.h"

// About half a millisecond of AMX's work.
constexpr int64_t AMX_PIECE_PRODUCTS = 400 << 20;

// Brings the next panel into the second-level cache in `steps` even parts. It reads at several places
// in turn, since a Xeon's core reads eight streams from memory 40% faster than one.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const char* panel, size_t bytes, int steps)
      : panel_(panel), stream_bytes_(round_up(bytes / STREAMS, 64)), lines_(stream_bytes_ / 64 * STREAMS),
        step_lines_(ceil_div(lines_, steps)) {}

  INLINE void step() {
    for (const size_t end = std::min(lines_, line_ + step_lines_); line_ < end; line_++)
      __builtin_prefetch(panel_ + line_ % STREAMS * stream_bytes_ + line_ / STREAMS * 64, 0, 2);
  }

 private:
  static constexpr size_t STREAMS = 8;
  const char* const panel_;
  const size_t stream_bytes_, lines_, step_lines_;
  size_t line_ = 0;
};

template <class Format, int ROWS>
class AmxKernel : public LinearKernel<Format, ROWS> {
 public:
  using LinearKernel<Format, ROWS>::LinearKernel;

 protected:
  // Calls multiply(tile, panel, the panel's weights, a prefetcher to step once a group) for each
  // tile and panel of a piece. A quantized panel is widened once for all the tiles.
  template <class F>
  INLINE void for_each_tile(int first_tile, int end_tile, int panel, int end_panel, F multiply) const {
    const int steps = (end_tile - first_tile) * this->groups_, inputs = this->groups_ * Format::GROUP;
    const Quantization& quant = this->op_.quant;
    const size_t stored_bytes = quant.kind ? size_t(inputs) * quant.input_bytes() : this->panel_bytes_;
    for (; panel < end_panel; panel++) {
      const char* columns = this->op_.weight + panel * stored_bytes;
      PanelPrefetcher next(columns + stored_bytes, panel + 1 < end_panel ? stored_bytes : 0, steps);
      if constexpr (CAN_WIDEN<Format>)
        if (quant.kind) {
          static thread_local Scratch scratch;
          char* widened = scratch.reserve<char>(this->panel_bytes_);
          this->quantized(panel).template widen<Format>(0, inputs, widened);
          columns = widened;
        }
      for (int tile = first_tile; tile < end_tile; tile++) multiply(tile, panel, columns, next);
    }
  }
};

// AMX rounds its sums in a way of its own, so even a lone row goes through it.
class AmxBfloat16Kernel : AmxKernel<Bfloat16, 2 * amx::ROWS> {
 public:
  using AmxKernel::AmxKernel;

  void run(Pool& pool) {
    run_pieces(pool, AMX_PIECE_PRODUCTS, [&](auto... piece) { multiply_piece(piece...); });
  }

 private:
  static constexpr int ROWS = 2 * amx::ROWS;

  // Sums that wait for their bias and activation, which vectors apply while AMX makes the next ones.
  struct Waiting {
    vfloat sums[ROWS][2];
    int row = 0, panel = 0, done = 0, rows = 0;
  };

  void multiply_piece(int first_tile, int end_tile, int panel, int end_panel) const {
    const amx::Tiles registers(std::min(rows_, amx::ROWS));
    Waiting waiting;
    for_each_tile(first_tile, end_tile, panel, end_panel, [&](int tile, auto&&... rest) {
      if (tile_rows(tile) > amx::ROWS) multiply_tile<true>(waiting, tile, rest...);
      else multiply_tile<false>(waiting, tile, rest...);
    });
    finish_some(waiting, ROWS);
  }

  template <bool TALL>
  INLINE void multiply_tile(Waiting& waiting, int tile, int panel, const char* columns, PanelPrefetcher& next) const {
    using Block = amx::Block<TALL>;
    const char* rows = packed_ + tile * tile_bytes_;
    const int groups = groups_, row = tile * ROWS, count = tile_rows(tile);
    const int some = ceil_div(ROWS, groups);
    Block::zero();
    for (int group = 0, fetched = 0; group < groups; group++, rows += 2 * amx::BYTES, columns += 2 * amx::BYTES) {
      Block::template multiply<true, false>(rows, amx::ROW_BYTES, columns);
      next.step();
      for (const int end = std::min(count, fetched + some); fetched < end; fetched++) prefetch_place(row + fetched, panel);
      finish_some(waiting, some);
    }
    Block::store((float*)waiting.sums, 2 * LANES);
    waiting.row = row, waiting.panel = panel, waiting.done = 0, waiting.rows = count;
  }

  INLINE void finish_some(Waiting& waiting, int most) const {
    if (const int rows = std::min(most, waiting.rows - waiting.done)) {
      finish(waiting.sums + waiting.done, rows, waiting.row + waiting.done, waiting.panel);
      waiting.done += rows;
    }
  }
};

// Integer sums are exact, so a step of few rows may take the vectors' path and get the same bits.
class AmxInt8Kernel : AmxKernel<Int8, TILE_ROWS> {
 public:
  using AmxKernel::AmxKernel;

  void run(Pool& pool) {
    if (rows_ <= VECTOR_ROWS) return LinearKernel::run(pool);
    run_pieces(pool, AMX_PIECE_PRODUCTS, [&](auto... piece) { multiply_piece(piece...); });
  }

 private:
  static constexpr int VECTOR_ROWS = 3;

  void multiply_piece(int first_tile, int end_tile, int panel, int end_panel) const {
    const amx::Tiles registers(std::min(rows_, TILE_ROWS));
    for_each_tile(first_tile, end_tile, panel, end_panel, [&](int tile, auto&&... rest) {
      with_constant<TILE_ROWS>(tile_rows(tile), [&](auto R) { multiply_tile<R>(tile, rest...); });
    });
  }

  // Each group has its own scales, which vectors apply while AMX is two groups further on.
  template <int R>
  __attribute__((noinline)) void multiply_tile(int tile, int panel, const char* columns, PanelPrefetcher& next) const {
    using namespace amx;
    constexpr int GROUP_BYTES = TILE_ROWS * Int8::ROW_BYTES;
    const char* const rows = packed_ + tile * tile_bytes_;
    const int groups = groups_;
    for (int r = 0; r < R; r++) prefetch_place(tile * TILE_ROWS + r, panel);
    vint dots[2][TILE_ROWS][2];
    vfloat sums[R][2] = {};
    for (int group = 0; group < groups + 2; group++) {
      if (group >= 2) {
        const char* scales = columns + (group - 1) * Int8::PANEL_BYTES - Int8::LINE;
        const char* own = rows + (group - 2) * GROUP_BYTES + Int8::GROUP;
        const vfloat scale[2] = {::load(scales), ::load(scales + ROW_BYTES)};
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
          sums[r][v] = mul_add(end_sum(dots[group % 2][r][v]) * scale[v],
                               splat(::load<float>(own + r * Int8::ROW_BYTES)), sums[r][v]);
      }
      if (group >= groups) continue;
      const char* starts = columns + group * Int8::PANEL_BYTES;
      load<C00>(starts, 0), load<C01>(starts + ROW_BYTES, 0);
      load<A0>(rows + group * GROUP_BYTES, Int8::ROW_BYTES);
      load<B0>(starts + Int8::LINE, Int8::LINE), load<B1>(starts + Int8::LINE + ROW_BYTES, Int8::LINE);
      amx::add_byte_products<C00, A0, B0>(), amx::add_byte_products<C01, A0, B1>();
      store<C00>(dots[group % 2][0], Int8::LINE), store<C01>(dots[group % 2][0] + 1, Int8::LINE);
      next.step();
    }
    vfloat results[R][2];  // A copy, so that `sums` never needs an address.
    UNROLL for (int r = 0; r < R; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    finish(results, R, tile * TILE_ROWS, panel);
  }
};
