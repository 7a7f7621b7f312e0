// A block's share of attention: up to 8 query heads of one key head, and one split of the keys.
#pragma once

#include "backends/cuda/attention/items.cuh"
#include "backends/cuda/layers/stages.h"

namespace gatefuse::cuda::layers {

using attention::Span;

// That all workers take at once.
__device__ __forceinline__ int round_keys(const Attention& attention) {
  return Attention::tile_keys * Block::workers * Attention::warp_columns >> attention.size_bits;
}

// In either cache, from the page table's entry.
__device__ __forceinline__ int64_t key_offset(const Attention& attention, int entry, int key) {
  return attention.table.page_to_read(entry) * attention.page_stride +
         int64_t{attention.table.within_page(key)} * attention.token_stride;
}

struct Split {
  int count = 1;  // of all
  int index;      // past them, if the block has none
  int kv_head;
  int first_member;  // of the key head's group
  int first;         // a multiple of 16
  Span span;         // the keys that count

  // The last blocks have the fewest strips of the projections, and so come first.
  __device__ __forceinline__ Split(const Attention& attention, const Token& token) {
    const int block = gridDim.x - 1 - blockIdx.x;
    index = attention.tiles.quotient(block);
    const int tile = block - index * attention.tiles.divisor;
    kv_head = attention.group_tiles.quotient(tile);
    first_member = (tile - kv_head * attention.group_tiles.divisor) * Attention::tile_rows;

    const bool is_inside =
        token.slot >= 0 && token.slot < attention.slot_count && token.keys <= attention.capacity;
    const int end = is_inside ? max(token.keys, 0) : 0;
    const int begin = max(end - attention.window, 0);
    first = begin & -Attention::tile_keys;
    const uint32_t all = end - first;
    uint32_t each = all;
    // Joining splits takes about as long as two more rounds.
    if (all > 2 * round_keys(attention)) {
      each = max(round_up(divide_up(all, attention.most_splits), Attention::tile_keys),
                 round_keys(attention) / 4);
      count = divide_up(all, each);
    }
    first += min(index, count) * each;
    span = {max(begin, first), min(first + static_cast<int>(each), end)};
  }
};

}  // namespace gatefuse::cuda::layers
