// The linear kernel: out = activation(norm(x) @ (weight + the row's adapter).T + bias) + add
#pragma once

#include <algorithm>

#include "norm.h"
#include "pool.h"
#include "quantized.h"

enum Activation { NONE, GELU_TANH, SWIGLU, GELU, QUICK_GELU, GEGLU_TANH, GEGLU };

inline bool is_gated(int activation) { return activation == SWIGLU || activation >= GEGLU_TANH; }

// A LoRA adapter's change to one weight. LowRank in ops.py must match it.
struct LowRank {
  const float* down;  // [rank][inputs]
  const float* up;    // [panel][rank][2 * LANES]
  int64_t rank;       // 0 for no change.
};

// For each row: null, or its adapter's changes by lora_index. Null if no row has an adapter.
using Adapters = const LowRank* const*;

// A linear operation. Linear in ops.py must match it. Rows are contiguous, and a null pointer
// leaves its step out.
struct Linear {
  const float* x;
  const char* weight;
  const float* bias;  // In the panels' column order, and padded like them.
  const float* gain;
  const float* shift;
  const float* add;  // May be `out`.
  float* out;
  Quantization quant;  // With a kind other than PLAIN, the weight is widened into the format.
  int32_t inputs, outputs, format, activation, lora_index;
  // Whether x and out may hold packed rows in place of floats; see `fuse`.
  int32_t packed_x, packed_out;
  float epsilon;
};

// For two operations whose middle buffer nothing else reads. In bfloat16, the first can write its
// results as the second would pack them: the same bits, for a fifth of the memory traffic.
inline void fuse(Linear& first, Linear& second) {
  if (first.format == BFLOAT16 && second.format == BFLOAT16 && first.outputs % Bfloat16::GROUP == 0 &&
      !first.add && !second.gain)
    first.packed_out = second.packed_x = true;
}

// Rows are packed and multiplied in tiles of ROWS.
template <class Format, int ROWS = TILE_ROWS>
class LinearKernel {
 public:
  LinearKernel(const Linear& op, int rows, Adapters adapters)
      : op_(op),
        adapters_(adapters),
        rows_(rows),
        groups_(ceil_div(op.inputs, Format::GROUP)),
        tiles_(ceil_div(rows, ROWS)),
        // With a gated activation, a panel is one vector of gates and the matching vector of values.
        panel_outputs_(is_gated(op.activation) ? LANES : 2 * LANES),
        panels_(ceil_div(op.outputs, panel_outputs_)),
        tile_bytes_(size_t(groups_) * ROWS * Format::ROW_BYTES),
        panel_bytes_(size_t(groups_) * Format::PANEL_BYTES),
        // Adapters read floats, and a buffer of fewer rows may be too small for a whole tile.
        fused_(!adapters && rows >= ROWS),
        plain_(!adapters && op.activation == NONE && !packs_results()) {}

  void run(Pool& pool) {
    run_pieces(pool, PIECE_PRODUCTS, [&](auto... piece) { multiply_piece(piece...); });
  }

 protected:
  // Packs the rows, and calls multiply(first tile, end tile, first panel, end panel) for each piece.
  template <class F>
  void run_pieces(Pool& pool, int64_t piece_products, F multiply) {
    if (op_.packed_x && fused_) packed_ = (char*)op_.x;
    else pack_rows(pool);

    // A piece is a band of rows that stays in the L2 cache, against a run of panels.
    // Quantized weights are widened again for each band, so there a band has more rows.
    const int least_tiles = op_.quant.kind ? WIDENED_ROWS / ROWS : 4;
    int bands = ceil_div(tiles_, std::max<int>(least_tiles, pool.l2_bytes * 2 / 5 / tile_bytes_));
    int band_tiles = ceil_div(tiles_, bands);
    int64_t band_products = int64_t(band_tiles) * ROWS * op_.inputs * panels_ * 2 * LANES;
    int runs = std::max<int64_t>(ceil_div(PIECES_PER_THREAD * pool.threads(), bands),
                                 band_products / piece_products);
    runs = std::min(panels_, round_up(runs, pool.threads()));
    pool.run(bands * runs, [&](int piece) {
      int tile = piece / runs * band_tiles, run = piece % runs;
      multiply(tile, std::min(tiles_, tile + band_tiles), int64_t(panels_) * run / runs,
               int64_t(panels_) * (run + 1) / runs);
    });
  }

