// The matmul for a token or a few, built for latency: no sort, and no pass over the activations.
//
// A block computes 8 pairs of rows for one slot or, if it combines, for all slots of one token. Its warps
// take the (slot, span) units in turn, and add up at the end. The eight columns of the right operand hold
// eight parts of the token's span, so that a lane loads just 8 activations; each product is kept for one
// column.
#pragma once

#include "backends/cuda/matmul/main_loop.cuh"
#include "backends/cuda/moe/select_experts.cuh"
#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

// The block's slots that are not empty.
struct SlotList {
  int count;
  int16_t experts[max_top_k];
  uint8_t choices[max_top_k];
};

// By one warp.
__device__ __forceinline__ void list_slots(const TokenArguments& arguments, int token, int first_choice,
                                           const Choices& routed, SlotList& list) {
  const int lane = threadIdx.x % 32;
  const int end = arguments.combines ? arguments.slots.top_k : first_choice + 1;
  int count = 0;
  for (int first = first_choice; first < end; first += 32) {
    const int choice = first + lane;
    int expert = -1;
    if (choice < end) {
      expert = arguments.routing.logits.data != nullptr ? expert_in_bank(arguments.slots, routed.ids[choice])
                                                        : expert_of(arguments.slots, token, choice);
    }
    const uint32_t filled = __ballot_sync(all_lanes, expert >= 0);
    const int position = count + __popc(filled & ((1U << lane) - 1));
    if (expert >= 0) {
      list.experts[position] = static_cast<int16_t>(expert);
      list.choices[position] = static_cast<uint8_t>(choice);
    }
    count += __popc(filled);
  }
  if (lane == 0) list.count = count;
}

// A warp's position among the block's units.
struct Unit {
  int slot;
  int span;

  __device__ __forceinline__ void advance(int units, int spans) {
    for (span += units; span >= spans; span -= spans) ++slot;
  }
};

template <class Format>
struct UnitCursor {
  const SlotList& list;
  int spans;
  int first_pair;
  Unit unit;
  int chunk = 0;

  __device__ __forceinline__ bool next(ChunkPlace& place) {
    if (unit.slot >= list.count) return false;
    place = {list.experts[unit.slot], first_pair, unit.span * Chunk<Format>::per_span + chunk};
    if (++chunk == Chunk<Format>::per_span) {
      chunk = 0;
      unit.advance(blockDim.x / 32, spans);
    }
    return true;
  }
};

// By 16 lanes, each with the sum of one row; an even lane and the next hold a pair.
__device__ __forceinline__ void finish_rows(const TokenArguments& arguments, const SlotList& list,
                                            const Choices& routed, int token, int choice, int first_pair,
                                            float sum, float addend) {
  const Epilogue& epilogue = arguments.epilogue;
  const int side = threadIdx.x % 2;
  const int row = epilogue.gated ? first_pair + threadIdx.x / 2 : 2 * first_pair + threadIdx.x;
  const bool exists = row < epilogue.out.columns;
  const View& bias = epilogue.biases[side];
  if (bias.data != nullptr && exists) {
    for (int i = 0; i < list.count; ++i) {
      sum += (arguments.combines ? routed.weights[list.choices[i]] : 1.0F) *
             load(bias.row(list.experts[i]), bias.type, row);
    }
  }
  if (epilogue.gated) {
    const float up = __shfl_xor_sync(0xFFFFU, sum, 1);
    with_activation(epilogue.activation, [&](auto activate) { sum = activate(sum, up); });
    if (side == 1) return;
  } else if (arguments.combines) {
    sum = fmaf(sum, arguments.combination.scale, addend);
  }
  if (exists) store(epilogue.out.row(token, choice), epilogue.out.type, row, sum);
}

// The residual and the shared expert's share of one output.
__device__ __forceinline__ float load_addend(const Combination& combination, int token, int row) {
  float addend = 0;
  if (row < combination.residual.columns)
    addend = load(combination.residual.row(token), combination.residual.type, row);
  if (row < combination.shared.columns) {
    addend += combination.scale * shared_weight(combination, token) *
              load(combination.shared.row(token), combination.shared.type, row);
  }
  return addend;
}

