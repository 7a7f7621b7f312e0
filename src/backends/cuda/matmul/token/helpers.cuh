// The two warps of a token block that do not multiply: one routes, and one copies the weights.
#pragma once

#include "backends/cuda/matmul/token/staging.cuh"
#include "backends/cuda/moe/select_among_few.cuh"
#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

// The barriers between a block's warps.
class TokenBarriers {
 public:
  __device__ __forceinline__ explicit TokenBarriers(const Rounds& rounds)
      : multipliers_(32 * rounds.teams * rounds.team_warps) {}

  // The routing warp tells the copying one that the slots are listed, and that one tells the others.
  __device__ __forceinline__ void announce_slots() const { arrive_with_some(1, 64); }
  __device__ __forceinline__ void pass_on_slots() const {
    synchronize_some(1, 64);
    arrive_with_some(2, multipliers_ + 32);
  }
  __device__ __forceinline__ void await_slots() const { synchronize_some(2, multipliers_ + 32); }
  __device__ __forceinline__ void between_rounds() const { synchronize_some(3, multipliers_ + 32); }
  __device__ __forceinline__ void among_multipliers() const { synchronize_some(4, multipliers_); }

 private:
  int multipliers_;
};

// By one warp: the index in the bank, or -1, and the weight of each of the block's slots.
__device__ __forceinline__ void list_slots(const TokenArguments& arguments, bool is_live, int token,
                                           int first_choice, int slots, float* scores, Choices& routed,
                                           Choices& chosen) {
  const RoutingArguments& routing = arguments.routing;
  const bool routes = routing.logits.data != nullptr;
  if (routes) {
    const auto* logits = reinterpret_cast<const float*>(routing.logits.row(token));
    select_among_few(
        routing, arguments.combines, scores, routed,
        [&](int expert) { return is_live ? __ldcg(logits + expert) : 0.125F * expert; }, [] { return 1.0F; });
  }
#pragma unroll 1
  for (int slot = threadIdx.x % 32; slot < slots; slot += 32) {
    const int choice = first_choice + slot;
    const bool is_routed = routes && !arguments.slots.is_shared(choice);
    float weight = 1;
    if (arguments.combines)
      weight = is_routed ? routed.weights[choice]
                         : weight_of(arguments.combination, arguments.slots, token, choice);
    chosen.ids[slot] = is_routed ? expert_in_bank(arguments.slots, routed.ids[choice])
                                 : expert_of(arguments.slots, token, choice);
    chosen.weights[slot] = weight;
  }
  __syncwarp();
}

// The routing warp's work. A block that `reports` writes the choices out.
__device__ __forceinline__ void route(const TokenArguments& arguments, int token, int first_choice, int slots,
                                      bool reports, TokenMemory& memory, float* scratch) {
#pragma unroll 1
  for (int pass = arguments.rehearses_routing ? 0 : 1; pass < 2; ++pass) {
    const bool is_live = unforeseen(pass) == 1;
    if (is_live && !arguments.early) await_previous_kernel(nullptr);
    list_slots(arguments, is_live, token, first_choice, slots, scratch, memory.routed, memory.chosen);
  }
  TokenBarriers(arguments.rounds).announce_slots();
  if (arguments.routing.logits.data != nullptr && arguments.combines && reports) {
    await_previous_kernel(nullptr);
    write_choices(arguments.routing.ids, arguments.routing.weights, token, memory.routed);
  }
}

template <bool bulk, class Format>
__device__ __forceinline__ void copy_rounds(Round<Format> round, TokenMemory& memory) {
  const Rounds& rounds = round.arguments.rounds;
  const TokenBarriers barriers(rounds);
  const uint64_t first_copy_time = rounds.delay != 0 ? nanoseconds() + rounds.delay : 0;
  if (threadIdx.x % 32 < rounds.strips * rounds.slots)
    initialize_barrier(shared_address(memory.landed + threadIdx.x % 32), bulk ? 2 << round.row_bits() : 32);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (bulk) publish_barriers();
#endif
  int done = 0;
#pragma unroll 1
  do {
    const auto first_run = round.lane_run(0);
    done == 0 ? barriers.pass_on_slots() : barriers.between_rounds();
    while (rounds.delay != 0 && nanoseconds() < first_copy_time) __nanosleep(100);
    round.template copy<bulk>(first_run, shared_address(memory.landed), done++ % 2);
  } while (round.advance());
  if constexpr (!bulk) {
    commit_copies();
    await_copies<0>();
  }
}

// The copying warp's work.
template <class Format>
__device__ __forceinline__ void copy_weights(const Round<Format>& round, TokenMemory& memory) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (round.arguments.rounds.bulk) return copy_rounds<true>(round, memory);
#endif
  copy_rounds<false>(round, memory);
}

}  // namespace gatefuse::cuda
