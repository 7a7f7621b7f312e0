#include "backends/cuda/recurrence/fused/launch.h"

#include <utility>

#include "backends/cuda/recurrence/fused/chunks.h"

namespace gatefuse::cuda::delta {
namespace {

// Beyond one a sequence. So many take about as long in turn as the three launches for chunks do.
constexpr int most_extra_steps = 12;

Arguments arguments_of(const GatedDelta& operation) {
  const GatedDelta::Fusion& fusion = operation.fusion;
  return {.q = view_of(operation.q),
          .k = view_of(operation.k),
          .v = view_of(operation.v),
          .decay = view_of(operation.decay),
          .decay_bias = view_of(operation.decay_bias),
          .decay_scale = view_of(operation.decay_scale),
          .strength = view_of(operation.strength),
          .out = view_of(operation.out),
          .taps = view_of(fusion.convolution),
          .past = view_of(fusion.past),
          .norm_weight = view_of(fusion.norm_weight),
          .gate = view_of(fusion.gate),
          .state = view_of(operation.state.select(0, 0)),
          .slot_stride = operation.state.strides[0],
          .arrivals = static_cast<uint32_t*>(fusion.counters.data),
          .stretches = operation.stretches(),
          .heads = static_cast<int>(operation.v.shape[1]),
          .key_heads = static_cast<int>(operation.q.shape[1]),
          .tiled_heads = operation.tiled_heads,
          .eps = operation.eps,
          .logistic_gate = fusion.logistic_gate};
}

}  // namespace

const char* queue_fused(Launcher& launcher, const GatedDelta& operation) {
  ChunkArguments arguments{arguments_of(operation)};
  if (!arguments.state.vectors || arguments.slot_stride % 16 != 0 || !arguments.out.vectors)
    fail(Status::unsupported,
         "cuda: a fused gated_delta needs the rows of state and out aligned to 16 bytes");
  for (const int64_t stride : {arguments.q.strides[0], arguments.k.strides[0], arguments.v.strides[0],
                               arguments.out.strides[0], arguments.state.strides[1]}) {
    if (!std::in_range<int>(stride))
      fail(Status::unsupported, "cuda: the tensors are too large for one call");
  }
  // Taken for steps too, since a plan also serves fewer sequences.
  const int64_t chunks = arguments.chunks();
  const int64_t tile_bytes =
      arguments.is_usual() ? sizeof(KeyTile<usual_size>) : sizeof(KeyTile<largest_delta_head>);
  arguments.tiles = launcher.arena().take<std::byte>(chunks * arguments.key_heads * tile_bytes);
  arguments.tables = launcher.arena().take<Tables>(chunks * arguments.heads);
  const StretchList& stretches = arguments.stretches;
  if (operation.sequences.token_slots && launch_round(launcher, arguments)) return "delta round";
  if (operation.sequences.token_slots ||
      (arguments.is_usual() && stretches.tokens - stretches.sequences <= most_extra_steps)) {
    launch_steps(launcher, arguments);
    return "delta steps";
  }
  launcher.begin_stage("delta tables");
  launch_tables(launcher, arguments);
  launcher.begin_stage("delta scan");
  launch_scan(launcher, arguments);
  launcher.begin_stage("delta norm");
  launch_gated_norm(launcher, arguments);
  return "delta chunks";
}

}  // namespace gatefuse::cuda::delta
