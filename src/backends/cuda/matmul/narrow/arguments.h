// How the narrow kernel shares out its work, and what it and the launches around it take.
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

struct NarrowTile {
  // A fourth would leave no registers for the launches before and after to wait beside it.
  static constexpr int groups = 3;  // warpgroups that multiply
  static constexpr int panel_rows = groups * HopperTile::group_rows;
  static constexpr int threads = 128 * groups + 64;
  static constexpr int most_matrices = 4;
  static constexpr int most_stages = 4;          // of activations
  static constexpr int most_weight_stages = 24;  // of all warpgroups
  static constexpr int barrier_bytes = (most_stages + most_weight_stages) * 16;
  // With room to align the rings, and to read a word past their end.
  static constexpr int fixed_bytes = barrier_bytes + 1024 + 16;
};

// Activations in halves, with a scale for each span of each token, so that a warp can make them without a
// look at the rest of the row. A span lies as in shared memory:
//
//   values   [quarter][token][swizzled]
//   means    of each 32 values, as a half and what that drops: [octet][8 of the 16][token of the octet]
//   scales   [token]
struct RoundedSpans {
  char* data = nullptr;
  int width = 0;  // in tokens, with those that pad

  GATEFUSE_INLINE static constexpr int means_offset(int width) { return 4 * width * quarter_bytes; }
  GATEFUSE_INLINE static constexpr int scales_offset(int width) { return means_offset(width) + 32 * width; }
  GATEFUSE_INLINE static constexpr int span_bytes(int width) { return scales_offset(width) + 4 * width; }
  GATEFUSE_INLINE static constexpr int stage_bytes(int width) { return round_up(span_bytes(width), 1024); }
};

// A matrix is cut into panels of rows, and a unit of work is one span of a panel. Each of the matrix's thread
// blocks takes an equal run of units, and leaves a part of the sums for each panel that its run touches.
struct NarrowShare {
  uint32_t first_block = UINT32_MAX;
  uint32_t blocks = 0;  // at most `units`
  uint32_t units = 0;
  float* sums = nullptr;  // [part][token][row of the panel], where part = block + panel

  GATEFUSE_INLINE uint32_t first_unit(uint32_t block) const { return block * units / blocks; }
  GATEFUSE_INLINE uint32_t block_of(uint32_t unit) const { return ((unit + 1) * blocks - 1) / units; }
};

struct NarrowArguments {
  struct Matrix {
    NarrowShare share;
    Boxes boxes;
    Type format;
    int pitch;
    int span_bytes;
    int weight_stages;  // of each warpgroup
    int activation_stages;
  };
  CUtensorMap maps[NarrowTile::most_matrices];  // as in HopperArguments
  struct Plain {
    Matrix matrices[NarrowTile::most_matrices];
    RoundedSpans x;
    int tokens;
    int columns;
    int spans;
  } plain;
};

using NarrowKernel = void (*)(NarrowArguments, uint64_t*);
NarrowKernel narrow_kernel(int width);  // for 16, 32 or 64 tokens

// The formats in which large dense models usually come.
constexpr bool has_narrow_kernel(Type format) {
  return format == Type::q4_k || format == Type::q5_k || format == Type::q6_k || format == Type::q4_0 ||
         format == Type::q8_0;
}

struct RoundSpansArguments {
  NormedInput input;
  RoundedSpans out;
  float* squares;  // [token][span], with a norm
  int tokens;
  bool releases_early;  // see release_next_kernel
};
void launch_round_spans(Launcher& launcher, const RoundSpansArguments& arguments);

// Adds up the parts, and does all that follows a product.
struct FinishPanelsArguments {
  struct Product {
    uint32_t first_span = UINT32_MAX;  // of its results, among those of all products
    NarrowShare sides[2];              // the second with a gate
    Epilogue epilogue;
  };
  Product products[NarrowTile::most_matrices];
  const float* squares;  // with a norm, whose divisor the sums still lack
  float eps;
  int tokens;
  int columns;    // of the input
  View residual;  // optional
  float scale;
  RoundedSpans next;  // takes the results of a gated product, in the place of its `out`
};
void launch_finish_panels(Launcher& launcher, const FinishPanelsArguments& arguments, int result_spans);

}  // namespace gatefuse::cuda
