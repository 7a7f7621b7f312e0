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
  static constexpr int most_stages = 8;         // of activations
  static constexpr int most_weight_stages = 4;  // of each warpgroup
  // The barriers, the notes, and room to align the rings and to read a word past their end.
  static constexpr int barrier_bytes = (note_stages + most_stages + groups * most_weight_stages) * 16;
  static constexpr int fixed_bytes = barrier_bytes + note_stages * note_bytes + 1024 + 16;
};

// A warpgroup's rows come as one panel, or as a gate panel and an up panel. The copy engine needs strides
// that are multiples of 16, so it sees 2^period_bits packed rows as one. A box takes one row of each such
// period. Where that makes many small boxes, one warp cannot ask for them fast enough. A box, and a stage of
// weights, then hold the rows of all warpgroups.
struct Boxes {
  int panels;
  int period_bits;
  int group_bits;  // a box serves 2^group_bits warpgroups
  int rows;        // of one warpgroup in a box
  int bytes;       // of one box
  int row_bytes;
  int stages_under_way;
  bool read_once;
};

struct HopperArguments {
  CUtensorMap maps[2];  // of each panel: [experts, rows / period, period * row bytes / 2]
  struct Plain {
    Boxes boxes;
    int row_groups;  // of `group_rows` rows, in one expert
    // Rows may be cut into parts, whose sums lie side by side in out. `tiles.row_blocks` counts each part.
    int parts;
    int part_spans;
    int part_bytes;  // in a row of out
    TileArguments tiles;
  } plain;
};

}  // namespace gatefuse::cuda
