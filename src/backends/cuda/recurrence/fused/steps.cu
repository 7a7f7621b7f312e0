// For decoding. A block has one head, and fetches its state before it waits.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/head_inputs.cuh"

namespace gatefuse::cuda::delta {

namespace {

using namespace head_state;

struct StepArguments : Arguments {
  bool rehearses;
  int blocks_ahead;
};

struct Shared : Convolved {
  float4 squares[warps / 4];
  bool is_last;
};

// For a block that starts soon, so that memory stays busy while this one computes.
__device__ __forceinline__ void prefetch_state(const Arguments& arguments, uint32_t block) {
  constexpr int line_bytes = 128;
  const int row = threadIdx.x / 2;
  if (block >= gridDim.x || row >= arguments.q.columns) return;
  const char* cells =
      arguments.state_row(arguments.stretches.slots[block / arguments.heads], block % arguments.heads, row);
  for (int offset = threadIdx.x % 2 * line_bytes; offset < arguments.v.columns * sizeof(float);
       offset += 2 * line_bytes)
    prefetch_to_l2(cells + offset);
}

// What a thread reads of one token.
struct Inputs {
  float key = 1;
  float value = 1;
  float decay = 1;
  float strength = 1;
  float gate = 1;
  int slot = 0;
};

template <bool stores_each>
__global__ __launch_bounds__(threads,
                             blocks_at_once) void step_kernel(const __grid_constant__ StepArguments arguments,
                                                              uint64_t* clock) {
  __shared__ Shared shared;
  const int head = blockIdx.x % arguments.heads;
  const int key_head = arguments.key_head(head);
  const Stretch stretch = arguments.stretch(blockIdx.x / arguments.heads);
  if (stretch.first == stretch.end) return leave_idle(true, clock);

  OwnChannels channels(arguments, stretch, key_head, head);
  OwnState state(arguments, stretch, head);
  channels.load_taps(arguments);
  const int column = 4 * state.quad + state.part;
  const bool writes = state.has_quad && state.part < 4;
  const float weight = writes ? load(arguments.norm_weight.data, arguments.norm_weight.type, column) : 0;
  const Decay decay(arguments, head);
  uint32_t* counter = arguments.arrivals + blockIdx.x / arguments.heads * arguments.key_heads + key_head;

  prefetch_state(arguments, blockIdx.x + arguments.blocks_ahead);

  const auto inputs_of = [&](int token, bool is_real) {
    const auto input = [&](bool exists, char* row, int at) {
      return exists && is_real ? *floats_at(row, at) : 1;
    };
    return Inputs{input(channels.has_key, (channels.has_k ? arguments.k : arguments.q).row(token, key_head),
                        channels.index),
                  input(channels.has_value, arguments.v.row(token, head), channels.index),
                  input(true, arguments.decay.row(token), head),
                  input(true, arguments.strength.row(token), head),
                  input(writes, arguments.gate.row(token, head), column),
                  stores_each && is_real ? arguments.stretches.token_slots[token] : 0};
  };
  const auto store_state = [&](int slot) {
    state.store(arguments, slot, head);
    channels.store_past(arguments, slot, shared.is_last);
  };

  Inputs next;
  // A rehearsal is a token that keeps all of the state and adds nothing.
  const int first = stretch.first - unforeseen(arguments.rehearses);
#pragma unroll 1
  for (int token = first; token < stretch.end; ++token) {
    const bool is_real = token >= stretch.first;
    if (token == stretch.first) await_previous_kernel(clock);
    // With drafts, a token's inputs come while the one before it is computed.
    if (!stores_each || token == stretch.first) next = inputs_of(token, is_real);
    const auto [key_input, value_input, decay_logit, strength_logit, gate, slot] = next;
    if (stores_each) next = inputs_of(token + 1, is_real && token + 1 < stretch.end);
    channels.convolve(key_input, value_input, shared);
    if (is_real) channels.push(key_input, value_input);
    const float kept = decay.kept(decay_logit);
    __syncthreads();

    // The heads of a group all read the past of q and k, so only the last to have used it may write it.
    const uint32_t others = arguments.group() - 1;
    const bool arrives = threadIdx.x == 0 && token == first;
    const uint32_t earlier = arrives ? atomicInc(counter, others) : 0;
    const float4 result = advance(state.cells, shared, state.quad, state.part, is_real ? kept : 1,
                                  is_real ? logistic(strength_logit) : 0, arguments);
    note_squares(result, shared.squares);
    if (arrives) shared.is_last = earlier == others;
    __syncthreads();

    const float gated = element(result, state.part) * norm_factor(arguments, shared.squares) * weight *
                        output_gate(arguments, gate);
    if (writes && is_real) *floats_at(arguments.out.row(token, head), column) = gated;
    if (stores_each && is_real)
      store_state(slot >= 0 && slot < arguments.stretches.slot_count ? slot : stretch.slot);
  }
  if (!stores_each) store_state(stretch.slot);
}

}  // namespace

void launch_steps(Launcher& launcher, const Arguments& arguments) {
  const int64_t blocks = int64_t{arguments.stretches.sequences} * arguments.heads;
  const Gpu& gpu = launcher.gpu();
  const int resident = blocks_at_once * gpu.multiprocessors;
  // Half a wave ahead, since L2 would not keep a whole one.
  launcher.launch(arguments.stretches.token_slots != nullptr ? step_kernel<true> : step_kernel<false>,
                  {blocks_of(blocks), threads},
                  {arguments, gpu.dependent_launch && blocks <= resident, resident / 2});
}

}  // namespace gatefuse::cuda::delta
