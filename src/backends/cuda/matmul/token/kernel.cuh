// The matmul for a token or a few, built for latency: no sort, and no pass over the activations.
//
// A block computes some strips of 16 rows for one slot or, if it combines, for all slots of one token. Its
// last warp routes the token, and the one before it copies the weights. Meanwhile each other warp rounds a
// few spans of the activations, which it keeps in registers.
#pragma once

#include "backends/cuda/matmul/token/epilogue.cuh"
#include "backends/cuda/matmul/token/helpers.cuh"
#include "backends/cuda/matmul/token/spans.cuh"

namespace gatefuse::cuda {

// A lane's eight values in each of its warp's units, from `first` on. Others are zeros.
template <int runs>
__device__ __forceinline__ void load_units(const View& x, const char* row, const Rounds& rounds, int first,
                                           int units, float4 (&values)[runs]) {
  const int64_t row_step = rounds.slot_step * x.strides[1];
  const int column_step = rounds.slot_step == 0 ? span_values : 0;
  load_fours(x, values, [&](int i) {
    return Place{row + i / 2 * row_step, i / 2 < units ? first + i / 2 * column_step + i % 2 * 4 : x.columns};
  });
}

// Multiplies by the norm's weight, and returns the warp's sum of the squares before that.
template <int runs>
__device__ __forceinline__ float weigh_units(const View& weight, const Rounds& rounds, int first, int units,
                                             float4 (&values)[runs]) {
  float4 weights[runs];
  View floats = weight;
  floats.type = Type::f32;
  load_units(floats, weight.data, rounds, first, units, weights);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < runs; ++i) {
    squares = add_dot(squares, values[i], values[i]);
    values[i] = values[i] * weights[i];
  }
  return warp_sum(squares);
}

// One warp's share of one round. Round -1 is a rehearsal.
template <class Format>
__device__ __forceinline__ void multiply_round(const Round<Format>& round, Rounds::Role role, int units,
                                               const TokenSpan<Format> (&operands)[most_warp_units], int done,
                                               TokenMemory& memory, float* sums) {
  const Rounds& rounds = round.arguments.rounds;
  const int lane = threadIdx.x % 32;
  const bool is_live = done >= 0;
  bool filled[most_warp_units];
#pragma unroll
  for (int unit = 0; unit < most_warp_units; ++unit)
    filled[unit] =
        unit < units && memory.chosen.ids[round.first_slot + role.slot + unit * rounds.slot_step] >= 0;
  int strip = role.team;
#pragma unroll 1
  do {
    const uint32_t skipped = role.first_span * Round<Format>::span_bytes;
    uint2 rows{round.address(strip, role.slot, 0, lane / 4) + skipped,
               round.address(strip, role.slot, 1, lane / 4) + skipped};
    if (!is_live) rows.x = rows.y = round.memory + round.arguments.unwritten_offset;
    const int values = round.arguments.weights.columns - (round.first_span + role.first_span) * span_values;
    float2 total{};
#pragma unroll
    for (int unit = 0; unit < most_warp_units; ++unit) {
      const int slot = role.slot + unit * rounds.slot_step;
      if (!(is_live ? filled[unit] : unit < rounds.warp_units)) continue;
      if (is_live) await_phase(shared_address(memory.landed + strip * rounds.slots + slot), done % 2);
      const uint32_t further = is_live ? unit * rounds.unit_bytes : 0;
      float2 sum = operands[unit].multiply({rows.x + further, rows.y + further},
                                           values - (rounds.slot_step == 0 ? unit * span_values : 0));
      if (const ExpertScales& scales = round.arguments.epilogue.scales; scales.given && is_live) {
        const int expert = memory.chosen.ids[round.first_slot + slot];
        sum = {sum.x * scales.of(0, expert), sum.y * scales.of(1, expert)};
      }
      const float weight = is_live ? memory.chosen.weights[round.first_slot + slot] : 0.0F;
      total = {fmaf(sum.x, weight, total.x), fmaf(sum.y, weight, total.y)};
    }
    // Even lanes keep the first side and odd lanes the second.
    const bool is_even = lane % 2 == 0;
    float sum = (is_even ? total.x : total.y) + __shfl_xor_sync(all_lanes, is_even ? total.y : total.x, 1);
    sum += __shfl_xor_sync(all_lanes, sum, 2);
    float& kept =
        sums[(strip * rounds.team_warps + role.member) * 2 * warp_pairs + lane % 2 * warp_pairs + lane / 4];
    if (lane % 4 < 2 && is_live) kept = sum + (done == 0 ? 0.0F : kept);
  } while (is_live && (strip += rounds.teams) < rounds.strips);
}

