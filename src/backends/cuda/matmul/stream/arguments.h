// What the stream kernel takes.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct StreamTile {
  static constexpr int tokens = 8;
  static constexpr int most_slots = 1024;  // of a call
  static constexpr int most_warps = 16;    // and so the most spans in a row
  static constexpr int most_teams = 8;
  static constexpr int stages = 2;             // of a team; more only lengthen the memory's queue
  static constexpr int most_block_tiles = 32;  // a lane remembers one
  static constexpr int barrier_bytes = 8 * most_teams * stages;
  static constexpr int fixed_bytes = barrier_bytes + 4 * tokens * most_warps;  // with each warp's squares
  static constexpr int sum_bytes = 16 * 32;                                    // of one warp for one item
};

struct StreamArguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows
  Epilogue epilogue;
  View x;            // [T, k, K]
  View norm_weight;  // optional
  float eps;
  View residual;  // optional [T, N]: out = residual + scale (sum + bias)
  float scale;
  SortedSlots sorted;
  int tokens;
  int strip_rows;
  int strips;  // of one expert
  int teams;

  int batch;  // the items that a team finishes together; it has room for the sums of one more
  int panel_bytes;
  bool read_once;
  bool early;  // the weights and the tiles do not come from the kernel just before
};

using StreamKernel = void (*)(StreamArguments, uint64_t*);
StreamKernel stream_kernel_of(Type format);  // null for a float format

}  // namespace gatefuse::cuda
