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
          launcher.view(sequences.token_slots).data,
          narrow(list.sequences),
          narrow(list.tokens),
          narrow(list.slot_count)};
}

// Here x may also be [T, heads, size].
void convolve(Launcher& launcher, const CausalConv& call) {
  const StretchList list = call.stretches();
  const ConvolutionArguments arguments{
      .x = launcher.view(call.x),
      .weight = launcher.view(call.weight),
      .state = launcher.view(call.state),
      .result = launcher.view(call.out),
      .stretches = stretches_of(launcher, call.sequences, list),
      .channel_blocks = divide_up(narrow(call.out.columns()), 4 * threads),
      .pieces = narrow(std::clamp((list.tokens - list.sequences) / 16, 1, 128)),
      .silu = call.silu ? 1U : 0U};
  const double tokens = static_cast<double>(list.tokens) / list.size() / arguments.pieces;
  launcher.launch(make_kernel("convolution", threads, {narrow(call.width()), narrow(call.dilation)}),
                  arguments, int64_t{list.size()} * arguments.pieces * arguments.channel_blocks,
                  tokens * threads * 8 * value_work);
}

// Gives the call with its q, k and v after the convolution.
GatedDelta convolve_heads(Launcher& launcher, GatedDelta call) {
  int64_t first = 0;
  for (Tensor* heads : {&call.q, &call.k, &call.v}) {
    const int64_t channels = heads->shape[1] * heads->columns();
    const Tensor out = launcher.arena.take(Type::f32, {heads->shape[0], channels});
    if (first != 0) launcher.alongside();
    convolve(launcher, {*heads, call.fusion.convolution.slice(0, first, channels),
                        call.fusion.past.slice(2, first, channels), call.sequences, out, true});
    *heads = Tensor::dense(out.data, Type::f32, {heads->shape[0], heads->shape[1], heads->columns()});
    first += channels;
  }
  return call;
}

void apply_rule(Launcher& launcher, const GatedDelta& call) {
  const StretchList list = call.stretches();
  const uint32_t columns =
      call.is_fused() ? launcher.threads_for(call.v.columns(), largest_delta_head) : threads;
  const DeltaArguments arguments{.q = launcher.view(call.q),
                                 .k = launcher.view(call.k),
                                 .v = launcher.view(call.v),
                                 .decay = launcher.view(call.decay),
                                 .decay_bias = launcher.view(call.decay_bias),
                                 .decay_scale = launcher.view(call.decay_scale),
                                 .strength = launcher.view(call.strength),
                                 .norm_weight = launcher.view(call.fusion.norm_weight),
                                 .gate = launcher.view(call.fusion.gate),
                                 .state = launcher.view(call.state),
                                 .result = launcher.view(call.out),
                                 .stretches = stretches_of(launcher, call.sequences, list),
                                 .heads = narrow(call.v.shape[1]),
                                 .key_heads = narrow(call.q.shape[1]),
                                 .tiled_heads = call.tiled_heads ? 1U : 0U,
                                 .column_blocks = divide_up(narrow(call.v.columns()), columns),
                                 .eps = call.eps,
                                 .logistic_gate = call.fusion.logistic_gate ? 1U : 0U};
  const uint32_t size = narrow(call.q.columns());
  // Within the 16 KB of shared memory that every device has.
  const uint32_t batch = std::max(size, columns) <= 128 ? 8 : 4;
  const double tokens = static_cast<double>(list.tokens) / list.size();
  launcher.launch(
      make_kernel("delta", columns,
                  {size / 4, batch, call.is_fused() ? 1U : 0U, call.sequences.token_slots ? 1U : 0U}),
      arguments, int64_t{list.size()} * arguments.heads * arguments.column_blocks,
      tokens * columns * size * 8);
}

}  // namespace

const char* queue(Launcher& launcher, const CausalConv& call) {
  convolve(launcher, call);
  return "convolution";
}

const char* queue(Launcher& launcher, const GatedDelta& call) {
  apply_rule(launcher, call.is_fused() ? convolve_heads(launcher, call) : call);
  return "delta rule";
}

}  // namespace gatefuse::vulkan
