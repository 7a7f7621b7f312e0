// The operators that carry a state from token to token.
#include <algorithm>

#include "backends/vulkan/operators.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t threads = 64;
constexpr uint32_t scan_columns = 32;
constexpr int scan_batch = 16;              // tokens
constexpr int64_t most_stepped_tokens = 8;  // of a sequence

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
  Kernel kernel = make_kernel("convolution", threads, {narrow(call.width()), narrow(call.dilation)});
  kernel.constants[plain_constant] =
      is_plain({arguments.x, arguments.state, arguments.result}, {arguments.weight});
  launcher.launch(kernel, arguments, int64_t{list.size()} * arguments.pieces * arguments.channel_blocks,
                  tokens * threads * 8 * value_work);
}

// q, k and v as one view [T, channels], if they follow each other in memory.
Tensor panel_of(const GatedDelta& call) {
  Tensor panel = call.q.select(1, 0);
  panel.shape[1] = 0;
  for (const Tensor& heads : {call.q, call.k, call.v}) {
    if (heads.type != panel.type || heads.strides[0] != panel.strides[0] ||
        heads.strides[1] != heads.row_bytes() ||
        address_of(heads.data) != address_of(panel.data) + panel.row_bytes())
      return {};
    panel.shape[1] += heads.shape[1] * heads.columns();
  }
  return panel;
}

// Gives the call with its q, k and v after the convolution.
GatedDelta convolve_heads(Launcher& launcher, GatedDelta call) {
  const Tensor out = launcher.arena.take(Type::f32, {call.q.shape[0], call.channels()});
  const Tensor panel = panel_of(call);
  if (panel)
    convolve(launcher, {panel, call.fusion.convolution, call.fusion.past, call.sequences, out, true});
  int64_t first = 0;
  for (Tensor* heads : {&call.q, &call.k, &call.v}) {
    const int64_t channels = heads->shape[1] * heads->columns();
    if (!panel) {
      if (first != 0) launcher.alongside();
      convolve(launcher, {*heads, call.fusion.convolution.slice(0, first, channels),
                          call.fusion.past.slice(2, first, channels), call.sequences,
                          out.slice(1, first, channels), true});
    }
    *heads = out.slice(1, first, heads->columns()).repeat(1, heads->shape[1]);
    heads->strides[1] = heads->row_bytes();
    first += channels;
  }
  return call;
}

// Its second launch pays once a sequence has a few tokens.
bool suits_scan(const Launcher& launcher, const GatedDelta& call) {
  constexpr int64_t largest_key = 128;  // what the shared memory holds
  const StretchList list = call.stretches();
  return has_matrix_matmuls(launcher.set) && launcher.capabilities.matrix.subgroup >= 8 &&
         !call.sequences.token_slots && call.q.columns() % scan_columns == 0 &&
         call.q.columns() <= largest_key && call.v.columns() % scan_columns == 0 &&
         list.tokens > list.sequences + scan_batch;
}

void scan(Launcher& launcher, DeltaArguments arguments) {
  constexpr uint32_t scan_threads = 128;
  constexpr uint32_t lanes = 8;
  const auto kernel = [&](std::string_view shader, const View& heads) {
    Kernel result = make_kernel(shader, scan_threads, {heads.columns / 4 / lanes, 0, 1});
    result.constants[plain_constant] = 1;
    result.subgroup = launcher.capabilities.matrix.subgroup;
    return result;
  };
  const Stretches& list = arguments.stretches;
  arguments.column_blocks = arguments.v.columns / scan_columns;
  launcher.launch(kernel("delta_scan", arguments.q), arguments,
                  int64_t{list.sequences + 1} * arguments.heads * arguments.column_blocks,
                  8.0 * list.tokens / (list.sequences + 1) * scan_columns * arguments.q.columns);
  launcher.launch(kernel("delta_norm", arguments.v), arguments,
                  divide_up<int64_t>(int64_t{list.tokens} * arguments.heads, scan_threads / lanes),
                  3 * value_work * scan_threads / lanes * arguments.v.columns);
}

// Returns false if the heads do not fit a workgroup.
bool step(Launcher& launcher, const DeltaArguments& arguments) {
  const uint32_t most_threads =
      std::min(launcher.capabilities.most_threads, launcher.capabilities.shared_bytes < 32768 ? 256U : 512U);
  const uint32_t quads = arguments.v.columns / 4;
  const uint32_t thread_rows = quads * arguments.q.columns / 8 <= most_threads ? 8 : 16;
  const uint32_t parts = arguments.q.columns / thread_rows;
  if (quads * parts > most_threads) return false;
  Kernel kernel =
      make_kernel("delta_step", quads * parts, {quads, thread_rows, 1, arguments.stretches.token_slots != 0});
  kernel.constants[plain_constant] = 1;
  const Stretches& list = arguments.stretches;
  launcher.launch(kernel, arguments, int64_t{list.sequences + 1} * arguments.heads,
                  4 * value_work * arguments.q.columns * arguments.v.columns);
  return true;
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
  const bool plain =
      call.is_fused() &&
      is_plain({arguments.q, arguments.k, arguments.v, arguments.norm_weight, arguments.gate, arguments.state,
                arguments.result},
               {arguments.decay, arguments.decay_bias, arguments.decay_scale, arguments.strength});
  if (plain && suits_scan(launcher, call)) {
    scan(launcher, arguments);
    return;
  }
  if (plain && list.tokens <= list.sequences * most_stepped_tokens && step(launcher, arguments)) return;
  const uint32_t size = narrow(call.q.columns());
  // Within the 16 KB of shared memory that every device has.
  const uint32_t batch = std::max(size, columns) <= 128 ? 8 : 4;
  const double tokens = static_cast<double>(list.tokens) / list.size();
  Kernel kernel = make_kernel(
      "delta", columns, {size / 4, batch, call.is_fused() ? 1U : 0U, call.sequences.token_slots ? 1U : 0U});
  kernel.constants[plain_constant] = plain;
  launcher.launch(kernel, arguments, int64_t{list.size()} * arguments.heads * arguments.column_blocks,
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
