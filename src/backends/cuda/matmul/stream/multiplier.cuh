// The warps of a stream block that multiply.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/stream/epilogue.cuh"
#include "backends/cuda/matmul/stream/inputs.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ int team_of(const StreamArguments& arguments, int warp) {
  return warp * arguments.part_spans_reciprocal >> 16;
}

// The same for this warp, computed where it is needed, which is cheaper than a register.
__device__ __forceinline__ int own_team(const StreamArguments& arguments) {
  return team_of(arguments, pinned(threadIdx.x) / 32);
}

// Of the lane's two rows in the warp's span, from the start of a stage.
__device__ __forceinline__ uint2 row_offsets(const StreamArguments& arguments, int member, int first_row) {
  const Staging& staging = arguments.staging;
  const int row = own_team(arguments) * warp_pairs + pinned(threadIdx.x) % 32 / 4;
  const auto offset = [&](int side) {
    const Side& rows = arguments.weights.sides[side];
    const uint32_t shift = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(rows.data)) +
                           (first_row + (staging.packed ? 0 : row)) * static_cast<uint32_t>(rows.stride) +
                           first_span(arguments) * arguments.span_bytes;
    return pinned(side * staging.panel_bytes + row * staging.pitch + member * arguments.span_bytes +
                  shift % 16);
  };
  return {offset(0), offset(1)};
}

// `sums` is the address of the held sums.
__device__ __forceinline__ void multiply_bands(const StreamArguments& arguments, StreamMemory& memory,
                                               StreamItems& items, Ring ring, uint32_t sums, int warp,
                                               uint64_t* clock) {
  const int lane = threadIdx.x % 32;
  const int member = warp - team_of(arguments, warp) * arguments.part_spans;
  const int span = first_span(arguments) + member;
  const int values = arguments.weights.columns - span * span_values;
  const auto synchronize = [&] { synchronize_some(among_multipliers, 32 * arguments.multipliers); };
  const SpanScratch scratch{
      sums + (arguments.keeps_inputs ? arguments.sums_bytes : 0) + member * StreamTile::sum_bytes,
      static_cast<uint32_t>(arguments.part_spans * StreamTile::sum_bytes), memory.scales[member],
      memory.squares[member]};
  if (arguments.keeps_inputs) {
    round_tokens(arguments, arguments.x.row(lane % 8), own_team(arguments), arguments.slots.tokens, span,
                 scratch);
  } else if (arguments.norm_weight.data != nullptr && 8 * lane < values) {
    prefetch_to_l2(arguments.norm_weight.data + 4 * (span * span_values + 8 * lane));
  }
  uint2 offsets = row_offsets(arguments, member, 0);
  items.await_sort();
  synchronize();

  uint64_t* own_clock = arguments.early ? clock : nullptr;
  uint32_t item = items.begin;
  if (item >= items.end) await_previous_kernel(own_clock);
#pragma unroll 1
  for (uint32_t tile = 0, first_item = 0; item < items.end; ++tile, first_item += arguments.bands) {
    const Slot slot = items.slot(tile, lane % 8);
    const int tokens = __popc(__ballot_sync(all_lanes, slot.token >= 0)) / 4;
    const char* x_row = unforeseen(arguments.x.row(slot.token, slot.choice));
    if (warp == arguments.multipliers - 1 && lane < StreamTile::tokens) {
      memory.tokens[lane] = {slot.token >= 0 ? arguments.epilogue.out.row(slot.token, slot.choice) : nullptr,
                             arguments.residual.row(slot.token)};
    }
    if (tile == 0) await_previous_kernel(own_clock);
    if (!arguments.keeps_inputs) {
      round_tokens(arguments, x_row, own_team(arguments), tokens, span, scratch);
      arrive_if(tile == 0 && threadIdx.x == 0, shared_address(&memory.has_inputs));
      synchronize();
    }
    const int source = arguments.keeps_inputs || slot.token < 0 ? slot.token : lane % 8;
    const TileOperands operands = read_operands(arguments, memory, source, scratch);
    if (!arguments.keeps_inputs) synchronize();

    const HeldSums held(arguments, sums, tokens);
    const uint32_t end = min(items.end, first_item + arguments.bands);
#pragma unroll 1
    do {
      const uint32_t first_held = item;
      const uint32_t held_end = min(end, item + held.most_bands());
      uint32_t own_sums = held.own();
#pragma unroll 1
      do {
        if (arguments.shift_varies)
          offsets = row_offsets(arguments, member, items.band(tile, item - first_item) * arguments.band_rows);
        const uint32_t stop = arguments.shift_varies ? 0 : held_end;
        visit_quantized(arguments.format, [&]<class Format>(Format) {
          const SpanProducts<Format> products(operands, pinned(threadIdx.x) % 32, unforeseen(values));
#pragma unroll 1
          do {
            ring.await_full();
            const float4 own = products.multiply({ring.stage() + offsets.x, ring.stage() + offsets.y});
            if (held.has_own()) write_shared_128(own_sums, bit_cast<uint4>(own));
            ring.release();
            own_sums += held.band_bytes();
          } while (++item < stop);
        });
      } while (item < held_end);
      synchronize();
      held.finish(memory, items, tile, first_held - first_item, item - first_held);
      if (item < items.end) synchronize();
    } while (item < end);
  }
}

}  // namespace gatefuse::cuda
