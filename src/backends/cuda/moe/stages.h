// The small kernels around the matmuls. Each function queues one.
#pragma once

#include <span>

#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/arguments.h"
#include "ops/moe_layer.h"

namespace gatefuse::cuda {

// The input of a layer: x, or rms(x) times a weight.
struct NormedInput {
  View x;
  View norm_weight;  // optional
  float eps = 0;
};

// For a few tokens: the f32 logits [T, E], the shared expert's logit [T, 1] if it has a router, and the
// normed input [T, H] if there is a norm.
struct TokenRouterArguments {
  NormedInput input;
  View router;
  View bias;  // optional
  View shared_router;
  View logits;
  View shared_logit;
  View normed;
  bool rehearses = false;  // see `unforeseen`; it also lets the next kernel start early
};
void launch_token_router(Launcher& launcher, const TokenRouterArguments& arguments, int tokens);

// For many: the logits as f32 parts [T, parts, E], still to be divided by the input's rms.
inline constexpr int router_part_values = 256;
struct TileRouterArguments {
  NormedInput input;
  View router;
  View parts;
  int tokens;
};
void launch_tile_router(Launcher& launcher, const TileRouterArguments& arguments, bool batch_invariant);

void launch_route(Launcher& launcher, const RoutingArguments& routing, int tokens);

// Makes the tile kernel's activations. While it has a token in hand it can also route it, from logits that
// still lack the norm's divisor, and compute the shared expert's logit.
struct PrepareArguments {
  NormedInput input;  // [T, choices, K]
  int choices = 1;
  Activations out;
  RoutingArguments routing;  // optional
  View shared_router;        // optional
  View shared_logit;
  bool releases_early = false;  // see release_next_kernel
};
void launch_prepare(Launcher& launcher, const PrepareArguments& arguments, int tokens);

// Groups the filled slots by expert, and cuts the groups into tiles of at most `tile_tokens`.
void launch_sort(Launcher& launcher, const Slots& slots, int tile_tokens, const SortedSlots& sorted);
SortedSlots take_sorted_slots(Arena& arena, const Slots& slots);

// `values` is [T, k, H]. Slots that `slots` marks as empty add nothing.
struct CombineArguments {
  View values;
  Slots slots;
  Combination combination;
  View out;
  // See `unforeseen`. Before it waits, it also reads the ids and the weights, and lets the next kernel start.
  bool rehearses = false;
};
void launch_combine(Launcher& launcher, const CombineArguments& arguments);

// Finishes up to four matmuls of the launch before, over the same slots, whose rows were cut into parts.
// Empty slots are left as they were.
struct SumPartsArguments {
  View sums;  // f32 [T, k, parts * sides * N], with N rounded up to 4
  int parts;
  Slots slots;
  NormedInput input;  // with a norm, the sums are still to be divided by its rms
  Epilogue epilogue;
  View residual;  // optional
  float scale;
};
void launch_sum_parts(Launcher& launcher, std::span<const SumPartsArguments> matmuls);

// Writes zeros to the empty slots of `out` [T, k, N] and, if there is a gate, the activation to the others.
struct FinishSlotsArguments {
  Slots slots;
  View gate;  // optional
  View up;
  Activation activation;
  View out;
};
void launch_finish_slots(Launcher& launcher, const FinishSlotsArguments& arguments);

}  // namespace gatefuse::cuda
