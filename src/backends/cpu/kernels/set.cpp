// The parts of a kernel set that serve all formats, and its table. Compiled once for each set.
#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/float_loop.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {

#define GATEFUSE_DECLARE_KERNELS(Format) extern const FormatKernels kernels_##Format;
GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_DECLARE_KERNELS)
extern const RowKernels row_kernels;
extern const AttentionKernels attention_kernels;

namespace {

constexpr int float_block_values = FloatTile<formats::F32>::values;

const FormatKernels* find_format(Type type) {
#define GATEFUSE_MATCH_KERNELS(Format) \
  if (type == formats::Format::type) return &kernels_##Format;
  GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_MATCH_KERNELS)
  return nullptr;
}

void encode_floats(const float* values, int count, std::byte* blocks) {
  memcpy(blocks, values, count * sizeof(float));
  memset(blocks + count * sizeof(float), 0, (round_up(count, float_block_values) - count) * sizeof(float));
}

void store(const float* values, int64_t count, Type type, std::byte* row, int64_t first) {
  int64_t i = 0;
  if (type == Type::f32) {
    float* floats = reinterpret_cast<float*>(row) + first;
    for (; i + lanes <= count; i += lanes) save(load<Floats>(values + i), floats + i);
    for (; i < count; ++i) floats[i] = values[i];
    return;
  }
  uint16_t* shorts = reinterpret_cast<uint16_t*>(row) + first;
  if (type == Type::f16) {
    for (; i + lanes <= count; i += lanes) store_halves(load<Floats>(values + i), shorts + i);
    for (; i < count; ++i) shorts[i] = float_to_half(values[i]);
  } else {
    for (; i < count; ++i) shorts[i] = float_to_bfloat(values[i]);
  }
}

void activate(const Activation& activation, const float* up, int count, float* __restrict gate) {
  for (int i = 0; i < count; i += lanes) {
    save(gated(activation, load<Floats>(gate + i), load<Floats>(up + i)), gate + i);
  }
}

// Not fused, so that a value's bits do not depend on whether it falls in the vector part of the loop.
void accumulate(const float* values, float weight, int count, float* __restrict totals) {
  for (int i = 0; i < count; ++i) totals[i] += weight * values[i];
}

// Several streams keep more reads in flight than one.
uint32_t read_memory(const std::byte* data, size_t bytes) {
  constexpr size_t streams = 8;
  const size_t length = bytes / streams;
  Words checksum{};
  for (size_t offset = 0; offset + sizeof(Words) <= length; offset += sizeof(Words)) {
    for (size_t stream = 0; stream < streams; ++stream)
      checksum ^= load<Words>(data + stream * length + offset);
  }
  uint32_t result = 0;
  for (int lane = 0; lane < lanes; ++lane) result ^= checksum[lane];
  return result;
}

// The step of the integer loop, with nothing around it.
int64_t multiply_in_registers(int rounds) {
  constexpr int chains = 8;
  Words codes{};
  Words inputs{};
  Words sums[chains] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 8
    for (Words& sum : sums) {
      pin(codes);
      pin(inputs);
      sum = add_shorts(sum, multiply_bytes(codes, inputs));
      pin(sum);
    }
  }
  Words all{};
#pragma GCC unroll 8
  for (const Words& sum : sums) all ^= sum;
  [[maybe_unused]] const volatile uint32_t kept = all[0];
  return int64_t{rounds} * chains * 2 * int64_t{sizeof(Words)};
}

}  // namespace

const Encoding float_encoding{float_block_values, float_block_values * sizeof(float), encode_floats};

extern const KernelSet kernel_set{set_name, panel_rows, find_format, &row_kernels, &attention_kernels,
                                  store,    activate,   accumulate,  read_memory,  multiply_in_registers};

}  // namespace gatefuse::cpu::GATEFUSE_SET
