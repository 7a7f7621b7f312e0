// Kernel arguments that describe routing and combining.
#pragma once

#include <algorithm>

#include "backends/cuda/view.h"
#include "ops/route.h"

namespace gatefuse::cuda {

// Which expert each slot takes. Without ids, a token has one slot, on expert 0.
struct Slots {
  View ids;
  int tokens = 0;
  int top_k = 1;
  int first_expert = 0;
  int experts = 1;  // in the bank
  // The last choice has no id, and takes the shared expert, whose index is `experts`. Not on the tile kernel.
  bool with_shared = false;

  GATEFUSE_INLINE bool is_shared(int choice) const { return with_shared && choice == top_k - 1; }
};

struct Choices {
  int ids[max_top_k];
  float weights[max_top_k];
};

inline constexpr int few_experts = 256;  // that a warp can rank in its registers

// A logit is the sum of its `parts`, which lie along the second axis. Several parts are f32 rows that are
// padded to whole aligned runs of four.
struct RoutingArguments {
  View logits;  // [T, parts, E]
  int parts = 1;
  View logit_bias;
  View selection_bias;
  int top_k = 0;
  bool normalize = false;
  Score score = Score::softmax;
  int groups = 1;
  int top_groups = 1;
  float scale = 1;
  View ids;                      // optional output
  View weights;                  // optional output
  bool ranks_by_logits = false;  // see rank_logits

  GATEFUSE_INLINE bool has_few_experts() const { return logits.columns <= few_experts && groups == 1; }
  size_t scratch_bytes() const {
    return (2 * static_cast<size_t>(std::max(logits.columns, few_experts)) + groups) * sizeof(float);
  }
};

// out = residual + scale (sum of weights times slots + logistic(shared_gate) shared)
struct Combination {
  View weights;      // ones, if left out
  View shared;       // optional
  View shared_gate;  // optional, [T, 1]; also of a shared slot
  View residual;     // optional
  float scale = 1;
};

// Slots of one expert that are multiplied together: entries [first, first + count) of the sorted slots.
struct alignas(16) Tile {
  int first;
  int expert;
  int count;
};

struct alignas(8) Slot {
  int token;
  int choice;
};

struct SortedSlots {
  Slot* slots = nullptr;  // null for a dense matmul
  Tile* tiles = nullptr;  // largest first
  int* tile_count = nullptr;
};

}  // namespace gatefuse::cuda
