// How the Hopper tile kernel divides its threads and its shared memory, and what it takes.
#pragma once

#include <cuda.h>

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct HopperTile {
  static constexpr int most_tokens = 128;
  static constexpr int groups = 4;       // warpgroups that multiply
  static constexpr int group_rows = 64;  // of weights: 32 pairs
  static constexpr int threads = 128 * (1 + groups);

  static constexpr int note_stages = 4;
  static constexpr int note_bytes = 16 * most_tokens + 32;
  static constexpr int activation_bytes = most_tokens * quarter_bytes;
  static constexpr int most_stages = 8;  // of any ring
  // The barriers, the notes, and room to align the rings and to read a word past their end.
  static constexpr int barrier_bytes = (2 + groups) * most_stages * 16;
  static constexpr int fixed_bytes = barrier_bytes + note_stages * note_bytes + 1024 + 16;
};

// A warpgroup's rows come as one panel, or as a gate panel and an up panel. The copy engine needs strides
// that are multiples of 16, so it sees `period` packed rows as one, and each box takes every period-th row.
struct Boxes {
  int period_bits;
  int count;
  int bytes;   // of one box
  int stride;  // between boxes in shared memory
  int row_bytes;
  bool read_once;
};

struct HopperArguments {
  CUtensorMap maps[2];  // [experts, rows / period, period * row bytes / 2]
  Boxes boxes;
  TileArguments tiles;
  int row_groups;  // of `group_rows` rows, in one expert
};

}  // namespace gatefuse::cuda
