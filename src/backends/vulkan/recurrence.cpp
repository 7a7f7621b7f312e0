// The operators that carry a state from token to token.
#include <algorithm>

#include "backends/vulkan/operators.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t threads = 64;

Stretches stretches_of(const Launcher& launcher, const Sequences& sequences, const StretchList& list) {
  return {launcher.view(sequences.starts).data,
          launcher.view(sequences.slots).data,
          launcher.view(sequences.lengths).data,
          narrow(list.sequences),
          narrow(list.tokens),
          narrow(list.slot_count)};
}

}  // namespace

const char* queue(Launcher& launcher, const CausalConv& call) {
  const StretchList list = call.stretches();
  const ConvolutionArguments arguments{
      .x = launcher.view(call.x),
      .weight = launcher.view(call.weight),
      .state = launcher.view(call.state),
      .result = launcher.view(call.out),
      .stretches = stretches_of(launcher, call.sequences, list),
      .channel_blocks = divide_up(narrow(call.x.columns()), 4 * threads),
      .pieces = narrow(std::clamp((list.tokens - list.sequences) / 16, 1, 128)),
      .silu = call.silu ? 1U : 0U};
  const double tokens = static_cast<double>(list.tokens) / list.size() / arguments.pieces;
  launcher.launch(make_kernel("convolution", threads, {narrow(call.width())}), arguments,
                  int64_t{list.size()} * arguments.pieces * arguments.channel_blocks,
                  tokens * threads * 8 * value_work);
  return "convolution";
}

const char* queue(Launcher& launcher, const GatedDelta& call) {
  const StretchList list = call.stretches();
  const DeltaArguments arguments{.q = launcher.view(call.q),
                                 .k = launcher.view(call.k),
                                 .v = launcher.view(call.v),
                                 .decay = launcher.view(call.decay),
                                 .decay_bias = launcher.view(call.decay_bias),
                                 .decay_scale = launcher.view(call.decay_scale),
                                 .strength = launcher.view(call.strength),
                                 .state = launcher.view(call.state),
                                 .result = launcher.view(call.out),
                                 .stretches = stretches_of(launcher, call.sequences, list),
                                 .heads = narrow(call.v.shape[1]),
                                 .key_heads = narrow(call.q.shape[1]),
                                 .tiled_heads = call.tiled_heads ? 1U : 0U,
                                 .column_blocks = divide_up(narrow(call.v.columns()), threads),
                                 .eps = call.eps};
  const uint32_t size = narrow(call.q.columns());
  const uint32_t batch = size <= 128 ? 8 : 4;  // within the 16 KB of shared memory that every device has
  const double tokens = static_cast<double>(list.tokens) / list.size();
  launcher.launch(make_kernel("delta", threads, {size / 4, batch}), arguments,
                  int64_t{list.size()} * arguments.heads * arguments.column_blocks,
                  tokens * threads * size * 8);
  return "delta rule";
}

}  // namespace gatefuse::vulkan
