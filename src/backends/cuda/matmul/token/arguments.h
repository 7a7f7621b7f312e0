// What the token kernel takes.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

#ifndef TW
#define TW 16
#endif
inline constexpr int most_token_warps = TW;
inline constexpr int most_warp_spans = 3;  // in one round
inline constexpr int most_token_kernel_tokens = 16;

// A block stages its weights in rounds: the whole rows of some slots, or some spans of one slot's. Each slot
// has two panels of 8 rows.
struct Rounds {
  int slots;
  int spans;
  int warp_spans;  // neighbouring spans of one slot that a warp multiplies
  int slot_warps;
  int warp_reciprocal;  // warp / slot_warps = warp * warp_reciprocal >> 8
  bool packed;          // a panel is copied in one piece, and not row by row
  int pitch;            // between rows in shared memory
  int panel_bytes;
  bool bulk;  // by the copy engine
  bool read_once;
};

struct TokenArguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows
  Epilogue epilogue;
  Rounds rounds;
  View x;  // [T, k, K]
  Slots slots;
  RoutingArguments routing;  // if it has logits, it takes the place of slots.ids and combination.weights
  bool combines;             // out is [T, N], by the combination
  Combination combination;
  bool early;     // the weights and the routing do not come from the kernel just before
  int first_row;  // of this launch
  int stamp;
};

}  // namespace gatefuse::cuda
