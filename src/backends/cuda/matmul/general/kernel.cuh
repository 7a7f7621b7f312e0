// The tile kernel of every GPU, for any layout of the weights: out = weights x, tile by tile.
//
// Blocks are persistent. The first four warps gather the tile's activations. Each other warp streams 16 rows
// of weights, decodes them in registers and multiplies them with all of the tile's tokens. The weights are
// the wide operand, so a tile costs only as many columns as it has tokens, rounded up to 16. Every sum runs
// through the inner dimension in order, whatever the tile, which makes the kernel batch-invariant.
// The products are of halves, or with `in_bytes` of 8-bit integers.
#pragma once

#include "backends/cuda/matmul/general/byte_products.cuh"
#include "backends/cuda/matmul/general/cursor.cuh"
#include "backends/cuda/matmul/general/producer.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ void multiply_quarter(float* sums, const uint32_t (&left)[16], uint32_t right,
                                                 int octets) {
  const int lane = threadIdx.x % 32;
  const uint32_t address = right + lane % 8 * quarter_bytes + (lane / 8 ^ lane % 8) * 16;
  // Two octets at a time give independent chains of products. A spare one repeats the last.
#pragma unroll
  for (int first = 0; first < GeneralTile::most_tokens / 8; first += 2) {
    if (first >= octets) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int octet = first + i % 2;
      const int half = i / 2;
      const uint4 tokens = load_matrices((address ^ half * 64) + min(octet, octets - 1) * 8 * quarter_bytes);
      multiply_f16(sums + 4 * octet, left + 8 * half, tokens.x, tokens.y);
      multiply_f16(sums + 4 * octet, left + 8 * half + 4, tokens.z, tokens.w);
    }
  }
}

template <class Format>
__device__ __forceinline__ void multiply_span(float* sums, const ByteRows<Format>& rows, Ring& activations,
                                              int octets) {
#pragma unroll
  for (int first = 0; first < GeneralTile::most_tokens / 8; first += ByteTile::tokens / 8) {
    if (first >= octets) break;
    activations.await_full();
    const uint32_t tokens = fresh(activations.stage());
    rows.multiply(sums + 4 * first, tokens);
    if (first + 1 < octets) rows.multiply(sums + 4 * first + 4, tokens + 8 * ByteTile::pitch);
    activations.release();
  }
}

template <class Format, bool in_bytes>
__device__ __forceinline__ void consume_tiles(const TileArguments& arguments, Ring activations,
                                              uint32_t ring_memory) {
  using Shape = Chunk<Format>;
  const int warp = __shfl_sync(all_lanes, (threadIdx.x - GeneralTile::producer_threads) / 32, 0);
  if (!arguments.early) await_previous_kernel(nullptr);
  const Schedule schedule(arguments);
  const int chunks = arguments.weights.spans * Shape::per_span;
  WeightRing<Format, ItemCursor> weights(arguments.weights,
                                         ring_memory + warp * arguments.weight_stages * Shape::stage_bytes,
                                         arguments.weight_stages, {schedule, warp, chunks});
  uint32_t index = blockIdx.x;
  Item item = schedule.item(index);
  if (arguments.early) await_previous_kernel(nullptr);

  while (item.tile.count != 0) {
    const int octets = __shfl_sync(all_lanes, divide_up(item.tile.count, 8), 0);
    float sums[GeneralTile::most_tokens / 2] = {};
    RowRanges<Format> ranges;
    const auto rescale = [&](float first, float second) {
      rescale_sums<GeneralTile::most_tokens>(sums, first, second);
    };
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if constexpr (in_bytes) {
        const ByteRows<Format> rows(weights.oldest(), ranges, rescale);
        weights.refill();
        multiply_span(sums, rows, activations, octets);
      } else {
        const int mask = quarter_mask(octets);
        decode_chunk<4>(
            weights.oldest(), span_values, ranges, rescale, [&](int step, const uint32_t(&left)[16]) {
              const int within = (chunk % Shape::per_span + step / 4) & mask;
              if (within == 0) activations.await_full();
              multiply_quarter(sums, left, activations.stage() + within * octets * 8 * quarter_bytes, octets);
              if (within == mask) activations.release();
            });
        weights.refill();
      }
    }

    const Item next = schedule.item(index += gridDim.x);
    activations.await_full();
    finish_tile(arguments.epilogue, sums, ranges, shared_object<TokenNotes<GeneralTile>>(activations.stage()),
                item.tile.expert, item.tile.count, first_pair_of(item, warp) + threadIdx.x % 32 / 4);
    activations.release();
    item = next;
  }
}

template <class Format, bool in_bytes>
__global__ __launch_bounds__(GeneralTile::most_threads,
                             1) void general_tile_kernel(const __grid_constant__ TileArguments arguments,
                                                         uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  const uint32_t barriers = shared_address(dynamic_memory);
  const uint32_t memory = round_up(barriers + GeneralTile::barrier_bytes, 128);
  constexpr int stage_bytes = in_bytes ? ByteTile::activation_bytes : GeneralTile::activation_bytes;
  const Ring activations(barriers, memory, arguments.activation_stages, stage_bytes);
  if (threadIdx.x < GeneralTile::most_stages)
    activations.initialize(threadIdx.x, GeneralTile::producer_threads, consumer_warps());
  prefetch_codebook<Format>();
  __syncthreads();

  if (threadIdx.x < GeneralTile::producer_threads) {
    await_previous_kernel(clock);
    produce_activations<in_bytes>(arguments, activations);
  } else {
    consume_tiles<Format, in_bytes>(arguments, activations,
                                    memory + arguments.activation_stages * stage_bytes);
  }
}

}  // namespace gatefuse::cuda
