// For decoding. A block has one head, and fetches its state before it waits.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/head_state.cuh"

namespace gatefuse::cuda::delta {

namespace {

using namespace head_state;

struct StepArguments : Arguments {
  bool rehearses;
  int resident_blocks;
};

struct Shared : Convolved {
  float4 squares[warps / 4];
  bool is_last;
};

// For the block that will take this one's place, so that memory stays busy while this one computes.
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

  // Half of the threads convolve q, and the others k and v.
  const int index = threadIdx.x % size;
  const bool has_k = threadIdx.x >= size;
  const bool has_key = index < arguments.q.columns;
  const bool has_value = has_k && index < arguments.v.columns;
  const int key_channel =
      (has_k ? arguments.key_channel(key_head) : arguments.query_channel(key_head)) + index;
  const int value_channel = arguments.value_channel(head) + index;
  Channel<usual_width> key;
  Channel<usual_width> value;
  if (has_key) key.load_past(arguments, stretch, key_channel);
  if (has_value) value.load_past(arguments, stretch, value_channel);

  const int quad = threadIdx.x / 32 * 4 + threadIdx.x % 4;
  const int part = threadIdx.x % 32 / 4;
  const bool has_quad = 4 * quad < arguments.v.columns;
  float4 state[own_rows];
  const auto cells = [&](int slot, bool wanted) {
    return Column(arguments.state_row(slot, head, 4 * part), arguments.state.strides[1], 4 * quad,
                  has_quad && wanted ? arguments.q.columns - 4 * part : 0);
  };
  const Column old_cells = cells(stretch.slot, !stretch.fresh);
#pragma unroll
  for (int i = 0; i < own_rows; ++i) state[i] = old_cells.load<float4>(i / 4 * 4 * parts + i % 4);
  if (has_key) key.load_taps(arguments, key_channel);
  if (has_value) value.load_taps(arguments, value_channel);
  const int column = 4 * quad + part;
  const bool writes = has_quad && part < 4;
  const float weight = writes ? load(arguments.norm_weight.data, arguments.norm_weight.type, column) : 0;
  const Decay decay(arguments, head);
  uint32_t* counter = arguments.arrivals + blockIdx.x / arguments.heads * arguments.key_heads + key_head;

  prefetch_state(arguments, blockIdx.x + arguments.resident_blocks);

  const auto inputs_of = [&](int token, bool is_real) {
    const auto input = [&](bool exists, char* row, int at) {
      return exists && is_real ? *floats_at(row, at) : 1;
    };
    return Inputs{input(has_key, (has_k ? arguments.k : arguments.q).row(token, key_head), index),
                  input(has_value, arguments.v.row(token, head), index),
                  input(true, arguments.decay.row(token), head),
                  input(true, arguments.strength.row(token), head),
                  input(writes, arguments.gate.row(token, head), column),
                  stores_each && is_real ? arguments.stretches.token_slots[token] : 0};
  };
  const auto store_state = [&](int slot) {
    const Column new_cells = cells(slot, true);
#pragma unroll
    for (int i = 0; i < own_rows; ++i) new_cells.store(i / 4 * 4 * parts + i % 4, state[i]);
    if (has_key && shared.is_last) key.store_past(arguments, slot, key_channel);
    if (has_value) value.store_past(arguments, slot, value_channel);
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
    reinterpret_cast<float*>(shared.q_and_k)[threadIdx.x] = key.output(key_input);
    if (has_k) reinterpret_cast<float*>(shared.v)[index] = value.output(value_input);
    if (is_real) {
      key.push(key_input);
      value.push(value_input);
    }
    const float kept = decay.kept(decay_logit);
    __syncthreads();

    // The heads of a group all read the past of q and k, so only the last to have used it may write it.
    const uint32_t others = arguments.group() - 1;
    const bool arrives = threadIdx.x == 0 && token == first;
    const uint32_t earlier = arrives ? atomicInc(counter, others) : 0;
    const float4 result = advance(state, shared, quad, part, is_real ? kept : 1,
                                  is_real ? logistic(strength_logit) : 0, arguments);
    float squares = add_dot(0, result, result);
    squares += __shfl_xor_sync(all_lanes, squares, 1);
    squares += __shfl_xor_sync(all_lanes, squares, 2);
    if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(shared.squares)[threadIdx.x / 32] = squares;
    if (arrives) shared.is_last = earlier == others;
    __syncthreads();

    const float4 ones{1, 1, 1, 1};
    squares = add_dot(0, shared.squares[0], ones) + add_dot(0, shared.squares[1], ones);
    const float factor = rsqrtf(__fdividef(squares, arguments.v.columns) + arguments.eps);
    const float gated = element(result, part) * factor * weight * output_gate(arguments, gate);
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
  launcher.launch(arguments.stretches.token_slots != nullptr ? step_kernel<true> : step_kernel<false>,
                  {blocks_of(blocks), threads},
                  {arguments, gpu.dependent_launch && blocks <= resident, resident});
}

}  // namespace gatefuse::cuda::delta
