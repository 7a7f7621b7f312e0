// What the operators ask of an instruction set. Kernels have no state, threads or allocation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/type.h"
#include "ops/activation.h"

namespace gatefuse::cpu {

inline constexpr int most_panel_rows = 32;
// Enough to make unpacking cheap, and few enough for their inputs to stay in the second-level cache.
inline constexpr int most_batch_slots = 64;
// Rows are converted in pieces of this many values, a multiple of every format's block.
inline constexpr int piece_values = 256;
inline constexpr int vector_alignment = 64;

struct Rows {
  const std::byte* data;
  int64_t stride;
};

struct Pacer;

// All that most kernels know of a format.
struct Unpacker {
  int block_values;
  int block_bytes;
  // Columns [first, first + count) of a panel's rows, into the tile of kernels/tiles.h that fits the format.
  void (*unpack)(const uint8_t* const* rows, int64_t first, int count, Pacer& pacer, void* tile);
};

// The weights that one kernel call multiplies.
struct Panel {
  const Unpacker* unpacker;
  Rows rows;
  int row_count;  // 1 to KernelSet::panel_rows
  int64_t columns;
  Rows upcoming;  // the next call's, which this one starts to prefetch
};

// The form in which a kernel reads activations: a series of blocks.
struct Encoding {
  int block_values;
  int block_bytes;
  void (*encode)(const float* values, int count, std::byte* blocks);  // at most one piece
};

// Which rows a kernel reads fastest as one panel, while it waits for memory.
enum class RowOrder { far_apart, neighbours };

struct Matmul {
  const char* name;
  const Encoding* encoding;
  // sums[token * panel_rows + row] = the row times inputs[token]. The sums are aligned for vectors, and
  // those of missing rows are to be ignored. A sum's bits depend on its own row and input alone.
  void (*multiply)(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums);
  RowOrder row_order = RowOrder::far_apart;
};

struct FormatKernels {
  void (*decode)(const std::byte* row, int64_t first, int64_t count, float* values);
  Unpacker unpacker;
  const Matmul* exact;
};

// The instructions that serve fast precision.
struct MatmulUnit {
  const Matmul* (*matmul)(Type type);  // for a quantized format
  // Shows the unit's peak rate, and returns its count of operations.
  int64_t (*multiply_in_registers)(int rounds);
};

struct RowKernels;
struct AttentionKernels;

struct KernelSet {
  const char* name;
  int panel_rows;
  const FormatKernels* (*format)(Type type);  // null if there is no decoder
  const MatmulUnit* fast;
  const MatmulUnit* bulk;  // null, or a faster one for many tokens an expert
  const RowKernels* rows;
  const AttentionKernels* attention;

  // Rounds values to a float type, into columns [first, first + count) of a row.
  void (*store)(const float* values, int64_t count, Type type, std::byte* row, int64_t first);
  // gate = activation(gate, up), for a multiple of panel_rows values.
  void (*activate)(const Activation& activation, const float* up, int count, float* gate);
  // totals += weight * values
  void (*accumulate)(const float* values, float weight, int count, float* totals);

  // Shows the memory's limit, and returns a checksum.
  uint32_t (*read_memory)(const std::byte* data, size_t bytes);

  // May find a faster matmul than `fast` has for so few tokens an expert that they wait for memory.
  const Matmul* (*few_tokens)(Type type, int64_t columns) = nullptr;
};

}  // namespace gatefuse::cpu
