// The C interface. A program is a list of operations on fixed buffers: Python records a model's
// once, and replays it for any number of rows in one call.
#include <variant>

#include "attention.h"
#include "bfloat16_format.h"
#include "delta.h"
#include "elementwise.h"
#include "float_formats.h"
#include "int8_format.h"
#include "linear.h"
#include "moe.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using Program = std::vector<std::variant<Linear, Attention, Normalize, Scale, FusedMoe, Delta>>;

// Format in packing.py must match this.
enum Format { FLOAT32, WIDENED_BFLOAT16, BFLOAT16, INT8 };

void run(const Linear& op, Pool& pool, int rows, Adapters adapters) {
  switch (op.format) {
    case FLOAT32: return LinearKernel<Float32>(op, rows, adapters).run(pool);
    case WIDENED_BFLOAT16: return LinearKernel<WidenedBfloat16>(op, rows, adapters).run(pool);
    case INT8: return LinearKernel<Int8>(op, rows, adapters).run(pool);
#if defined(HAS_BFLOAT16_PRODUCT)
    case BFLOAT16: return LinearKernel<Bfloat16>(op, rows, adapters).run(pool);
#endif
  }
}

static void run(const Attention& op, Pool& pool, int rows) { AttentionKernel(op, rows).run(pool); }

template <class Op>
static void run(const Op& op, Pool& pool, int rows, Adapters) {
  run(op, pool, rows);
}

EXPORT int tp_lanes() { return LANES; }

EXPORT int tp_int8_group() { return Int8::GROUP; }
EXPORT int tp_int8_group_bytes() { return Int8::PANEL_BYTES; }

// Quantises weights from [panels][2 * LANES][groups][GROUP] to [panels][groups][PANEL_BYTES].
EXPORT void tp_pack_int8(const float* from, char* to, int panels, int groups) {
  for (int panel = 0; panel < panels; panel++, to += size_t(groups) * Int8::PANEL_BYTES)
    for (int column = 0; column < 2 * LANES; column++)
      for (int group = 0; group < groups; group++, from += Int8::GROUP)
        Int8::pack_column(from, column, to + size_t(group) * Int8::PANEL_BYTES);
}

[[maybe_unused]] static double best_seconds(Format format) {
  constexpr int ROWS = 4 * TILE_ROWS, WIDTH = 256;
  std::vector<float> x(ROWS * WIDTH), weight(WIDTH * WIDTH), out(ROWS * WIDTH);
  Linear op{};
  op.x = x.data(), op.weight = (const char*)weight.data(), op.out = out.data();
  op.inputs = op.outputs = WIDTH, op.format = format;
  Pool pool(1);
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 100; trial++) {
    auto start = std::chrono::steady_clock::now();
    run(op, pool, ROWS, nullptr);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// Having the bfloat16 product does not make it faster than two float32 ones, so this times both.
EXPORT int tp_bfloat16_pays() {
#if defined(__AVX512BF16__)
  static const bool pays = best_seconds(BFLOAT16) * 1.3 < best_seconds(WIDENED_BFLOAT16);
  return pays;
#elif defined(EMULATE)
  return true;
#else
  return false;
#endif
}

// Whether this processor and its operating system run a variant. Ask the portable library.
EXPORT int tp_supports(const char* variant) {
  auto is = [&](const char* name) { return std::strcmp(variant, name) == 0; };
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool vnni = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
              __builtin_cpu_supports("avx512vnni");
  if (is("avx2")) return avx2;
  if (is("avx512-vnni")) return vnni;
#if !defined(__clang__) || __clang_major__ >= 10
  if (is("avx512-bf16")) return vnni && __builtin_cpu_supports("avx512bf16");
#endif
#endif
  return is("portable");
}

EXPORT Pool* tp_pool_new(int threads) { return new Pool(threads); }
EXPORT void tp_pool_free(Pool* pool) { delete pool; }

EXPORT Program* tp_program_new() { return new Program; }
EXPORT void tp_program_free(Program* program) { delete program; }
EXPORT void tp_add_linear(Program* program, const Linear* op) { program->push_back(*op); }
EXPORT void tp_add_attention(Program* program, const Attention* op) { program->push_back(*op); }
EXPORT void tp_add_normalize(Program* program, const Normalize* op) { program->push_back(*op); }
EXPORT void tp_add_scale(Program* program, const Scale* op) { program->push_back(*op); }
EXPORT void tp_add_fusedmoe(Program* program, const FusedMoe* op) { program->push_back(*op); }
EXPORT void tp_add_delta(Program* program, const Delta* op) { program->push_back(*op); }

// Runs the operations from `first` up to `end`, and counts each in `done`, for other threads to see.
EXPORT void tp_run(const Program* program, int first, int end, Pool* pool, int rows,
                   Adapters adapters, volatile int64_t* done) {
  [[maybe_unused]] FlushDenormals flush;
  for (int i = first; i < end; i++, *done = *done + 1)
    std::visit([&](const auto& op) { run(op, *pool, rows, adapters); }, (*program)[i]);
}

EXPORT void tp_sample(SamplingRow* rows, int count, int vocabulary, Pool* pool) {
  [[maybe_unused]] FlushDenormals flush;
  pool->run(count, [&](int i) { rows[i].token = sampling::sample(rows[i], vocabulary); });
}