template <class Format>
__global__ __launch_bounds__(most_token_warps * 32,
                             2) void token_kernel(const __grid_constant__ TokenArguments arguments,
                                                  uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];  // the routing's scratch, and then the rings
  __shared__ Choices routed;
  __shared__ SlotList list;
  __shared__ float2 warp_sums[most_token_warps][warp_pairs];
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int warps = blockDim.x / 32;

  // Slots vary fastest, so that those which share an expert read it at the same time, and once from memory.
  const uint32_t choices = arguments.combines ? 1 : arguments.slots.top_k;
  const uint32_t outputs = arguments.slots.tokens * choices;
  const int first_pair = blockIdx.x / outputs * warp_pairs;
  const int token = blockIdx.x % outputs / choices;
  const int choice = blockIdx.x % outputs % choices;

  if (!arguments.early) await_previous_kernel(clock);
  const RoutingArguments& routing = arguments.routing;
  const bool routes = routing.logits.data != nullptr;
  if (routes) {
    stage_logits(routing, token, dynamic_memory);
    __syncthreads();
  }
  if (warp == 0) {
    if (routes) {
      select_experts(routing, 1.0F, dynamic_memory, routed);
    } else {
      const View& weights = arguments.combination.weights;
      for (int i = lane; i < weights.columns; i += 32)
        routed.weights[i] = load_early(weights.row(token), weights.type, i);
    }
    list_slots(arguments, token, choice, routed, list);
  }
  __syncthreads();

  const int spans = arguments.weights.spans;
  Unit unit{0, 0};
  unit.advance(warp, spans);
  const uint32_t ring_memory =
      shared_address(dynamic_memory) + warp * arguments.depth * Chunk<Format>::stage_bytes;
  WeightRing<Format, UnitCursor<Format>> ring(arguments.weights, ring_memory, arguments.depth,
                                              {list, spans, first_pair, unit});
  if (arguments.early) await_previous_kernel(clock);

  const int column = lane / 4;
  const int offset =
      group_of(Chunk<Format>::order, column / 2, lane % 4) * formats::group_values + column % 2 * 8;
  float4 x[2];
  const auto load_activations = [&] {
    if (unit.slot >= list.count) return;
    const char* row = arguments.x.row(token, list.choices[unit.slot]);
    load_fours(arguments.x, x, [&](int i) { return Place{row, unit.span * span_values + offset + 4 * i}; });
  };
  load_activations();
  const float addend = threadIdx.x < 2 * warp_pairs
                           ? load_addend(arguments.combination, token, 2 * first_pair + threadIdx.x)
                           : 0.0F;

  float2 total{};
  while (unit.slot < list.count) {
    const Range range = Range::of(warp_peak(raise_peak(raise_peak(0, x[0]), x[1])));
    const float weight = arguments.combines ? routed.weights[list.choices[unit.slot]] : 1.0F;
    uint32_t right[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 scaled = x[i] * range.factor();
      right[2 * i] = pack_halves(scaled.x, scaled.z);
      right[2 * i + 1] = pack_halves(scaled.y, scaled.w);
    }
    unit.advance(warps, spans);
    load_activations();

    RowRanges<Format> ranges;
    float2 sum{};
    decode_span(
        ring, ranges, [](float, float) {},
        [&](int quarter, const uint32_t(&left)[16]) {
          float products[2][4] = {};
#pragma unroll
          for (int step = 0; step < 4; ++step)
            multiply_f16(products[step / 2], left + 4 * step, right[step % 2 * 2], right[step % 2 * 2 + 1]);
          // Columns 2 * quarter and the next are those that hold this quarter's activations.
          if (lane % 4 == quarter) {
            sum = {(products[0][0] + products[1][1]) * ranges.inverse(0),
                   (products[0][2] + products[1][3]) * ranges.inverse(1)};
          }
        });
    total.x = fmaf(sum.x * range.inverse(), weight, total.x);
    total.y = fmaf(sum.y * range.inverse(), weight, total.y);
  }

#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    total.x += __shfl_xor_sync(all_lanes, total.x, distance);
    total.y += __shfl_xor_sync(all_lanes, total.y, distance);
  }
  if (lane % 4 == 0) warp_sums[warp][lane / 4] = total;
  __syncthreads();
  if (warp != 0) return;
  if (routes && arguments.combines && first_pair == 0)
    write_choices(routing.ids, routing.weights, token, routed);
  if (lane >= 2 * warp_pairs) return;
  float sum = 0;
  for (int i = 0; i < warps; ++i) sum += reinterpret_cast<const float*>(warp_sums[i])[lane];
  finish_rows(arguments, list, routed, token, choice, first_pair, sum, addend);
}

}  // namespace gatefuse::cuda
