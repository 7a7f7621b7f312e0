// The parts of a kernel set that serve all formats, and its table. Compiled once for each set.
#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/float_loop.h"

namespace gatefuse::cpu::GATEFUSE_SET {

const FormatKernels* find_format(Type type);
extern const MatmulUnit fast_unit;
extern const RowKernels row_kernels;
extern const AttentionKernels attention_kernels;

namespace {

// Plain floats, with zeros up to the end of a step.
void encode_floats(const float* values, int count, std::byte* blocks) {
  memcpy(blocks, values, count * sizeof(float));
  memset(blocks + count * sizeof(float), 0, (round_up(count, step_values) - count) * sizeof(float));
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

constexpr Encoding float_encoding{step_values, step_values * sizeof(float), encode_floats};

}  // namespace

extern const Matmul exact_on_codes{"f32 panels", &float_encoding, multiply_in_passes<FloatLoop<CodeTile>>};
extern const Matmul exact_on_floats{"f32 panels", &float_encoding, multiply_in_passes<FloatLoop<FloatTile>>};

extern const KernelSet kernel_set{set_name, panel_rows,   find_format,        &fast_unit,
                                  nullptr,  &row_kernels, &attention_kernels, store,
                                  activate, accumulate,   read_memory};

}  // namespace gatefuse::cpu::GATEFUSE_SET
