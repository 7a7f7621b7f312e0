// What the token kernel takes.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

inline constexpr int most_token_warps = 12;  // that multiply
inline constexpr int most_warp_spans = 3;    // in one round
inline constexpr int most_normed_spans = 2;  // the same, beside the weights of a norm
inline constexpr int most_strips = 8;
inline constexpr int most_token_sums = 32;  // strips times the warps of a team
inline constexpr int most_parcels = 16;     // a parcel is one strip of one slot
inline constexpr int most_token_kernel_tokens = 16;

// A strip is 16 rows, as two panels of 8. A block stages its weights in rounds: some strips of all its slots,
// or one strip of some slots, or some spans of one slot's strip. A team of warps multiplies a strip.
struct Rounds {
  int strips;
  int slots;
  int spans;
  int slot_reciprocal;  // parcel / slots = parcel * slot_reciprocal >> 12
  int teams;
  int team_warps;
  struct Role {
    uint8_t team;
    uint8_t member;
    uint8_t slot;
    uint8_t first_span;
  } roles[most_token_warps];
  int warp_spans;
  bool packed;  // a panel is copied in one piece, and not row by row
  int pitch;    // between rows in shared memory
  int panel_bytes;
  bool bulk;              // by the copy engine
  int parcels_under_way;  // at most, in bulk
};

struct TokenArguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows
  Rounds rounds;
  View x;            // [T, k, K]
  View norm_weight;  // optional f32, for a dense matmul that does not combine
  float eps;
  Slots slots;
  bool combines;  // out is [T, N], by the combination
  bool early;     // the weights and the routing do not come from the kernel just before
  int strip_rows;
  int first_strip;  // of this launch

  Epilogue epilogue;
  RoutingArguments routing;  // if it has logits, it takes the place of slots.ids and combination.weights
  Combination combination;
};

}  // namespace gatefuse::cuda
