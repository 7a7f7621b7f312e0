// The tile kernel of every GPU, for any layout of the weights: out = weights x, tile by tile.
//
// Blocks are persistent, and all warps both copy and multiply. Each streams two strips of weights, decodes
// them in registers and multiplies them with all of the tile's tokens. Every sum runs through the inner
// dimension in order, whatever the tile, which makes the kernel batch-invariant. The products are of halves,
// or with `in_bytes` of 8-bit integers.
#pragma once

#include "backends/cuda/matmul/general/byte_products.cuh"
#include "backends/cuda/matmul/general/feed.cuh"
#include "backends/cuda/matmul/general/half_products.cuh"

namespace gatefuse::cuda {

template <class Format, bool in_bytes>
__global__ __launch_bounds__(32 * GeneralTile::most_warps,
                             1) void general_tile_kernel(const __grid_constant__ TileArguments arguments,
                                                         uint64_t* clock) {
  using Products = std::conditional_t<in_bytes, ByteProducts<Format>, HalfProducts<Format>>;
  extern __shared__ __align__(16) float dynamic_memory[];
  prefetch_codebook<Format>();
  touch_arguments(arguments);
  if (!arguments.early) await_previous_kernel(clock);
  Feed<Format, Products> feed(arguments, reinterpret_cast<char*>(dynamic_memory), clock);
  while (const int count = __shfl_sync(all_lanes, feed.item().count, 0)) {
    feed.begin_item();
    typename Products::Sums sums;
    Products::multiply_item(feed, sums, count);
    feed.look_ahead();

    // The second strip moves into the first one's registers, so that the epilogue's code is there only once.
    const auto& item = feed.item();
#pragma unroll 1
    for (int strip = 0; strip < GeneralTile::strips; ++strip) {
      finish_tile(arguments.epilogue, sums.values[0], sums.ranges[0], item.tokens, item.expert, item.count,
                  feed.warp_pair() + strip * warp_pairs + threadIdx.x % 32 / 4);
#pragma unroll
      for (int i = 0; i < Products::most_tokens / 2; ++i) sums.values[0][i] = sums.values[1][i];
      sums.ranges[0] = sums.ranges[1];
    }
    feed.end_item();
  }
  await_copies<0>();
}

}  // namespace gatefuse::cuda
