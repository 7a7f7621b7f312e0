// What attention asks of an instruction set. A call takes one tile of queries through the keys of one head.
#pragma once

#include "backends/cpu/kernel_set.h"
#include "base/portable.h"
#include "ops/attention.h"
#include "ops/key_value_cache.h"

namespace gatefuse::cpu {

inline constexpr int most_tile_rows = 192;  // whole panels in every set
inline constexpr int tile_keys = 64;
// Finite, so that a row that has seen no key makes no NaN.
inline constexpr float no_peak = -1e30F;

// The floats between rows in scratch memory. The padding spreads a column over the cache's sets.
GATEFUSE_INLINE constexpr int scratch_stride(int size) { return round_up(size, 16) + 16; }

// The keys, or the values, of one head of one sequence. A cache without a page table gives it one long page.
struct CacheRows {
  const std::byte* data;  // in page 0
  int64_t page_stride;
  int64_t stride;
  const int32_t* pages;
  uint32_t pool_pages;
  int page_shift;

  GATEFUSE_INLINE const std::byte* at(int key) const {
    const auto page = static_cast<uint32_t>(pages[key >> page_shift]);
    return data + ((page < pool_pages ? page : 0) * page_stride + (key & ((1U << page_shift) - 1)) * stride);
  }
  // The same from the row of the key before, which seldom needs the table.
  GATEFUSE_INLINE const std::byte* after(const std::byte* previous, int key) const {
    return key % smallest_page_tokens != 0 ? previous + stride : at(key);
  }
};

// A row is a query of one head. Neither bound of its keys may fall from one row to the next.
struct AttentionTile {
  int rows;
  int size;  // of the queries and the keys
  int value_size;
  int stride;   // of the rows in `values` and in scratch memory
  float scale;  // positive, and for powers of 2
  Type key_type;
  CacheRows k, v;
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