  // Activations need be no finer than the products.
  static constexpr bool ROUGH = Format::BITS <= 8;
  static constexpr int PIECES_PER_THREAD = 2;
  // About half a millisecond, so that no thread waits long for another's last piece.
  static constexpr int64_t PIECE_PRODUCTS = 12 << 20;
  // With this few rows, one panel's sums are too few to hide the latency of an addition.
  static constexpr int FEW_ROWS = 2;
  // Quantized weights are widened so many groups at a time, which the first-level cache holds.
  static constexpr int WIDENED_GROUPS = std::max(1, (9 << 10) / Format::PANEL_BYTES);
  static constexpr int WIDENED_ROWS = 144;
  static constexpr int STREAM_AHEAD = 512, RANKS = 4;

  void pack_rows(Pool& pool) {
    packed_ = pool.shared.reserve<char>(tiles_ * tile_bytes_);
    if (adapters_) {
      static thread_local Scratch scratch;
      for (int row = 0; row < rows_; row++) most_rank_ = std::max<int>(most_rank_, change(row).rank);
      lowered_ = scratch.reserve<float>(size_t(rows_) * most_rank_);
    }
    pool.run(ceil_div(tiles_, 4), [&](int piece) {
      for (int row = piece * 4 * ROWS; row < std::min(rows_, (piece + 1) * 4 * ROWS); row++) pack_row(row);
    });
  }

  void pack_row(int row) const {
    static thread_local Scratch scratch;
    int padded = groups_ * Format::GROUP;
    const float* x = op_.x + size_t(row) * op_.inputs;
    for (int i = 0; i < op_.inputs && row + 1 < rows_; i += 16) __builtin_prefetch(x + op_.inputs + i, 0, 2);
    if (op_.gain || padded != op_.inputs) {
      float* copy = scratch.reserve<float>(padded);
      if (op_.gain)
        normalize(x, copy, op_.inputs, op_.gain, op_.shift, op_.epsilon);
      else
        std::copy_n(x, op_.inputs, copy);
      std::fill(copy + op_.inputs, copy + padded, 0.f);
      x = copy;
    }
    if (most_rank_) lower(x, row);
    if (const int32_t* order = op_.quant.order) {
      static thread_local Scratch reordering;
      float* reordered = reordering.reserve<float>(padded);
      for (int i = 0; i < padded; i++) reordered[i] = x[i < op_.inputs ? order[i] : i];
      x = reordered;
    }
    char* to = packed_ + row / ROWS * tile_bytes_ + row % ROWS * Format::ROW_BYTES;
    for (int group = 0; group < groups_; group++)
      Format::pack_row(x + group * Format::GROUP, to + group * ROWS * Format::ROW_BYTES);
  }

  LowRank change(int row) const {
    return adapters_[row] ? adapters_[row][op_.lora_index] : LowRank{};
  }

  // These two keep several sums at once, which hides the latency of an addition.
  void lower(const float* x, int row) const {
    const LowRank low = change(row);
    const int inputs = op_.inputs;
    for (int k = 0; k < low.rank; k += RANKS)
      with_constant<RANKS>(std::min<int>(RANKS, low.rank - k), [&](auto ranks) {
        constexpr int N = decltype(ranks)::value;
        const float* down = low.down + size_t(k) * inputs;
        vfloat sums[N] = {};
        auto add = [&](int i, int count) __attribute__((always_inline)) {
          UNROLL for (int n = 0; n < N; n++)
            sums[n] = mul_add(load_first(x + i, count), load_first(down + n * inputs + i, count), sums[n]);
        };
        int i = 0;
        for (; i + LANES <= inputs; i += LANES) add(i, LANES);
        if (i < inputs) add(i, inputs - i);
        UNROLL for (int n = 0; n < N; n++) lowered_[size_t(row) * most_rank_ + k + n] = sum_lanes(sums[n]);
      });
  }

