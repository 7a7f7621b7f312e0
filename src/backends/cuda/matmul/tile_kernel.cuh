// The matmul for slots that are sorted by expert, and for dense batches: out = weights x, tile by tile.
//
// Blocks are persistent. The first four warps gather the tile's activations. Each other warp streams 16 rows
// of weights, decodes them in registers and multiplies them with all of the tile's tokens. The weights are
// the wide operand, so a tile costs only as many columns as it has tokens, rounded up to 8. Every sum runs
// through the inner dimension in order, whatever the tile, which makes the kernel batch-invariant.
#pragma once

#include "backends/cuda/matmul/tile_epilogue.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace gatefuse::cuda {

template <class Shape>
__device__ __forceinline__ void multiply_quarter(float (&sums)[64], const uint32_t (&left)[16],
                                                 uint32_t right, int octets) {
  if constexpr (Shape::warpgroups) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    multiply_by_warpgroup<Shape::most_tokens>(sums, left, swizzled_descriptor(right), octets);
#endif
  } else {
    const int lane = threadIdx.x % 32;
    const uint32_t address = right + lane % 8 * quarter_bytes + (lane / 8 ^ lane % 8) * 16;
    // Two octets at a time give independent chains of products. A spare one repeats the last.
#pragma unroll
    for (int first = 0; first < Shape::most_tokens / 8; first += 2) {
      if (first >= octets) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int octet = first + i % 2;
        const int half = i / 2;
        const uint4 tokens =
            load_matrices((address ^ half * 64) + min(octet, octets - 1) * 8 * quarter_bytes);
        multiply_f16(sums + 4 * octet, left + 8 * half, tokens.x, tokens.y);
        multiply_f16(sums + 4 * octet, left + 8 * half + 4, tokens.z, tokens.w);
      }
    }
  }
}

template <class Format, class Shape>
__device__ __forceinline__ void consume_tiles(const TileArguments& arguments,
                                              ActivationRing<Shape> activations, uint32_t ring_memory) {
  const int warp = __shfl_sync(all_lanes, (threadIdx.x - producer_threads) / 32, 0);
  if (!arguments.early) await_previous_kernel(nullptr);
  const TileScheduler scheduler(arguments);
  const int spans = arguments.weights.spans;
  WeightRing<Format, ItemCursor> ring(arguments.weights,
                                      ring_memory + warp * arguments.depth * Chunk<Format>::stage_bytes,
                                      arguments.depth, {scheduler, warp, spans * Chunk<Format>::per_span});
  uint32_t index = blockIdx.x;
  Item item = scheduler.item(index);
  if (arguments.early) await_previous_kernel(nullptr);

  while (item.tile.count != 0) {
    const int octets = __shfl_sync(all_lanes, divide_up<int>(item.tile.count, 8), 0);
    float sums[64] = {};
    RowRanges<Format> ranges;
    const auto rescale = [&](float first, float second) {
#pragma unroll
      for (int i = 0; i < Shape::most_tokens / 2; ++i) sums[i] *= i % 4 < 2 ? first : second;
    };
    const auto run = [&](int octets) {
    const int mask = activations.quarter_mask(octets);
    const auto multiply = [&](int quarter, const uint32_t(&left)[16]) {
      if ((quarter & mask) == 0) {
        activations.await_full();
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(TUNE_FENCE)
        if constexpr (Shape::warpgroups) fence_for_wgmma();
#endif
      }
      multiply_quarter<Shape>(sums, left, activations.stage() + (quarter & mask) * octets * 8 * quarter_bytes,
                              octets);
      if ((quarter & mask) == mask) activations.release();
    };
#pragma unroll 1
    for (int span = 0; span < spans; ++span) decode_span(ring, ranges, rescale, multiply);
    };
#ifdef TUNE_HOIST
    if constexpr (Shape::warpgroups) {
#pragma unroll
      for (int o = 1; o <= Shape::most_tokens / 8; ++o) if (o == octets) { run(o); break; }
    } else
#endif
    run(octets);

    const Item next = scheduler.item(index += gridDim.x);
    activations.await_full();
    finish_tile<Shape>(arguments.epilogue, sums, ranges, activations.notes(), item.tile,
                       first_pair_of(item, warp) + threadIdx.x % 32 / 4);
    activations.release();
    item = next;
  }
}

template <class Format, class Shape>
__global__ __launch_bounds__(producer_threads + 32 * Shape::most_warps,
                             1) void tile_kernel(const __grid_constant__ TileArguments arguments,
                                                 uint64_t* clock) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (Shape::warpgroups) return;  // never launched
#endif
  extern __shared__ __align__(16) float dynamic_memory[];
  using Ring = ActivationRing<Shape>;
  const uint32_t memory = round_up(shared_address(dynamic_memory) + Ring::barrier_bytes, 1024);
  const Ring activations(memory, arguments.stages);
  if (threadIdx.x == 0) activations.initialize();
  __syncthreads();

  if (threadIdx.x < producer_threads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (Shape::warpgroups) give_up_registers<32>();
#endif
    await_previous_kernel(clock);
    produce_activations(arguments, activations);
  } else {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (Shape::warpgroups) claim_registers<112>();
#endif
    consume_tiles<Format>(arguments, activations, memory + arguments.stages * Ring::stage_bytes);
  }
}

}  // namespace gatefuse::cuda