// The form that norms is dense and does not combine, which leaves it the registers.
template <class Format, bool norms>
__global__ __launch_bounds__((most_token_warps + 2) * 32,
                             2) void token_kernel(const __grid_constant__ TokenArguments arguments,
                                                  uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  __shared__ TokenMemory memory;
  const Rounds& rounds = arguments.rounds;
  const TokenBarriers barriers(rounds);
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  // Slots vary fastest, so that those which share an expert read it at the same time, and once from memory.
  const uint32_t row_block = arguments.all_choices.quotient(blockIdx.x);
  const uint32_t place = blockIdx.x - row_block * arguments.all_choices.divisor;
  const int token = arguments.choices.quotient(place);
  const int first_choice = place - token * arguments.choices.divisor;
  const bool combines = !norms && arguments.combines;
  const int slots = combines ? arguments.slots.top_k : 1;
  const int first_row = row_block * rounds.strips * arguments.strip_rows;
  Round<Format> round{arguments, memory.chosen.ids, slots, first_row, shared_address(dynamic_memory)};
  float* all_sums = dynamic_memory + arguments.sums_offset / sizeof(float);

  prefetch_codebook<Format>();
  if (warp == blockDim.x / 32 - 1) {
    if constexpr (!norms) {
      if (arguments.slots.ids.data != nullptr)
        return route(arguments, token, first_choice, slots, first_row == 0, memory, all_sums);
    }
    if (!arguments.early) await_previous_kernel(nullptr);
    if (lane == 0) {
      memory.chosen.ids[0] = 0;
      memory.chosen.weights[0] = 1;
    }
    return barriers.announce_slots();
  }
  if (warp == blockDim.x / 32 - 2) return copy_weights(round, memory);

  touch_arguments(arguments);
  const Rounds::Role role = rounds.roles[warp];
#pragma unroll 1
  for (int pass = arguments.rehearses && warp == 0 ? -1 : 0; pass <= 0; ++pass) {
    int done = unforeseen(pass);
    const bool is_live = done == 0;
    const int row = is_live ? thread_row(arguments, first_row) : INT_MAX;
    float addend = 0;
    do {
      const int units = is_live ? round.units(role) : 0;
      const char* x_row = arguments.x.row(token, first_choice + round.first_slot + role.slot);
      const int first = (round.first_span + role.first_span) * span_values + TokenSpan<Format>::offset();
      if (done > 0) barriers.between_rounds();
      const View& norm_weight = arguments.norm_weight;
      if constexpr (norms) {
#pragma unroll 1
        for (int i = first; i < min(first + units * span_values, norm_weight.columns); i += span_values)
          prefetch_to_l2(norm_weight.data + i * sizeof(float));
      }
      if (done == 0) await_previous_kernel(clock);

      float4 x[2 * most_warp_units];
      load_units(arguments.x, x_row, rounds, first, units, x);
      if (done == 0 && combines && 2 * warp < rounds.strips)
        addend = load_addend(arguments.combination, token, row);
      if constexpr (norms) {
        const float squares = weigh_units(norm_weight, rounds, first, units, x);
        if (is_live && role.team == 0 && lane == 0)
          memory.squares[role.member] = squares + (done == 0 ? 0 : memory.squares[role.member]);
      }
      TokenSpan<Format> operands[most_warp_units];
#pragma unroll
      for (int i = 0; i < most_warp_units; ++i) operands[i].round(x + 2 * i);
      if (done == 0) barriers.await_slots();
      multiply_round(round, role, units, operands, done, memory, all_sums);
      ++done;
    } while (is_live && round.advance());

    if (is_live) barriers.among_multipliers();
    if (2 * warp >= rounds.strips) return;
    const int members = is_live ? rounds.team_warps : 0;
    const float* sums =
        all_sums + min(threadIdx.x / 16, rounds.strips - 1) * rounds.team_warps * 16 + threadIdx.x % 16;
    float sum = 0;
#pragma unroll
    for (int member = 0; member < most_token_warps; ++member) {
      if (member < members) sum += sums[member * 2 * warp_pairs];
    }
    if constexpr (norms) {
      const float squares = warp_sum(lane < members ? memory.squares[lane] : 0.0F);
      sum *= rsqrtf(squares / arguments.x.columns + arguments.eps);
    }
    finish_rows(arguments, memory.chosen, slots, arguments.epilogue.out.row(token, first_choice), row, sum,
                addend);
  }
}

}  // namespace gatefuse::cuda
