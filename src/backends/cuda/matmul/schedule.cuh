// The order in which the tile kernels take their work. An item is a tile of tokens times a block of rows.
// Block b of the grid takes items b, b + blocks and so on, so each of its warps can look ahead on its own.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

struct Item {
  Tile tile;  // with a count of 0 after the last item
  int row_block;
};

class Schedule {
 public:
  __device__ __forceinline__ explicit Schedule(const TileArguments& arguments)
      : arguments_(arguments),
        tiles_(arguments.sorted.slots != nullptr ? __ldcg(arguments.sorted.tile_count)
                                                 : divide_up(arguments.tokens, arguments.dense_tile_tokens)) {
  }

  __device__ __forceinline__ uint32_t items() const { return tiles_ * arguments_.row_blocks; }

  // Items run through bands of tiles, so that those under way at one time share weights and tokens in L2.
  __device__ __forceinline__ Item item(uint32_t index) const {
    if (index >= items()) return {};
    constexpr uint32_t band_tiles = 8;
    const uint32_t band_items = band_tiles * arguments_.row_blocks;
    const uint32_t first_tile = index / band_items * band_tiles;
    const uint32_t width = min(band_tiles, tiles_ - first_tile);
    const uint32_t within = index % band_items;
    const int row_block = within / width;
    const int tile = first_tile + within % width;
    if (arguments_.sorted.slots != nullptr) {
      const int4 fields = __ldcg(reinterpret_cast<const int4*>(arguments_.sorted.tiles) + tile);
      return {{fields.x, fields.y, fields.z}, row_block};
    }
    const int first = tile * arguments_.dense_tile_tokens;
    return {{first, 0, min(arguments_.dense_tile_tokens, arguments_.tokens - first)}, row_block};
  }

  // The slot of one of a tile's tokens, or the first slot of all for a token past its end.
  __device__ __forceinline__ Slot slot(Tile tile, int token) const {
    if (token >= tile.count) return {};
    if (arguments_.sorted.slots == nullptr) return {tile.first + token, 0};
    return bit_cast<Slot>(
        __ldcg(reinterpret_cast<const int2*>(arguments_.sorted.slots) + tile.first + token));
  }
  __device__ __forceinline__ int activation_row(Slot slot) const {
    return arguments_.x.per_slot ? slot.token * arguments_.top_k + slot.choice : slot.token;
  }
  __device__ __forceinline__ int64_t output_offset(Slot slot) const {
    return slot.token * arguments_.epilogue.out.strides[0] + slot.choice * arguments_.epilogue.out.strides[1];
  }

 private:
  const TileArguments& arguments_;
  uint32_t tiles_;
};

}  // namespace gatefuse::cuda
