// What attention asks of an instruction set. A call takes one tile of queries through the keys of one head.
#pragma once

#include "backends/cpu/kernel_set.h"
#include "base/portable.h"
#include "ops/attention.h"

namespace gatefuse::cpu {

inline constexpr int most_tile_rows = 192;  // whole panels in every set
inline constexpr int tile_keys = 64;
// Finite, so that a row that has seen no key makes no NaN.
inline constexpr float no_peak = -1e30F;

// The floats between rows in scratch memory. The padding spreads a column over the cache's sets.
GATEFUSE_INLINE constexpr int scratch_stride(int size) { return round_up(size, 16) + 16; }

// A row is a query of one head. Neither bound of its keys may fall from one row to the next.
struct AttentionTile {
  int rows;
  int size;
  float scale;  // positive, and for powers of 2
  Type key_type;
  Rows k, v;
  int32_t begins[most_tile_rows];
  int32_t ends[most_tile_rows];

  // The queries on entry, and afterwards the weighted sums of values, not yet divided by `totals`.
  float* values;
  float peaks[most_tile_rows];   // the scores that have weight 1
  float totals[most_tile_rows];  // of the weights

  float* scratch;
  // The rows of `values` come on top.
  static constexpr int64_t scratch_rows(int rows) { return 2 * (tile_keys + round_up(rows, 16)); }
};

struct AttentionKernels {
  // A row's bits depend only on its own query and keys.
  void (*attend)(AttentionTile& tile);
  void (*attend_singly)(AttentionTile& tile);
  int most_single_rows;  // for which that is the faster one
};

}  // namespace gatefuse::cpu
