// What the strip kernel takes.
#pragma once

#include "backends/cuda/matmul/stream/arguments.h"

namespace gatefuse::cuda::strip {

struct Limits {
  static constexpr int tokens = StreamTile::tokens;
  static constexpr int most_warps = 16;  // and so the most spans in a row
  static constexpr int most_teams = 8;
  static constexpr int most_stages = 3;  // of a team
  static constexpr int most_block_tiles = StreamTile::most_block_tiles;
  static constexpr int sum_bytes = 16 * 32;  // of one warp for one item
};

// The start of a block's shared memory.
struct alignas(16) Memory {
  uint64_t landed[Limits::most_teams][Limits::most_stages];
  float squares[Limits::most_warps][Limits::tokens];
  char* out_rows[Limits::most_warps][Limits::tokens];  // null for a token that the tile lacks
  int16_t found_slots[Limits::most_warps][Limits::tokens];
  struct alignas(8) BlockTile {
    int16_t expert;
    int16_t first_rank;  // among the expert's slots
    int first_band;
  } tiles[Limits::most_block_tiles];
  uint32_t tile_count;  // of the call
};

struct Arguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows
  Epilogue epilogue;
  View x;            // [T, k, K]
  View norm_weight;  // optional
  float eps;
  Activations prepared;  // optional, in the place of x
  bool has_extras;       // a bias or a scale of the weights
  Slots slots;
  bool early;  // the weights and the ids do not come from the kernel just before

  int runs;                   // of items, each with a block
  uint32_t top_k_reciprocal;  // slot / top_k = slot * top_k_reciprocal >> 20
  uint64_t run_share;         // 2^32 / runs, rounded up
  int counts_bytes;           // of shared memory
  int sort_bytes;             // the same with the slots' experts
  int strip_rows;
  int bands;  // of one expert, which here are single strips
  int teams;
  int stages;
  int first_stages;  // that are filled before the activations are loaded
  int spans;
  int batch;  // the items that a team finishes together
  Staging staging;

  // Of a team's sums: for a batch and one more item. Half a tile's activations also pass through them.
  GATEFUSE_INLINE int sets() const { return batch < Limits::tokens / 2 ? Limits::tokens / 2 : batch + 1; }
};

using Kernel = void (*)(Arguments, uint64_t*);
Kernel kernel_of(Type format);  // null for a format that it does not serve

}  // namespace gatefuse::cuda::strip
