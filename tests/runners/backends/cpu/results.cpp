// Writes the kernels' results for seeded inputs to stdout, as float32. An emulator can run this,
// where it could not run Python and torch.
#include <cstdio>
#include <random>

#include "api.cpp"

static std::vector<float> random_floats(size_t count) {
  static std::mt19937 bits;
  std::vector<float> values(count);
  for (float& value : values) value = int(bits() % 255 - 127) / 128.f;  // Each is a bfloat16 too.
  return values;
}

int main(int, char** arguments) {
  if (!tp_supports(arguments[1])) return 2;
  constexpr int ROWS = 61, INPUTS = 128, OUTPUTS = 40, HEADS = 3, DIM = 32;
  Pool pool(2, 1 << 19);
  std::vector<float> x = random_floats(ROWS * INPUTS), out(ROWS * HEADS * DIM);
  for (int format : {FLOAT32, WIDENED_BFLOAT16, tp_bfloat16_pays() ? BFLOAT16 : FLOAT32, INT8, INT4}) {
    std::vector<float> weight = random_floats(INPUTS * OUTPUTS), packed = weight;
    if (format >= INT8)
      tp_pack_integers(format, weight.data(), (char*)packed.data(), OUTPUTS / (2 * LANES), 2, &pool);
    else if (format != FLOAT32)
      for (size_t i = 0; i < weight.size(); i++)
        store((uint16_t*)packed.data() + i, uint16_t(load<uint32_t>(&weight[i]) >> 16));
    Linear op{};
    op.x = x.data(), op.weight = (char*)packed.data(), op.out = out.data();
    op.inputs = INPUTS, op.outputs = OUTPUTS, op.format = format, op.activation = GELU_TANH;
    for (int rows : {ROWS, 1}) {
      run(op, pool, rows, nullptr);
      std::fwrite(out.data(), 4, rows * OUTPUTS, stdout);
    }
  }
  std::vector<int32_t> counting(ROWS + 1), zeros(ROWS);
  std::iota(counting.begin(), counting.end(), 0);
  for (int format : {FLOAT32, WIDENED_BFLOAT16, tp_bfloat16_pays() ? BFLOAT16 : FLOAT32})
    for (int rows : {ROWS, 3}) {
      std::vector<float> qkv = random_floats(ROWS * (HEADS + 2) * DIM), pages(4 * 2 * BLOCK_TOKENS * DIM);
      Attention op{};
      op.qkv = qkv.data(), op.out = out.data(), op.pages = pages.data(), op.format = format;
      op.positions = op.block_tables = counting.data(), op.visible = counting.data() + 1;
      op.table_starts = op.skipped = zeros.data(), op.block_stride = 2 * BLOCK_TOKENS * DIM;
      op.heads = HEADS, op.kv_heads = op.stores = 1, op.head_dim = op.padded_dim = DIM;
      run(op, pool, rows);
      std::fwrite(out.data(), 4, rows * HEADS * DIM, stdout);
    }
}
