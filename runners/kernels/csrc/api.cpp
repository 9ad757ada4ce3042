// The C interface. A program is a list of operations on fixed buffers: Python records a model's
// once, and replays it for any number of rows in one call.
#include <new>
#include <variant>

#include "attention.h"
#include "float_formats.h"
#include "linear.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using Program = std::vector<std::variant<Linear, Attention>>;

// Mirrored by packing.py.
enum Format { FLOAT32, WIDENED_BFLOAT16 };

static void run(const Linear& op, Pool& pool, int rows) {
  switch (op.format) {
    case FLOAT32: return LinearKernel<Float32>(op, rows).run(pool);
    case WIDENED_BFLOAT16: return LinearKernel<WidenedBfloat16>(op, rows).run(pool);
  }
}

static void run(const Attention& op, Pool& pool, int rows) { AttentionKernel(op, rows).run(pool); }

EXPORT int tp_lanes() { return LANES; }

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

EXPORT void tp_run(const Program* program, Pool* pool, int rows) {
  for (const auto& step : *program) std::visit([&](const auto& op) { run(op, *pool, rows); }, step);
}
