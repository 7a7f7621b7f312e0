// The matmul for a few tokens an expert, built for bandwidth.
//
// A team of warps, one for each span, multiplies a strip of 16 whole rows by a tile of up to 8 tokens, with
// the activations in registers for as long as the tile lasts. An item is a band, which has a strip for each
// team, times a tile. Each block takes a run of the items, so it reads one long stretch of memory, which
// other warps copy through a ring. Adding up a strip's sums and storing them takes a warp longer than its
// products, so the sums wait in shared memory, and all threads finish many bands at once.
// Rows that are too long for a team are cut into parts, which neighbouring blocks take.
#pragma once

#include "backends/cuda/matmul/stream/copier.cuh"
#include "backends/cuda/matmul/stream/multiplier.cuh"
#include "backends/cuda/matmul/stream/piece_copier.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ void stream_block(const StreamArguments& arguments, uint32_t run,
                                             uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  auto& memory = *reinterpret_cast<StreamMemory*>(dynamic_memory);
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  const uint32_t sums = shared_address(&memory + 1) + arguments.sort_bytes;
  const Ring ring(shared_address(memory.ring_barriers), sums + arguments.sums_bytes + arguments.kept_bytes,
                  arguments.stages, 2 * arguments.staging.panel_bytes);
  touch_arguments(arguments);
  if (warp == arguments.multipliers) {
    const int writers = arguments.bulk ? arguments.copiers : 32 * arguments.copiers;
    if (lane < arguments.stages) ring.initialize(lane, writers, arguments.multipliers);
    if (lane == 0) initialize_barrier(shared_address(&memory.has_inputs), 1);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    publish_barriers();
#endif
  }
  visit_quantized(arguments.format, []<class Format>(Format) { prefetch_codebook<Format>(); });
  StreamItems items(arguments, run, memory);
  __syncthreads();
  if (warp < arguments.multipliers) {
    multiply_bands(arguments, memory, items, ring, sums, warp, clock);
  } else if (warp < arguments.multipliers + arguments.copiers) {
    if (!arguments.early) await_previous_kernel(clock, 32 * arguments.multipliers);
    items.sort();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (arguments.bulk) return copy_bands(arguments, memory, items, ring, warp - arguments.multipliers);
#endif
    copy_bands_in_pieces(arguments, memory, items, ring, warp - arguments.multipliers);
  }
}

}  // namespace gatefuse::cuda
