// The C interface. A program is a list of operations on fixed buffers: Python records a model's
// once, and replays it for any number of rows in one call.
#include <variant>

#include "attention.h"
#include "bfloat16_format.h"
#include "delta.h"
#include "elementwise.h"
#include "float_formats.h"
#include "int16_attention.h"
#include "int16_format.h"
#include "int4_format.h"
#include "int8_format.h"
#include "linear.h"
#include "moe.h"
#include "processor.h"
#include "sampling.h"

#if defined(AMX)
#include "amx_attention.h"
#include "amx_linear.h"
using Bfloat16Kernel = AmxBfloat16Kernel;
using Int8Kernel = AmxInt8Kernel;
using Bfloat16Attention = AmxAttentionKernel;
#else
using Bfloat16Kernel = LinearKernel<Bfloat16>;
using Int8Kernel = LinearKernel<Int8>;
using Bfloat16Attention = AttentionKernel<uint16_t, 2>;
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

using Program = std::vector<std::variant<Linear, Attention, Normalize, Scale, FusedMoe, Delta>>;

void run(const Linear& op, Pool& pool, int rows, Adapters adapters) {
  switch (op.format) {
    case FLOAT32: return LinearKernel<Float32>(op, rows, adapters).run(pool);
    case WIDENED_BFLOAT16: return LinearKernel<WidenedBfloat16>(op, rows, adapters).run(pool);
    case INT8: return Int8Kernel(op, rows, adapters).run(pool);
    case INT4: return LinearKernel<Int4>(op, rows, adapters).run(pool);
#if defined(HAS_BFLOAT16_PRODUCT)
    case BFLOAT16: return Bfloat16Kernel(op, rows, adapters).run(pool);
#endif
#if defined(HAS_INT16_PRODUCT)
    case INT16: return LinearKernel<Int16>(op, rows, adapters).run(pool);
#endif
  }
}

static void run(const Attention& op, Pool& pool, int rows) {
  switch (op.format) {
    case FLOAT32: return AttentionKernel<float, 1>(op, rows).run(pool);
    case WIDENED_BFLOAT16: return AttentionKernel<uint16_t, 1>(op, rows).run(pool);
#if defined(HAS_BFLOAT16_PRODUCT)
    case BFLOAT16: return Bfloat16Attention(op, rows).run(pool);
#endif
#if defined(HAS_INT16_PRODUCT)
    case INT16: return Int16AttentionKernel(op, rows).run(pool);
#endif
  }
}

template <class Op>
static void run(const Op& op, Pool& pool, int rows, Adapters) {
  run(op, pool, rows);
}

EXPORT int tp_lanes() { return LANES; }

EXPORT int tp_bfloat16_pays() { return bfloat16_pays(); }
EXPORT int tp_int16_pays() { return int16_pays(); }
EXPORT int tp_supports(const char* variant) { return supports(variant); }

struct IntegerPacking {
  int group_bytes;
  void (*pack_column)(const float*, int, char*);
};

static IntegerPacking integer_packing(int format) {
#if defined(HAS_INT16_PRODUCT)
  if (format == INT16) return {Int16::PANEL_BYTES, Int16::pack_column};
#endif
  if (format == INT8) return {Int8::PANEL_BYTES, Int8::pack_column};
  return {Int4::PANEL_BYTES, Int4::pack_column};
}

EXPORT int tp_integer_group() { return ROTATED_INPUTS; }
EXPORT int tp_integer_group_bytes(int format) { return integer_packing(format).group_bytes; }

// Quantises weights from [panels][2 * LANES][groups][group] to [panels][groups][group's bytes].
EXPORT void tp_pack_integers(int format, const float* from, char* to, int panels, int groups, Pool* pool) {
  [[maybe_unused]] FlushDenormals flush;
  const auto pack = integer_packing(format).pack_column;
  const size_t bytes = tp_integer_group_bytes(format);
  pool->run(panels, [&](size_t panel) {
    const float* weights = from + panel * 2 * LANES * groups * ROTATED_INPUTS;
    for (int column = 0; column < 2 * LANES; column++)
      for (int group = 0; group < groups; group++, weights += ROTATED_INPUTS)
        pack(weights, column, to + (panel * groups + group) * bytes);
  });
}

EXPORT Pool* tp_pool_new(int threads, int l2_bytes) { return new Pool(threads, l2_bytes); }
EXPORT void tp_pool_free(Pool* pool) { delete pool; }

EXPORT Program* tp_program_new() { return new Program; }
EXPORT void tp_program_free(Program* program) { delete program; }
EXPORT void tp_add_linear(Program* program, const Linear* op) { program->push_back(*op); }
EXPORT void tp_add_attention(Program* program, const Attention* op) { program->push_back(*op); }
EXPORT void tp_add_normalize(Program* program, const Normalize* op) { program->push_back(*op); }
EXPORT void tp_add_scale(Program* program, const Scale* op) { program->push_back(*op); }
EXPORT void tp_add_fusedmoe(Program* program, const FusedMoe* op) { program->push_back(*op); }
EXPORT void tp_add_delta(Program* program, const Delta* op) { program->push_back(*op); }

// Says that only the last operation reads what the one before it wrote to `buffer`.
EXPORT void tp_discard(Program* program, const float* buffer) {
  if (program->size() < 2) return;
  Linear *first = std::get_if<Linear>(&program->end()[-2]), *second = std::get_if<Linear>(&program->back());
  if (first && second && first->out == buffer && second->x == buffer) fuse(*first, *second);
}

// Runs the operations from `first` up to `end`, and counts each in `done`, for other threads to see.
EXPORT void tp_run(const Program* program, int first, int end, Pool* pool, int rows,
                   Adapters adapters, volatile int64_t* done) {
  [[maybe_unused]] FlushDenormals flush;
  pool->follow_caller();
  for (int i = first; i < end; i++, *done = *done + 1)
    std::visit([&](const auto& op) { run(op, *pool, rows, adapters); }, (*program)[i]);
}

EXPORT void tp_sample(SamplingRow* rows, int count, int vocabulary, Pool* pool) {
  [[maybe_unused]] FlushDenormals flush;
  pool->run(count, [&](int i) { rows[i].token = sampling::sample(rows[i], vocabulary); });
}
