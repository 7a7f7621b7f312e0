// The matmul for a token or a few, built for latency: no sort, and no pass over the activations.
//
// A block computes some strips of 16 rows for one slot or, if it combines, for all slots of one token. Its
// last warp routes the token and starts the copies of the weights. Meanwhile each other warp rounds a few
// spans of one slot's activations, which it keeps in registers. The eight columns of the right operand hold
// eight parts of a span, so that a lane loads just 8 activations; each product is kept for one column.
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
                                           int slots, float* scores, Choices& routed, Choices& chosen) {
  const RoutingArguments& routing = arguments.routing;
  const bool routes = routing.logits.data != nullptr;
  if (routes) {
    const auto* logits = reinterpret_cast<const float*>(routing.logits.row(token));
    select_among_few(routing, scores, routed, [&](int expert) { return __ldcg(logits + expert); });
    __syncwarp();
    if (arguments.combines) weigh_choices(routing, scores, routed);
  }
  const View& weights = arguments.combination.weights;
#pragma unroll 1
  for (int slot = threadIdx.x % 32; slot < slots; slot += 32) {
    const int choice = first_choice + slot;
    float weight = 1;
    if (arguments.combines && (routes || weights.data != nullptr))
      weight = routes ? routed.weights[choice] : load_early(weights.row(token), weights.type, choice);
    chosen.ids[slot] = routes ? expert_in_bank(arguments.slots, routed.ids[choice])
                              : expert_of(arguments.slots, token, choice);
    chosen.weights[slot] = weight;
  }
  __syncwarp();
}

// Eight values from `first` on in each of some spans, and zeros for the others.
template <int runs>
__device__ __forceinline__ void load_spans(const View& x, const char* row, int first, int spans,
                                           float4 (&values)[runs]) {
  const int end = min(x.columns - first, spans * span_values);
  const auto offset = [](int i) { return i / 2 * span_values + i % 2 * 4; };
  if (x.vectors && x.type == Type::f32) {
    const auto* from = reinterpret_cast<const float4*>(row) + first / 4;
#pragma unroll
    for (int i = 0; i < runs; ++i) values[i] = offset(i) < end ? from[offset(i) / 4] : float4{};
  } else {
    load_fours(x, values, [&](int i) { return Place{row, offset(i) < end ? first + offset(i) : x.columns}; });
  }
}

// Multiplies by the norm's weight, and returns the warp's sum of the squares before that.
template <int runs>
__device__ __forceinline__ float weigh_spans(const View& weight, int first, int spans,
                                             float4 (&values)[runs]) {
  const auto at = [&](int index) {
    return __ldg(reinterpret_cast<const float*>(weight.data) + min(index, weight.columns - 1));
  };
  float squares = 0;
#pragma unroll
  for (int i = 0; i < runs; ++i) {
    if (i / 2 >= spans) break;
    const int index = first + i / 2 * span_values + i % 2 * 4;
    squares = add_dot(squares, values[i], values[i]);
    values[i] = values[i] * float4{at(index), at(index + 1), at(index + 2), at(index + 3)};
  }
  return warp_sum(squares);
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
    decode_chunk<4>(
        {rows.x + chunk * Shape::bytes, rows.y + chunk * Shape::bytes}, values - chunk * Shape::values,
        ranges, [](float, float) {},
        [&](int first_step, const uint32_t(&left)[16]) {
          float products[2][4] = {};
#pragma unroll
          for (int step = 0; step < 4; ++step) {
            multiply_f16(products[step / 2], left + 4 * step, right.words[step % 2 * 2],
                         right.words[step % 2 * 2 + 1]);
          }
          // Columns 2 * quarter and the next are those that hold this quarter's activations.
          if (threadIdx.x % 4 == chunk + first_step / 4) {
            sum = {(products[0][0] + products[1][1]) * ranges.inverse(0),
                   (products[0][2] + products[1][3]) * ranges.inverse(1)};
          }
        });
  }
  return sum;
}

struct TokenMemory {
  uint64_t landed[most_parcels];
  Choices routed;
  Choices chosen;
  float squares[most_token_warps];  // of x, by the members of the first team

  float sums[most_token_sums * 2 * warp_pairs];  // [strip][member][row]; at first, the scores of the experts
};

// One warp's share of one round.
template <class Format, int most_spans>
__device__ __forceinline__ void multiply_round(const Round<Format>& round, Rounds::Role role, int spans,
                                               const SpanOperand (&operands)[most_spans], int done,
                                               TokenMemory& memory) {
  const Rounds& rounds = round.arguments.rounds;
  const int lane = threadIdx.x % 32;
  const int slot = round.first_slot + role.slot;
  const int expert = spans > 0 ? memory.chosen.ids[slot] : -1;
  const float weight = expert >= 0 ? memory.chosen.weights[slot] : 0.0F;
#pragma unroll 1
  for (int strip = role.team; strip < rounds.strips; strip += rounds.teams) {
    const uint32_t skipped = role.first_span * Round<Format>::span_bytes;
    uint2 rows{round.address(strip, role.slot, expert, 0, lane / 4) + skipped,
               round.address(strip, role.slot, expert, 1, lane / 4) + skipped};
    int values = round.arguments.weights.columns - (round.first_span + role.first_span) * span_values;
    if (rounds.bulk) await_phase(shared_address(memory.landed + strip * rounds.slots + role.slot), done % 2);
    float2 total{};
    SpanOperand operand = operands[0];
#pragma unroll 1
    for (int span = 0; span < (expert >= 0 ? spans : 0); ++span) {
      const float2 sum = multiply_span<Format>(rows, values, operand);
      total = {fmaf(sum.x, operand.scale, total.x), fmaf(sum.y, operand.scale, total.y)};
      rows = {rows.x + Round<Format>::span_bytes, rows.y + Round<Format>::span_bytes};
      values -= span_values;
      static_assert(most_spans <= 3);
      operand = span == 0 ? operands[1] : operands[most_spans - 1];
    }
    // Even lanes keep the first side and odd lanes the second.
    const bool is_even = lane % 2 == 0;
    float sum = (is_even ? total.x : total.y) + __shfl_xor_sync(all_lanes, is_even ? total.y : total.x, 1);
    sum += __shfl_xor_sync(all_lanes, sum, 2);
    float& kept = memory.sums[(strip * rounds.team_warps + role.member) * 2 * warp_pairs +
                              lane % 2 * warp_pairs + lane / 4];
    if (lane % 4 < 2) kept = fmaf(sum, weight, done == 0 ? 0.0F : kept);
  }
}

