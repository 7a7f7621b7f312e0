// The matmul for a few tokens of each routed expert, built for bandwidth, on Hopper's copy engine.
//
// An item is a strip of 16 whole rows times a tile of up to 8 tokens, and each block takes an equal run of
// the items, so it reads one long stretch of memory. A team of warps, one for each span, multiplies an item,
// with the activations in registers for as long as the tile lasts. Each team has its own ring of strips.
// Adding up an item's sums and storing them takes longer than its products, so the members do that for
// several at once.
#pragma once

#include "backends/cuda/matmul/strip/copier.cuh"
#include "backends/cuda/matmul/strip/epilogue.cuh"
#include "backends/cuda/matmul/strip/inputs.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::strip {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// From the squares that the team's members left.
__device__ __forceinline__ void divide_by_rms(const Arguments& arguments, uint32_t squares,
                                              TileOperands& operands) {
  const int lane = threadIdx.x % 32;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < Limits::most_warps; first += 4) {
    const int member = first + lane / 8;
    if (member < arguments.spans)
      sum += __uint_as_float(read_shared_32(squares + 4 * (Limits::tokens * member + lane % 8)));
  }
  sum += __shfl_xor_sync(all_lanes, sum, 8);
  sum += __shfl_xor_sync(all_lanes, sum, 16);
  const float factor = rsqrtf(sum / arguments.x.columns + arguments.eps);
  operands.scales.x *= __shfl_sync(all_lanes, factor, lane % 4 * 2);
  operands.scales.y *= __shfl_sync(all_lanes, factor, lane % 4 * 2 + 1);
}

// Of the lane's two rows in the warp's span, from the start of a stage.
template <class Format>
__device__ __forceinline__ uint2 row_offsets(const Arguments& arguments, int member, int first_row) {
  const Staging& staging = arguments.staging;
  const int g = threadIdx.x % 32 / 4;
  const auto offset = [&](int side) {
    const uint32_t start = side * staging.panel_bytes + g * staging.pitch + member * Chunk<Format>::bytes;
    if constexpr (Chunk<Format>::aligned) return start;
    const Side& rows = arguments.weights.sides[side];
    return start + (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(rows.data)) +
                    (first_row + (staging.packed ? 0 : g)) * static_cast<uint32_t>(rows.stride)) %
                       16;
  };
  return {offset(0), offset(1)};
}

