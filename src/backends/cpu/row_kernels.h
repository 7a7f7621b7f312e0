// What the row-wise operators of a transformer block ask of an instruction set. Each call serves one token,
// apart from the delta rule's.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/type.h"
#include "ops/activation.h"

namespace gatefuse::cpu {

struct Row {
  std::byte* data = nullptr;  // null for an argument that was left out
  Type type = Type::f32;
  int64_t next = 0;             // the bytes to the next token's row, which kernels prefetch
  bool bypasses_cache = false;  // for an output that starts on a cache line, and is too large to stay
};

// x += multiplier (y + bias); out = (rms(x) weight (1 + scale) + shift) out_scale.
struct NormRows {
  Row x, y, bias, multiplier, weight, scale, shift, out;
  int64_t columns;
  float eps;
  float y_scale;  // 1, or NaN for a row outside the tables
  float out_scale;
  bool centered;
};

// One token's heads of q, k or v.
struct HeadRows {
  Row heads, bias, weight;
  int64_t count;
  int64_t stride;  // from head to head
  int64_t bias_stride;
  int size;
  const float* cos;
  const float* sin;
  int pairs;
  bool interleaved;
  bool norm;
  float eps;
  float bias_scale;
  float scale;
};

struct GatedRows {
  Row gate, up, gate_bias, up_bias, out;
  int64_t columns;
  float out_scale;
};

// x lies in pieces: piece i starts at i / inner * outer_stride + i % inner * inner_stride.
struct HadamardRows {
  Row x, signs, out;
  int64_t columns;
  int64_t piece_size;
  int64_t inner;
  int64_t outer_stride;
  int64_t inner_stride;
  int block_size;
  float scale;
  bool inverse;
};

// Some tokens of one head of the delta rule. The sizes are multiples of 16, and the arrays hold the tokens
// end to end.
struct DeltaSteps {
  static constexpr int largest_size = 256;
  std::byte* state;
  int64_t stride;
  float* q;  // these two get normalized
  float* k;
  float* values;  // v, and afterwards the results
  const float* kept;
  const float* strength;
  int tokens;
  int key_size;
  int value_size;
  float eps;
};

// sums += inputs weights. The pitches keep the rows from competing for the same cache sets.
struct alignas(64) TransposedPanel {
  static constexpr int slot_step = 6;
  static constexpr int most_slots = 192;
  static constexpr int most_rows = 96;
  static constexpr int most_columns = 256;
  float weights[most_rows][most_columns + 16];
  float inputs[most_slots][most_rows + 16];
  float sums[most_slots][most_columns + 16];
};

struct SampleKernels;

struct RowKernels {
  void (*residual_norm)(const NormRows& rows);
  void (*prepare_heads)(const HeadRows& rows);
  void (*activate)(const Activation& activation, const GatedRows& rows);
  void (*copy)(Row from, Row to, int64_t columns);  // bit for bit, if the types agree
  void (*round_to_q8_0)(Row from, std::byte* to, int64_t columns);
  void (*add_products)(const float* first, const float* second, int count, float* sums);
  void (*advance_state)(const DeltaSteps& steps);
  void (*hadamard)(const HadamardRows& rows);
  const SampleKernels* sample;
  // May go beyond the counts, to a whole step of slots and to whole vectors.
  void (*multiply_transposed)(TransposedPanel& panel, int slots, int rows, int columns);
};

}  // namespace gatefuse::cpu