// The form that norms is dense and does not combine, which leaves it the registers.
template <class Format, bool norms>
__global__ __launch_bounds__((most_token_warps + 1) * 32,
                             2) void token_kernel(const __grid_constant__ TokenArguments arguments,
                                                  uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  __shared__ TokenMemory memory;
  const Rounds& rounds = arguments.rounds;
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  // Slots vary fastest, so that those which share an expert read it at the same time, and once from memory.
  const int first_choice = blockIdx.x;
  const int token = blockIdx.y;
  const bool combines = !norms && arguments.combines;
  const int slots = combines ? arguments.slots.top_k : 1;
  const int first_row = (arguments.first_strip + blockIdx.z * rounds.strips) * arguments.strip_rows;
  Round<Format> round{arguments, memory.chosen.ids, slots, first_row, shared_address(dynamic_memory)};
  touch_arguments(arguments);

  if (warp == rounds.teams * rounds.team_warps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (lane < rounds.strips * rounds.slots)
      initialize_barrier(shared_address(memory.landed + lane), 2 << round.row_bits());
    publish_barriers();
#endif
    if (!arguments.early) await_previous_kernel(nullptr);
    if constexpr (norms) {
      if (lane == 0) {
        memory.chosen.ids[0] = 0;
        memory.chosen.weights[0] = 1;
      }
    } else {
      list_slots(arguments, token, first_choice, slots, memory.sums, memory.routed, memory.chosen);
    }
    uint32_t parity = 1;
    do {
      synchronize_block();
      if (!rounds.bulk) {
        synchronize_block();
        continue;
      }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      round.copy_in_bulk(shared_address(memory.landed), parity ^= 1);
#endif
    } while (round.advance());
    synchronize_block();
    if (arguments.routing.logits.data != nullptr && combines && first_row == 0) {
      await_previous_kernel(nullptr);
      write_choices(arguments.routing.ids, arguments.routing.weights, token, memory.routed);
    }
    return;
  }

  const Rounds::Role role = rounds.roles[warp];
  const int offset =
      group_of(Chunk<Format>::order, lane / 8, lane % 4) * formats::group_values + lane / 4 % 2 * 8;
  const int row = thread_row(arguments, first_row);
  float addend = 0;
  int done = 0;
  do {
    const int spans = role.slot < round.slots() ? min(round.spans() - role.first_span, rounds.warp_spans) : 0;
    const char* x_row = arguments.x.row(token, first_choice + round.first_slot + role.slot);
    const int first = (round.first_span + role.first_span) * span_values + offset;
    // A block that starts early has its weights under way before it waits.
    const auto begin_round = [&] {
      synchronize_block();
      if (!rounds.bulk) round.copy_in_pieces();
    };
    const bool copies_first = arguments.early || done != 0;
    if (copies_first) begin_round();
    const View& norm_weight = arguments.norm_weight;
    if constexpr (norms) {
#pragma unroll 1
      for (int i = first; i < min(first + spans * span_values, norm_weight.columns); i += span_values)
        prefetch_to_l1(norm_weight.data + i * sizeof(float));
    }
    if (done == 0) await_previous_kernel(clock);

    constexpr int most_spans = norms ? most_normed_spans : most_warp_spans;
    float4 x[2 * most_spans];
    load_spans(arguments.x, x_row, first, spans, x);
    if (done == 0 && combines) addend = load_addend(arguments.combination, token, row);
    if constexpr (norms) {
      const float squares = weigh_spans(norm_weight, first, spans, x);
      if (role.team == 0 && lane == 0)
        memory.squares[role.member] = squares + (done == 0 ? 0 : memory.squares[role.member]);
    }
    SpanOperand operands[most_spans];
#pragma unroll
    for (int i = 0; i < most_spans; ++i) operands[i] = round_span(x + 2 * i);
    if (!copies_first) begin_round();
    if (!rounds.bulk) {
      await_copies<0>();
      synchronize_block();
    }
    multiply_round(round, role, spans, operands, done, memory);
    ++done;
  } while (round.advance());

  synchronize_block();
  if (2 * warp >= rounds.strips) return;
  const float* sums =
      memory.sums + min(threadIdx.x / 16, rounds.strips - 1) * rounds.team_warps * 16 + threadIdx.x % 16;
  float sum = 0;
#pragma unroll
  for (int member = 0; member < most_token_warps; ++member) {
    if (member < rounds.team_warps) sum += sums[member * 2 * warp_pairs];
  }
  if constexpr (norms) {
    const float squares = warp_sum(lane < rounds.team_warps ? memory.squares[lane] : 0.0F);
    sum *= rsqrtf(squares / arguments.x.columns + arguments.eps);
  }
  finish_rows(arguments, memory.chosen, slots, arguments.epilogue.out.row(token, first_choice), row, sum,
              addend);
}

}  // namespace gatefuse::cuda
