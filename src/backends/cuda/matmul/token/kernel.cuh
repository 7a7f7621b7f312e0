// The matmul for a token or a few, built for latency: no sort, and no pass over the activations.
//
// A block computes 16 rows for one slot or, if it combines, for all slots of one token. It copies their
// weights at once, and rounds its activations while they travel. Each warp takes a few spans of one slot,
// and they add up at the end. The eight columns of the right operand hold eight parts of the token's span, so
// that a lane loads just 8 activations; each product is kept for one column.
#pragma once

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/token/epilogue.cuh"
#include "backends/cuda/matmul/token/staging.cuh"
#include "backends/cuda/moe/select_among_few.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

// By one warp: the index in the bank, or -1, and the weight of each of the block's slots.
__device__ __forceinline__ void list_slots(const TokenArguments& arguments, int token, int first_choice,
                                           int slots, Choices& routed, Choices& chosen) {
  const RoutingArguments& routing = arguments.routing;
  const bool routes = routing.logits.data != nullptr;
  if (routes) {
    const auto* logits = reinterpret_cast<const float*>(routing.logits.row(token));
    select_among_few(routing, routed, [&](int expert) { return __ldcg(logits + expert); });
  }
  const View& weights = arguments.combination.weights;
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += 32) {
    const int choice = first_choice + slot;
    float weight = 1;
    if (arguments.combines)
      weight = routes ? routed.weights[choice] : load_early(weights.row(token), weights.type, choice);
    chosen.ids[slot] = routes ? expert_in_bank(arguments.slots, routed.ids[choice])
                              : expert_of(arguments.slots, token, choice);
    chosen.weights[slot] = weight;
  }
  __syncwarp();
}

// Eight values from `first` on in each of some spans, and zeros for the others.
__device__ __forceinline__ void load_spans(const View& x, const char* row, int first, int spans,
                                           float4 (&values)[2 * most_warp_spans]) {
  const int end = min(x.columns - first, spans * span_values);
  const auto offset = [](int i) { return i / 2 * span_values + i % 2 * 4; };
  if (x.vectors && x.type == Type::f32) {
    const auto* from = reinterpret_cast<const float4*>(row) + first / 4;
#pragma unroll
    for (int i = 0; i < 2 * most_warp_spans; ++i)
      values[i] = offset(i) < end ? from[offset(i) / 4] : float4{};
  } else {
    load_fours(x, values, [&](int i) { return Place{row, offset(i) < end ? first + offset(i) : x.columns}; });
  }
}

// A lane's share of one span of activations, and the factor that restores them.
struct SpanOperand {
  uint32_t words[4];
  float scale;
};

__device__ __forceinline__ SpanOperand round_span(const float4* x) {
  const Range range = Range::of(warp_peak(raise_peak(raise_peak(0, x[0]), x[1])));
  const float4 low = x[0] * range.factor();
  const float4 high = x[1] * range.factor();
  return {{pack_halves(low.x, low.z), pack_halves(low.y, low.w), pack_halves(high.x, high.z),
           pack_halves(high.y, high.w)},
          range.inverse()};
}

// The share of the sums of a lane's two rows that falls to quarter lane % 4.
template <class Format>
__device__ __forceinline__ float2 multiply_span(uint2 rows, int values, const SpanOperand& right) {
  using Shape = Chunk<Format>;
  RowRanges<Format> ranges;
  float2 sum{};
#pragma unroll 1
  for (int chunk = 0; chunk < Shape::per_span; ++chunk) {
    decode_chunk(
        {rows.x + chunk * Shape::bytes, rows.y + chunk * Shape::bytes}, values - chunk * Shape::values,
        ranges, [](float, float) {},
        [&](int quarter, const uint32_t(&left)[16]) {
          float products[2][4] = {};
#pragma unroll
          for (int step = 0; step < 4; ++step) {
            multiply_f16(products[step / 2], left + 4 * step, right.words[step % 2 * 2],
                         right.words[step % 2 * 2 + 1]);
          }
          // Columns 2 * quarter and the next are those that hold this quarter's activations.
          if (threadIdx.x % 4 == chunk + quarter) {
            sum = {(products[0][0] + products[1][1]) * ranges.inverse(0),
                   (products[0][2] + products[1][3]) * ranges.inverse(1)};
          }
        });
  }
  return sum;
}

#define STAMP(n)                                                      \
  if (arguments.stamp == n && clock != nullptr && threadIdx.x == 0) { \
    unsigned long long t;                                             \
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));             \
    atomicMax((unsigned long long*)clock, t);                         \
  }