  void raise(int row, int panel, vfloat* sums) const {
    const LowRank low = change(row);
    const float *up = low.up + panel * low.rank * 2 * LANES, *lowered = lowered_ + size_t(row) * most_rank_;
    vfloat parts[RANKS][2] = {};
    auto add = [&](int k, vfloat* to) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < 2; v++) to[v] = mul_add(splat(lowered[k]), load(up + (2 * k + v) * LANES), to[v]);
    };
    int k = 0;
    for (; k + RANKS <= low.rank; k += RANKS) UNROLL for (int n = 0; n < RANKS; n++) add(k + n, parts[n]);
    for (; k < low.rank; k++) add(k, parts[0]);
    UNROLL for (int v = 0; v < 2; v++) sums[v] += (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
  }

  void multiply_piece(int first_tile, int end_tile, int panel, int end_panel) const {
    if constexpr (CAN_WIDEN<Format>)
      for (; op_.quant.kind && panel < end_panel; panel++) multiply_quantized(first_tile, end_tile, panel);
    if (rows_ <= FEW_ROWS) {
      // Each half of the run is one unbroken stream of weights.
      int half = (end_panel - panel) / 2;
      for (int i = panel; i < panel + half; i++)
        with_constant<FEW_ROWS>(rows_, [&](auto R) { multiply_tile<R, 2>(0, i, half, STREAM_AHEAD, 64); });
      panel += 2 * half;
    }
    // A lone tile streams its own panel. Several share out the fetching of the next one.
    const int tiles = end_tile - first_tile, pace = ceil_div(64, tiles);
    for (; panel < end_panel; panel++)
      for (int i = 0, tile = first_tile; i < tiles; i++, tile++) {
        size_t ahead = tiles == 1 ? STREAM_AHEAD : panel_bytes_ + panel_bytes_ / tiles * i;
        with_constant<ROWS>(tile_rows(tile), [&](auto R) { multiply_tile<R, 1>(tile, panel, 0, ahead, pace); });
      }
  }

  int tile_rows(int tile) const { return std::min(ROWS, rows_ - tile * ROWS); }

  template <int R, int P>
  __attribute__((noinline)) void multiply_tile(int tile, int panel, int apart, size_t ahead, size_t pace) const {
    Panels<P> panels{weights(panel), apart * panel_bytes_, weights(panel) + ahead, pace};
    for (int r = 0; R > FEW_ROWS && r < R; r++) prefetch_place(tile * ROWS + r, panel);
    vfloat sums[R][2 * P];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = vfloat{};
    const char* rows = packed_ + tile * tile_bytes_;
    for (const char* end = rows + tile_bytes_; rows < end; rows += ROWS * Format::ROW_BYTES)
      Format::template multiply<R, P>(rows, panels, sums);
    UNROLL for (int p = 0; p < P; p++) {
      if (plain_ && (panel + p * apart + 1) * 2 * LANES <= op_.outputs) {
        store_plain<R>(tile * ROWS, panel + p * apart, [&](int r, int v) { return sums[r][2 * p + v]; });
        continue;
      }
      vfloat results[R][2];  // A copy, so that `sums` never needs an address.
      UNROLL for (int r = 0; r < R; r++) results[r][0] = sums[r][2 * p], results[r][1] = sums[r][2 * p + 1];
      finish(results, R, tile * ROWS, panel + p * apart);
    }
  }

  // What `finish` does, straight from the registers, for a whole panel that needs only its bias and `add`.
  template <int R, class F>
  INLINE void store_plain(int row, int panel, F sum) const {
    const size_t column = panel * 2 * LANES, stride = op_.outputs;
    float* to = op_.out + row * stride + column;
    const float* add = op_.add ? op_.add + (to - op_.out) : nullptr;
    vfloat bias[2] = {};
    if (op_.bias) bias[0] = load(op_.bias + column), bias[1] = load(op_.bias + column + LANES);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++) {
      vfloat y = sum(r, v) + bias[v];
      if (add) y += load(add + r * stride + v * LANES);
      store(to + r * stride + v * LANES, y);
    }
  }

  QuantizedPanel quantized(int panel) const { return {op_.quant, op_.weight, size_t(panel), groups_ * Format::GROUP}; }

  // Widens a few groups at a time, and multiplies every tile by them while they are in the cache.
  void multiply_quantized(int first_tile, int end_tile, int panel) const {
    static thread_local Scratch scratch;
    alignas(64) char widened[WIDENED_GROUPS * Format::PANEL_BYTES];
    const int tiles = end_tile - first_tile;
    auto* sums = scratch.reserve<vfloat[ROWS][2]>(tiles);
    std::memset(sums, 0, tiles * sizeof *sums);
    const QuantizedPanel from = quantized(panel);
    for (int group = 0; group < groups_; group += WIDENED_GROUPS) {
      const int count = std::min(WIDENED_GROUPS, groups_ - group);
      from.widen<Format>(group * Format::GROUP, (group + count) * Format::GROUP, widened);
      // The weights are in the cache, so the products fetch other lines: those of the first few
      // tiles the next codes, and later ones the next tile's rows.
      const int sharers = std::min(tiles, 3), group_bytes = Format::GROUP * op_.quant.input_bytes();
      for (int i = 0; i < tiles; i++) {
        const char* rows = packed_ + (first_tile + i) * tile_bytes_ + group * ROWS * Format::ROW_BYTES;
        const char* codes = from.codes((group + count) * Format::GROUP) + i * count * group_bytes / sharers;
        const int fetched_bytes = i < sharers ? group_bytes / sharers : ROWS * Format::ROW_BYTES;
        const size_t pace = ceil_div(64 * fetched_bytes, Format::PANEL_BYTES);
        const Panels<1> panels{widened, 0, i < sharers ? codes : rows + tile_bytes_, pace};
        with_constant<ROWS>(tile_rows(first_tile + i), [&](auto R) { add_groups<R>(rows, panels, count, sums[i]); });
      }
    }
    for (int i = 0; i < tiles; i++) finish(sums[i], tile_rows(first_tile + i), (first_tile + i) * ROWS, panel);
  }

  template <int R>
  __attribute__((noinline)) static void add_groups(const char* rows, Panels<1> panels, int count, vfloat (*kept)[2]) {
    vfloat sums[R][2];
    UNROLL for (int r = 0; r < R; r++) sums[r][0] = kept[r][0], sums[r][1] = kept[r][1];
    for (; count; count--, rows += ROWS * Format::ROW_BYTES) Format::template multiply<R, 1>(rows, panels, sums);
    UNROLL for (int r = 0; r < R; r++) kept[r][0] = sums[r][0], kept[r][1] = sums[r][1];
  }

  // Where a row's results for a panel go, as floats or packed.
  INLINE char* place(int row, int panel) const {
    const size_t column = panel * panel_outputs_;
    if (!packs_results()) return (char*)(op_.out + size_t(row) * op_.outputs + column);
    constexpr size_t GROUP = Bfloat16::GROUP;
    const size_t first = row / ROWS * ROWS * size_t(op_.outputs) + column / GROUP * ROWS * GROUP;
    return (char*)op_.out + (first + row % ROWS * GROUP + column % GROUP) * 2;
  }

  INLINE bool packs_results() const { return std::is_same_v<Format, Bfloat16> && op_.packed_out && fused_; }

  // A tile's results lie in as many pages as it has rows, where the processor foresees nothing.
  INLINE void prefetch_place(int row, int panel) const {
    const char* to = place(row, panel);
    __builtin_prefetch(to, 0, 2);
    if (LANES == 16 && panel_outputs_ > LANES && !packs_results()) __builtin_prefetch(to + 64, 0, 2);
  }

  // Turns the sums of some rows of one tile into results.
  __attribute__((noinline)) void finish(vfloat (*sums)[2], int rows, int row, int panel) const {
    if (most_rank_)
      for (int r = 0; r < rows; r++) raise(row + r, panel, sums[r]);
    vfloat bias[2] = {};
    if (op_.bias) std::memcpy(bias, op_.bias + panel * 2 * LANES, sizeof bias);
    const int activation = op_.activation, left = op_.outputs - panel * panel_outputs_;
    const bool packs = packs_results();
    const size_t stride = packs ? Bfloat16::ROW_BYTES : op_.outputs * sizeof(float);
    char* to = place(row, panel);
    const float* add = op_.add ? op_.add + ((float*)to - op_.out) : nullptr;
    auto put = [&](int r, int column, vfloat y) __attribute__((always_inline)) {
      if (packs) return store_bfloat16(to + r * stride + column * 2, y);
      if (add) y += load_first(add + r * stride / sizeof(float) + column, left - column);
      store_first((float*)(to + r * stride) + column, y, left - column);
    };
    for (int r = 0; r < rows; r++) {
      vfloat first = sums[r][0] + bias[0], second = sums[r][1] + bias[1];
      if (activation == SWIGLU) {
        put(r, 0, gated<ROUGH>(first, first) * second);
        continue;
      }
      if (is_gated(activation)) {
        put(r, 0, activate(first, activation == GEGLU ? GELU : GELU_TANH) * second);
        continue;
      }
      if (activation != NONE) first = activate(first, activation), second = activate(second, activation);
      put(r, 0, first), put(r, LANES, second);
    }
  }

  static INLINE vfloat activate(vfloat x, int kind) {
    return kind == GELU_TANH ? gelu_tanh<ROUGH>(x) : kind == GELU ? gelu<ROUGH>(x) : gated<ROUGH>(x, x * 1.702f);
  }

  const char* weights(int panel) const { return op_.weight + panel * panel_bytes_; }

  const Linear& op_;
  const Adapters adapters_;
  const int rows_, groups_, tiles_, panel_outputs_, panels_;
  const size_t tile_bytes_, panel_bytes_;
  const bool fused_, plain_;
  char* packed_ = nullptr;  // [tile][group][ROWS][ROW_BYTES]
  int most_rank_ = 0;
  float* lowered_ = nullptr;  // [row][most_rank_]
};
