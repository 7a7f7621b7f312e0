// How the wide kernel divides its threads and its shared memory, and what it takes.
#pragma once

#include <cmath>

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/banks.h"

namespace gatefuse::cuda {

struct WideTile {
  static constexpr int groups = 2;  // warpgroups that multiply
  static constexpr int cluster_blocks = 2;
  // The blocks of tokens that pass through all rows together, so that they stay in L2.
  static constexpr uint32_t band = 8;
  static constexpr int rows = groups * HopperTile::group_rows;
  static constexpr int threads = 128 * (1 + groups);
  static constexpr int most_stages = 8;  // of activations
  static constexpr int weight_stages = 2;
  static constexpr int barrier_bytes = (most_stages + weight_stages) * 16;
  // With room to align the rings, and to read a word past their end.
  static constexpr int fixed_bytes = barrier_bytes + 1024 + 16;
};

struct WideArguments {
  CUtensorMap weights[2];  // as in HopperArguments
  CUtensorMap tokens;      // [1, tokens, values]
  Boxes boxes;
  TileArguments tiles;  // `row_blocks` counts those of a whole cluster as one
  int token_blocks;
};

using WideKernel = void (*)(WideArguments, uint64_t*);
// For 128, 192 or 256 tokens. Null where there is none.
WideKernel wide_kernel(Type format, int tokens);

struct WideChoice {
  int width = 0;  // in tokens; 0 where the kernel cannot serve
  double microseconds = INFINITY;
};
// By the shapes of a dense matmul.
WideChoice choose_wide(const Gpu& gpu, const Banks& banks, int tokens);

// Whether it is a dense matmul, with an epilogue that the kernel has.
bool suits_wide(const TileArguments& tiles);

// Takes a launch of the Hopper tile kernel over.
void launch_wide_matmul(Launcher& launcher, Type format, int width, const HopperArguments& arguments);

}  // namespace gatefuse::cuda