template <class Format>
__device__ __forceinline__ void strip_block(const Arguments& arguments, uint32_t run, uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  const int lane = threadIdx.x % 32;
  auto& memory = *reinterpret_cast<Memory*>(dynamic_memory);
  const int members = arguments.spans;
  const int member = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int team = __shfl_sync(all_lanes, threadIdx.y, 0);
  const int span = member;
  const auto synchronize_team = [&] { synchronize_some(1 + team, blockDim.x); };
  const uint32_t barriers = shared_address(memory.landed[team]);
  const uint32_t squares = shared_address(memory.squares[members * team]);
  const uint32_t set_bytes = members * Limits::sum_bytes;
  const uint32_t all_sets_bytes = arguments.sets() * set_bytes;
  const uint32_t stage_bytes = 2 * arguments.staging.panel_bytes;
  const uint32_t sets = shared_address(&memory + 1) + arguments.sort_bytes +
                        team * (all_sets_bytes + arguments.stages * stage_bytes);
  const uint32_t ring = sets + all_sets_bytes;
  touch_arguments(arguments);
  if (threadIdx.x < arguments.stages)
    initialize_barrier(barriers + 8 * threadIdx.x, 2 * StripCopier<Format>::runs(arguments));
  if (member == 0) publish_barriers();
  prefetch_codebook<Format>();
  Items items(arguments, run, memory);
  __syncthreads();

  uint64_t* own_clock = team == 0 ? clock : nullptr;
  if (!arguments.early) await_previous_kernel(own_clock);
  items.find();
  uint32_t item = items.begin + team;
  StripCopier<Format> copier(arguments, items, item, member);
  int filled = 0;
  const auto fill_stages = [&](int count) {
#pragma unroll 1
    for (; filled < count; ++filled) copier.copy_next(ring + filled * stage_bytes, barriers + 8 * filled);
  };
  fill_stages(arguments.first_stages);
  if (arguments.norm_weight.data != nullptr && span * span_values + 8 * lane < arguments.x.columns)
    prefetch_to_l2(arguments.norm_weight.data + 4 * (span * span_values + 8 * lane));

  char** out_rows = memory.out_rows[members * team + member];
  const int values = arguments.weights.columns - span * span_values;
  // A multiple of 8 rows moves a run's offset only if the rows have an odd number of bytes.
  constexpr bool has_fixed_offsets = Format::block_bytes % 2 == 0;
  uint2 offsets = row_offsets<Format>(arguments, member, 0);
  // The assembler would compute them anew for each item, unless they come from a shuffle.
  offsets = {__shfl_sync(all_lanes, offsets.x, lane), __shfl_sync(all_lanes, offsets.y, lane)};
  const uint32_t own_sums = sets + member * Limits::sum_bytes;
  int stage = 0;
  uint32_t parity = 0;
  uint32_t set = 0;
  bool has_waited = !arguments.early;
#pragma unroll 1
  while (item < items.end) {
    const uint32_t tile = items.tile_of(item);
    const Slot slot = items.slot(tile);
    note_out_rows(arguments, slot, out_rows);
    if (!has_waited) await_previous_kernel(own_clock);
    has_waited = true;

    TileOperands operands;
    if (arguments.prepared.values != nullptr) {
      load_operands(arguments.prepared, values > 0 ? slot.token : -1, span, operands);
    } else {
      TileInputs inputs(arguments, slot, span);
      synchronize_team();  // Some members may still be adding up the last tile's sums.
      const float own_squares = inputs.round(own_sums, set_bytes, operands);
      if (arguments.norm_weight.data != nullptr) {
        if (lane % 4 == 0)
          write_shared_32(squares + 4 * Limits::tokens * member + lane, __float_as_uint(own_squares));
        synchronize_team();
        divide_by_rms(arguments, fresh(squares), operands);
      }
    }
    fill_stages(arguments.stages);
    const SpanProducts<Format> products(operands, lane, values);

    const uint32_t first_item = tile * arguments.bands;
    const uint32_t end = min(items.end, first_item + arguments.bands);
    const auto first_row = [&](uint32_t of) {
      return items.band(tile, of - first_item) * arguments.strip_rows;
    };
    int unfinished = 0;
    uint32_t own_item = 0;  // that this member is to finish
    uint32_t own_set = 0;
#pragma unroll 1
    do {
      const uint32_t weights = ring + stage * stage_bytes;
      if constexpr (!has_fixed_offsets) offsets = row_offsets<Format>(arguments, member, first_row(item));
      await_phase(barriers + 8 * stage, parity);
      const float4 sums = products.multiply({weights + offsets.x, weights + offsets.y});
      write_shared_128(own_sums + set + 16 * lane, bit_cast<uint4>(sums));
      synchronize_team();
      copier.copy_next(weights, barriers + 8 * stage);
      if (member == unfinished++) {
        own_item = item;
        own_set = set;
      }
      item += arguments.teams;
      if (unfinished == arguments.batch || item >= end) {
        if (member < unfinished)
          finish_strip(arguments, items, tile, first_row(own_item), fresh(sets + own_set), out_rows);
        unfinished = 0;
      }
      set = set + set_bytes == all_sets_bytes ? 0 : set + set_bytes;
      if (++stage == arguments.stages) {
        stage = 0;
        parity ^= 1;
      }
    } while (item < end);
  }
  if (!has_waited) await_previous_kernel(own_clock);
}

#endif

}  // namespace gatefuse::cuda::strip
