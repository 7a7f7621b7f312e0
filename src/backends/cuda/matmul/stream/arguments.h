// What the stream kernel takes.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct StreamTile {
  static constexpr int tokens = 8;
  static constexpr int most_slots = 1024;      // of a call
  static constexpr int most_multipliers = 16;  // warps, and so the most spans in a part of a row
  // These leave registers for the kernel that adds up parts or combines slots, so that it starts early.
  static constexpr int roomy_multipliers = 14;
  static constexpr int most_copiers = 4;  // warps
  static constexpr int most_teams = 8;
  static constexpr int most_stages = 8;
  static constexpr int most_block_tiles = 32;
  static constexpr int sum_bytes = 16 * 32;  // of one warp for a full tile, and of a token's span in f16
};

// The start of a block's shared memory. The sort, the sums, kept inputs and the ring follow.
struct alignas(16) StreamMemory {
  uint64_t ring_barriers[StreamTile::most_stages][2];
  uint64_t has_inputs;  // a barrier
  uint32_t tile_count;  // of the call
  // Of the rounded inputs, by span and token.
  float scales[StreamTile::most_multipliers][StreamTile::tokens];
  float squares[StreamTile::most_multipliers][StreamTile::tokens];
  struct alignas(16) Token {
    char* out;  // null for a token that the tile lacks
    const char* residual;
  } tokens[StreamTile::tokens];  // of the current tile
  struct alignas(8) BlockTile {
    int16_t expert;
    int16_t first_rank;  // among the expert's slots
    int first_band;
    int16_t slots[StreamTile::tokens];  // negative for none
  } tiles[StreamTile::most_block_tiles];
};

struct StreamArguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows for each team
  Epilogue epilogue;
  View x;            // [T, k, K]
  View norm_weight;  // optional
  float eps;
  View residual;  // optional [T, N]: out = residual + scale (sum + bias)
  float scale;
  Slots slots;
  bool early;  // the weights and the ids do not come from the kernel just before
  // Nor does x, which has no more rows than a tile. A block rounds them once, and keeps them for all its
  // tiles.
  bool keeps_inputs;

  Type format;
  bool has_extras;      // a bias, a scale of the weights or a residual
  bool has_f32_extras;  // the biases and the residual, where there are any
  bool bulk;            // by the copy engine
  bool read_once;
  bool shift_varies;  // bands differ in their offset from a multiple of 16 bytes
  Staging staging;
  int span_bytes;
  int part_spans;
  int part_columns;  // if rows have several parts, `out` holds plain sums as [part][side][part_columns]

  int teams;
  int multipliers;  // warps
  int copiers;
  int band_rows;
  int bands;           // of one expert
  int tile_cost;       // of taking up another tile, in bands
  int runs;            // of items, each with a block for each part of the rows
  uint64_t run_share;  // 2^32 / runs, rounded up
  int stages;
  int first_stages;  // that are filled before the activations are loaded
  int held_bands;    // whose sums fit, for a full tile

  // Of shared memory.
  int counts_bytes;
  int sort_bytes;  // the counts and the slots' experts
  int sums_bytes;  // inputs that are not kept also pass through these
  int kept_bytes;

  uint32_t top_k_reciprocal;       // slot / top_k = slot * top_k_reciprocal >> 20
  uint32_t teams_reciprocal;       // the same with 16 bits
  uint32_t part_spans_reciprocal;  // likewise
};

// Matmuls whose blocks have one shape. Their runs follow each other along the grid's second axis.
struct StreamGroup {
  static constexpr int most_members = 4;

  uint32_t first_runs[most_members];  // past the last run for an entry that is not in use
  StreamArguments members[most_members];
};

using StreamKernel = void (*)(StreamGroup, uint64_t*);
StreamKernel stream_kernel();

}  // namespace gatefuse::cuda
