// For one sequence's round of drafts. Storing a head's state takes a multiprocessor longer than computing it,
// and most of them are idle. So several blocks share a head's tokens, and each computes again the states
// before its own.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/recurrence/fused/head_inputs.cuh"

namespace gatefuse::cuda::delta {

namespace {

using namespace head_state;

constexpr int most_tokens = 8;

struct RoundArguments : Arguments {
  int shares;  // blocks of a head
  int share_tokens;
};

struct Shared {
  Convolved tokens[most_tokens];
  float4 squares[most_tokens][warps / 4];
  float gated[most_tokens][size];  // but for the norm's factor
  float kept[most_tokens];
  float strength[most_tokens];
  int slots[most_tokens];
};

// All blocks of a key head read the sequence's own slot, which the last token may write. They are neighbours
// in the grid, so they run together, and the counter is back at 0 once all have come.
__device__ __forceinline__ void meet(uint32_t* counter, uint32_t blocks, bool waits) {
  if (threadIdx.x == 0) {
    atomicInc(counter, blocks - 1);
    while (waits && *static_cast<volatile uint32_t*>(counter) != 0) {
    }
  }
  __syncthreads();
}

__global__ __launch_bounds__(threads, blocks_at_once) void round_kernel(
    const __grid_constant__ RoundArguments arguments, uint64_t* clock) {
  __shared__ Shared shared;
  const int together = arguments.group() * arguments.shares;
  const int key_head = blockIdx.x / together;
  const int member = blockIdx.x % together / arguments.shares;
  const int head = arguments.member(key_head, member);
  const int begin = blockIdx.x % arguments.shares * arguments.share_tokens;
  const Stretch stretch = arguments.stretch(0);
  if (stretch.first == stretch.end) return leave_idle(true, clock);
  const int own_end = min(begin + arguments.share_tokens, stretch.end);

  OwnChannels channels(arguments, stretch, key_head, head);
  OwnState state(arguments, stretch, head);
  channels.load_taps(arguments);
  const int index = channels.index;
  const bool has_k = channels.has_k;
  // The half that convolves no v has the gates, which it leaves in shared memory.
  const bool has_gate = !has_k && index < arguments.v.columns;
  const float weight = has_gate ? load(arguments.norm_weight.data, arguments.norm_weight.type, index) : 0;
  const Decay decay(arguments, head);

  // The rehearsal is one token that keeps all of the state and adds nothing. After it, the block has all that
  // it loads.
#pragma unroll 1
  for (int is_real = unforeseen(0); is_real < 2; ++is_real) {
    if (is_real) await_previous_kernel(clock);
    const int end = is_real ? own_end : 1;
    const int first_own = is_real ? begin : 0;
    float key_inputs[most_tokens];
    float other_inputs[most_tokens];
#pragma unroll
    for (int token = 0; token < most_tokens; ++token) {
      const bool loads = is_real && token < end;
      const View& other = has_k ? arguments.v : arguments.gate;
      key_inputs[token] = loads && channels.has_key
                              ? *floats_at((has_k ? arguments.k : arguments.q).row(token, key_head), index)
                              : 1;
      other_inputs[token] =
          loads && index < arguments.v.columns ? *floats_at(other.row(token, head), index) : 1;
    }
    // Each warp reads all tokens' slots, so that none waits for another.
    const int lane = threadIdx.x % 32;
    const int named = is_real && lane < end ? arguments.stretches.slot_after(stretch, lane) : 0;
    if (threadIdx.x < end) {
      const float decay_logit = is_real ? *floats_at(arguments.decay.row(lane), head) : 1;
      const float strength_logit = is_real ? *floats_at(arguments.strength.row(lane), head) : 1;
      const float kept = decay.kept(decay_logit);
      const float strength = logistic(strength_logit);
      shared.kept[lane] = is_real ? kept : 1;
      shared.strength[lane] = is_real ? strength : 0;
      shared.slots[lane] = named;
    }
#pragma unroll
    for (int token = 0; token < most_tokens; ++token) {
      if (token >= end) break;
      channels.convolve(key_inputs[token], other_inputs[token], shared.tokens[token]);
      if (!has_k) shared.gated[token][index] = weight * output_gate(arguments, other_inputs[token]);
      if (!is_real) break;
      channels.push(key_inputs[token], other_inputs[token]);
      if (token >= first_own)
        channels.store_past(arguments, __shfl_sync(all_lanes, named, token), member == 0);
    }
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token < end; ++token) {
      const float4 result = advance(state.cells, shared.tokens[token], state.quad, state.part,
                                    shared.kept[token], shared.strength[token], arguments);
      if (token < first_own) continue;
      state.store(arguments, shared.slots[token], head, is_real);
      note_squares(result, shared.squares[token]);
      if (state.part < 4) shared.gated[token][4 * state.quad + state.part] *= element(result, state.part);
    }
    __syncthreads();

#pragma unroll 1
    for (int token = first_own + threadIdx.x / size; token < end; token += threads / size) {
      const float gated = shared.gated[token][index] * norm_factor(arguments, shared.squares[token]);
      if (is_real && index < arguments.v.columns) *floats_at(arguments.out.row(token, head), index) = gated;
    }
    if (!is_real) meet(arguments.arrivals + key_head, together, own_end == stretch.end);
  }
}

}  // namespace

bool launch_round(Launcher& launcher, const Arguments& arguments) {
  const int tokens = arguments.stretches.tokens;
  const int multiprocessors = launcher.gpu().multiprocessors;
  if (arguments.stretches.sequences != 1 || tokens > most_tokens || arguments.heads > multiprocessors)
    return false;
  // Two blocks on one multiprocessor are slower than one with both their tokens.
  const int share_tokens = divide_up(tokens, multiprocessors / arguments.heads);
  const int shares = divide_up(tokens, share_tokens);
  launcher.launch(round_kernel, {blocks_of(int64_t{arguments.heads} * shares), threads},
                  {arguments, shares, share_tokens});
  return true;
}

}  // namespace gatefuse::cuda::delta
