// A thread takes one channel of a piece of one sequence. Only the first piece reaches back into the state, so
// that is also the one that writes it.

#include <algorithm>

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 128;
constexpr int batch = 8;  // tokens whose loads are in flight together
constexpr int most_kept = widest_convolution - 1;
static_assert(batch >= most_kept);

struct ConvolutionArguments {
  View x, weight, state, out;
  StretchList stretches;
  int channel_blocks;
  bool silu;
  int dilation;
};

__global__ __launch_bounds__(threads) void convolution_kernel(
    const __grid_constant__ ConvolutionArguments arguments, uint64_t* clock) {
  await_previous_kernel(clock);
  const View& x = arguments.x;
  const int channel = blockIdx.x % arguments.channel_blocks * threads + threadIdx.x;
  const Stretch stretch = arguments.stretches[blockIdx.x / arguments.channel_blocks];
  const int piece = round_up(divide_up(stretch.end - stretch.first, gridDim.y), batch);
  const int first = stretch.first + blockIdx.y * piece;
  const int end = min(first + piece, stretch.end);
  if (first >= end || channel >= x.columns) return;
  if (stretch.slot < 0) {
    for (int token = first; token < end; ++token)
      store(arguments.out.row(token), arguments.out.type, channel, 0);
    return;
  }

  // A narrower convolution uses the ends of these arrays.
  const int unused = widest_convolution - arguments.weight.columns;
  const auto kept = [&](int slot, int i) -> float& {
    return reinterpret_cast<float*>(arguments.state.row(slot, i - unused))[channel];
  };
  const auto input = [&](int token) {
    if (token >= stretch.first) return load(x.row(token), x.type, channel);
    return stretch.fresh ? 0.0F : kept(stretch.slot, most_kept + token - stretch.first);
  };
  float taps[widest_convolution];
  float inputs[most_kept + batch];
  float last_inputs[most_kept];
#pragma unroll
  for (int i = 0; i < widest_convolution; ++i)
    taps[i] = i >= unused ? load(arguments.weight.row(channel), arguments.weight.type, i - unused) : 0;
#pragma unroll
  for (int i = 0; i < most_kept; ++i) {
    inputs[i] = i >= unused ? input(first - most_kept + i) : 0;
    last_inputs[i] = i >= unused && blockIdx.y == 0 ? input(stretch.end - most_kept + i) : 0;
  }
#pragma unroll 1
  for (int token = first; token < end; token += batch) {
#pragma unroll
    for (int i = 0; i < batch; ++i)
      inputs[most_kept + i] = token + i < end ? load(x.row(token + i), x.type, channel) : 0;
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < widest_convolution; ++tap) {
        if (tap >= unused) sum = fmaf(taps[tap], inputs[i + tap], sum);
      }
      if (arguments.silu) sum *= logistic(sum);
      if (token + i < end) store(arguments.out.row(token + i), arguments.out.type, channel, sum);
    }
#pragma unroll
    for (int i = 0; i < most_kept; ++i) inputs[i] = inputs[batch + i];
  }
  if (blockIdx.y != 0) return;
  const auto store_state = [&](int token, const auto& value_of) {
    const int slot = arguments.stretches.slot_after(stretch, token);
#pragma unroll
    for (int i = 0; i < most_kept; ++i) {
      if (i >= unused) kept(slot, i) = value_of(i);
    }
  };
#pragma unroll 1
  for (int token = arguments.stretches.first_stored(stretch); token + 1 < stretch.end; ++token)
    store_state(token, [&](int i) { return input(token + 1 - most_kept + i); });
  store_state(stretch.end - 1, [&](int i) { return last_inputs[i]; });
}

// No two neighbouring tokens share an input, so each is read again for every tap, from the cache.
__global__ __launch_bounds__(threads) void dilated_kernel(
    const __grid_constant__ ConvolutionArguments arguments, uint64_t* clock) {
  await_previous_kernel(clock);
  const View& x = arguments.x;
  const int channel = blockIdx.x % arguments.channel_blocks * threads + threadIdx.x;
  const Stretch stretch = arguments.stretches[blockIdx.x / arguments.channel_blocks];
  const int width = arguments.weight.columns;
  const int kept = (width - 1) * arguments.dilation;
  const int piece = max(divide_up(stretch.end - stretch.first, gridDim.y), kept);
  const int first = stretch.first + blockIdx.y * piece;
  const int end = min(first + piece, stretch.end);
  if (first >= end || channel >= x.columns) return;
  const auto cell = [&](int slot, int row) -> float& {
    return reinterpret_cast<float*>(arguments.state.row(slot, row))[channel];
  };
  const auto input = [&](int token) {
    if (token >= stretch.first) return load(x.row(token), x.type, channel);
    return stretch.fresh ? 0.0F : cell(stretch.slot, kept + token - stretch.first);
  };
  float taps[widest_convolution];
#pragma unroll
  for (int tap = 0; tap < widest_convolution; ++tap)
    taps[tap] = tap < width ? load(arguments.weight.row(channel), arguments.weight.type, tap) : 0;
  for (int token = first; token < end; ++token) {
    float inputs[widest_convolution];
#pragma unroll
    for (int tap = 0; tap < widest_convolution; ++tap)
      inputs[tap] = tap < width && stretch.slot >= 0 ? input(token - kept + tap * arguments.dilation) : 0;
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < widest_convolution; ++tap) sum = fmaf(taps[tap], inputs[tap], sum);
    store(arguments.out.row(token), arguments.out.type, channel, arguments.silu ? sum * logistic(sum) : sum);
  }
  if (blockIdx.y != 0 || stretch.slot < 0) return;
  // Oldest first, so that no row is written before it is read.
  for (int token = arguments.stretches.first_stored(stretch); token < stretch.end; ++token) {
    const int slot = arguments.stretches.slot_after(stretch, token);
    for (int row = 0; row < kept; ++row) cell(slot, row) = input(token + 1 - kept + row);
  }
}

}  // namespace

const char* queue(Launcher& launcher, const CausalConv& operation) {
  const ConvolutionArguments arguments{
      view_of(operation.x),     view_of(operation.weight),
      view_of(operation.state), view_of(operation.out),
      operation.stretches(),    static_cast<int>(divide_up(operation.x.columns(), threads)),
      operation.silu,           operation.dilation};
  const StretchList& stretches = arguments.stretches;
  const int pieces = std::clamp((stretches.tokens - stretches.sequences) / (4 * batch), 1, 32);
  launcher.launch(operation.dilation == 1 ? convolution_kernel : dilated_kernel,
                  {blocks_of(int64_t{stretches.size()} * arguments.channel_blocks, pieces), threads},
                  arguments);
  return "convolution";
}

}  // namespace gatefuse::cuda
