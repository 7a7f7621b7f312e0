// Deals out the work of the tile kernel. An item is a tile of tokens times a block of rows, and block b of
// the grid takes items b, b + blocks and so on, so that each of its warps can look ahead on its own.
#pragma once

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/weight_ring.cuh"

namespace gatefuse::cuda {

struct Item {
  Tile tile;  // with a count of 0 after the last item
  int row_block;
};

class TileScheduler {
 public:
  __device__ __forceinline__ explicit TileScheduler(const TileArguments& arguments)
      : arguments_(arguments),
        tiles_(arguments.sorted.slots != nullptr ? __ldcg(arguments.sorted.tile_count)
                                                 : divide_up(arguments.tokens, arguments.dense_tile_tokens)) {
  }

  // Items run through bands of tiles, so that those under way at one time share weights and tokens in L2.
  __device__ __forceinline__ Item item(uint32_t index) const {
    constexpr uint32_t band_tiles = 8;
    const uint32_t band_items = band_tiles * arguments_.row_blocks;
    const uint32_t first_tile = index / band_items * band_tiles;
    if (first_tile >= tiles_) return {};
    const uint32_t width = min(band_tiles, tiles_ - first_tile);
    const uint32_t within = index % band_items;
    const int row_block = within / width;
    const int tile = first_tile + within % width;
    if (row_block >= arguments_.row_blocks) return {};
    if (arguments_.sorted.slots != nullptr) {
      return {bit_cast<Tile>(__ldcg(reinterpret_cast<const int2*>(arguments_.sorted.tiles) + tile)),
              row_block};
    }
    const int first = tile * arguments_.dense_tile_tokens;
    return {{first, 0, static_cast<uint16_t>(min(arguments_.dense_tile_tokens, arguments_.tokens - first))},
            row_block};
  }

 private:
  const TileArguments& arguments_;
  uint32_t tiles_;
};

__device__ __forceinline__ int consumer_warps() { return (blockDim.x - producer_threads) / 32; }

__device__ __forceinline__ int first_pair_of(const Item& item, int warp) {
  return (item.row_block * consumer_warps() + warp) * warp_pairs;
}

// Walks through the chunks of one warp's items.
struct ItemCursor {
  const TileScheduler& scheduler;
  int warp;
  int chunks;
  uint32_t index = blockIdx.x;
  Item item = scheduler.item(index);
  int chunk = 0;

  __device__ __forceinline__ bool next(ChunkPlace& place) {
    if (item.tile.count == 0) return false;
    place = {item.tile.expert, first_pair_of(item, warp), chunk};
    if (++chunk == chunks) {
      chunk = 0;
      item = scheduler.item(index += gridDim.x);
    }
    return true;
  }
};

}  // namespace gatefuse::cuda