template <class Format>
__global__ __launch_bounds__(most_token_warps * 32,
                             2) void token_kernel(const __grid_constant__ TokenArguments arguments,
                                                  uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  __shared__ Choices routed;
  __shared__ Choices chosen;
  __shared__ float warp_sums[most_token_warps][2 * warp_pairs];
  __shared__ uint64_t landed;
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int warps = blockDim.x / 32;
  const bool is_bulk = arguments.rounds.bulk;

  // Slots vary fastest, so that those which share an expert read it at the same time, and once from memory.
  const int slots = arguments.combines ? arguments.slots.top_k : 1;
  const int first_choice = blockIdx.x;
  const int token = blockIdx.y;
  const int first_row =
      arguments.first_row + blockIdx.z * (arguments.epilogue.gated ? warp_pairs : 2 * warp_pairs);
  Round<Format> round(arguments, chosen.ids, slots, first_row, shared_address(dynamic_memory));
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x == 0) {
    initialize_barrier(shared_address(&landed), 1);
    publish_barriers();
  }
#endif
  if (!arguments.early) await_previous_kernel(clock);
  STAMP(1)
  if (warp == 0) list_slots(arguments, token, first_choice, slots, routed, chosen);
  STAMP(2)

  const int offset =
      group_of(Chunk<Format>::order, lane / 8, lane % 4) * formats::group_values + lane / 4 % 2 * 8;
  float addend = 0;
  float2 total{};
  uint32_t done = 0;
  do {
    if (done != 0 || !is_bulk) __syncthreads();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (is_bulk && warp == 0) round.copy_in_bulk(shared_address(&landed));
#endif
    if (!is_bulk) round.copy_in_pieces();
    const auto share = round.share(warp, lane / 4);
    const char* x_row = arguments.x.row(token, first_choice + share.slot);
    const int first = share.first_span * span_values + offset;
    if (done == 0 && arguments.early) await_previous_kernel(clock);

    float4 x[2 * most_warp_spans];
    load_spans(arguments.x, x_row, first, share.spans, x);
    if (done == 0 && warp == 0)
      addend = load_addend(arguments.combination, token, lane_row(arguments.epilogue, first_row));
    SpanOperand operands[most_warp_spans];
#pragma unroll
    for (int i = 0; i < most_warp_spans; ++i) {
      if (i < 2 || share.spans > 2) operands[i] = round_span(x + 2 * i);
    }
    STAMP(3)

    if (!is_bulk) await_copies<0>();
    __syncthreads();
    const int expert = share.spans > 0 ? chosen.ids[share.slot] : -1;
    const uint2 rows = round.addresses(share, expert, lane / 4);
    if (is_bulk) await_phase(shared_address(&landed), done % 2);
    STAMP(4)
    if (expert >= 0) {
      float2 slot_total{};
#pragma unroll
      for (int i = 0; i < most_warp_spans; ++i) {
        if (i != 0 && i >= share.spans) break;
        const uint32_t skip = i * Round<Format>::span_bytes;
        const float2 sum = multiply_span<Format>(
            {rows.x + skip, rows.y + skip}, arguments.weights.columns - (share.first_span + i) * span_values,
            operands[i]);
        slot_total = {fmaf(sum.x, operands[i].scale, slot_total.x),
                      fmaf(sum.y, operands[i].scale, slot_total.y)};
      }
      const float weight = chosen.weights[share.slot];
      total = {fmaf(slot_total.x, weight, total.x), fmaf(slot_total.y, weight, total.y)};
    }
    ++done;
  } while (round.advance());

  // Even lanes keep the first side and odd lanes the second.
  float sum =
      (lane % 2 == 0 ? total.x : total.y) + __shfl_xor_sync(all_lanes, lane % 2 == 0 ? total.y : total.x, 1);
  sum += __shfl_xor_sync(all_lanes, sum, 2);
  if (lane % 4 < 2) warp_sums[warp][lane % 2 * warp_pairs + lane / 4] = sum;
  __syncthreads();
  STAMP(5)
  if (warp != 0) return;
  if (lane < 2 * warp_pairs) {
    sum = 0;
#pragma unroll 4
    for (int i = 0; i < warps; ++i) sum += warp_sums[i][lane];
    finish_rows(arguments, chosen, slots, arguments.epilogue.out.row(token, first_choice),
                lane_row(arguments.epilogue, first_row), sum, addend);
  }
  if (arguments.routing.logits.data != nullptr && arguments.combines && first_row == 0)
    write_choices(arguments.routing.ids, arguments.routing.weights, token, routed);
  STAMP(6)
}

}  // namespace gatefuse::cuda
