// The tile kernel on Hopper's copy engine and wgmma: out = weights x, tile by tile.
//
// Blocks are persistent. One warpgroup feeds the other four (see producers.cuh). Each of those decodes 64
// rows of weights in registers and multiplies them with all of the tile's tokens, rounded up to 16. Unless
// rows are cut into parts, every sum runs through its row in order, whatever the tile, which is
// batch-invariant.
#pragma once

#include "backends/cuda/matmul/hopper/lane_rows.cuh"
#include "backends/cuda/matmul/hopper/producers.cuh"
#include "backends/cuda/matmul/hopper/products.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Format, int tokens>
__device__ __forceinline__ void multiply_tile(const Weights& matrix, Spans spans,
                                              const LaneRows<Format>& rows, Ring& weights, Ring& activations,
                                              RowRanges<Format>& ranges, float* sums) {
  using Shape = Chunk<Format>;
  constexpr int quarters = stage_quarters(tokens, HopperTile::most_tokens);
  // One batch of steps is decoded while the one before it is multiplied, so the registers must hold two.
  constexpr int steps = tokens <= 64 ? 4 : 2;
#pragma unroll
  for (int i = 0; i < tokens / 2; ++i) sums[i] = 0;
  int chunk = spans.first * Shape::per_span;
#pragma unroll 1
  do {
    // Where a step of this chunk lies in its stage of activations.
    const auto place = [&](int step) { return (chunk % Shape::per_span * 4 + step) % (4 * quarters); };
    weights.await_full();

    decode_chunk<steps>(
        rows.addresses(weights.stage(), chunk),
        Format::quantized ? matrix.columns - chunk * Shape::values : Shape::values, ranges,
        [&](float first, float second) { rescale_sums<tokens>(sums, first, second); },
        [&](int step, uint32_t(&left)[4 * steps]) {
          const bool is_last = step + steps == 4 * Shape::quarters;
          settle(left);
          if (step != 0) await_products<tokens>(sums);
          if (step != 0 && step % (4 * quarters) == 0) activations.release();
          if (place(step) == 0) activations.await_full();
          start_products<tokens>(sums, left,
                                 tokens_descriptor(activations.stage(), quarters * 8 * quarter_bytes) +
                                     (place(step) / 4 * 64 + place(step) % 4 * 2));
          if (is_last) weights.release();  // see start_products
        });
    // The compiler would serialize all products if any were under way at the end of the loop.
    await_products<tokens>(sums);
    if (place(4 * Shape::quarters) == 0) activations.release();
  } while (++chunk < spans.end * Shape::per_span);
  // Left undefined, the others would hold their registers throughout the loop.
#pragma unroll
  for (int i = tokens / 2; i < HopperTile::most_tokens / 2; ++i) sums[i] = 0;
}

// Calls body(tokens) with the count rounded up to 16, as a compile-time constant.
template <int low, int high, class Body>
__device__ __forceinline__ void with_width(int count, Body body) {
  constexpr int middle = (low + high) / 32 * 16;
  if constexpr (low == high) {
    body(std::integral_constant<int, low>{});
  } else if (count <= middle) {
    with_width<low, middle>(count, body);
  } else {
    with_width<middle + 16, high>(count, body);
  }
}

template <class Format>
__device__ __forceinline__ void multiply_tiles(const HopperArguments::Plain& arguments,
                                               const Pipeline& pipeline) {
  const Epilogue& epilogue = arguments.tiles.epilogue;
  const Weights& matrix = arguments.tiles.weights;
  const int group = __shfl_sync(all_lanes, threadIdx.x / 128 - 1, 0);
  const int group_bits = group_bits_of<Format>(arguments.boxes);
  const LaneRows<Format> rows(arguments.boxes, epilogue.gated, group & ((1 << group_bits) - 1));

  Ring weights = pipeline.weights<Format>(group >> group_bits, HopperTile::groups >> group_bits);
  Ring activations = pipeline.activations();
  for (Ring ring = pipeline.notes();; ring.release()) {
    ring.await_full();
    const auto& notes = shared_object<WorkNotes>(ring.stage());
    const int count = __shfl_sync(all_lanes, notes.work.tile.count, 0);
    if (count == 0) return;
    const Spans spans = Spans::of(arguments, __shfl_sync(all_lanes, notes.work.part, 0));

    if (group >= __shfl_sync(all_lanes, notes.work.groups, 0)) {
      const int quarters = stage_quarters(count, HopperTile::most_tokens);
#pragma unroll 1
      for (int quarter = 0; quarter < 4 * (spans.end - spans.first); ++quarter) {
        if ((quarter & (Chunk<Format>::quarters - 1)) == 0) {
          weights.await_full();
          weights.release();
        }
        if ((quarter & (quarters - 1)) == 0) {
          activations.await_full();
          activations.release();
        }
      }
      continue;
    }
    float sums[HopperTile::most_tokens / 2];
    RowRanges<Format> ranges{.lasting = true};
    with_width<16, HopperTile::most_tokens>(count, [&](auto tokens) {
      multiply_tile<Format, tokens.value>(matrix, spans, rows, weights, activations, ranges, sums);
    });

    rows.template restore_order<HopperTile::most_tokens>(sums);
    rows.restore_order(ranges.sides[0].exponent, ranges.sides[1].exponent);
    finish_tile(epilogue, sums, ranges, notes.tokens, notes.work.tile.expert, count,
                (notes.work.first_group + group) * HopperTile::group_rows / 2 + rows.pair(epilogue.gated));
  }
}

#endif

template <class Format>
__global__ __launch_bounds__(HopperTile::threads,
                             1) void hopper_tile_kernel(const __grid_constant__ HopperArguments arguments,
                                                        uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(16) float dynamic_memory[];
  const Pipeline pipeline(arguments.plain, shared_address(dynamic_memory));
  touch_arguments(arguments.plain);
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  if (elect_one()) {
    pipeline.initialize<Format>(warp);
    publish_barriers();
  }
  prefetch_codebook<Format>();
  __syncthreads();

  if (warp < 4) {
    give_up_registers<32>();
    if (warp == 0) {
      load_weights<Format>(arguments, pipeline);
    } else if (warp == 1) {
      plan_work(arguments.plain, pipeline);
    } else {
      gather_activations(arguments.plain, pipeline);
    }
  } else {
    claim_registers<112>();
    await_previous_kernel(clock, 128);
    multiply_tiles<Format>(arguments.plain, pipeline);
  }
#endif
}

}  // namespace gatefuse::cuda
