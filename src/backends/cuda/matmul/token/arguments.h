// What the token kernel takes.
#pragma once

#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

inline constexpr int most_token_warps = 12;  // that multiply
inline constexpr int most_warp_units = 2;    // in one round; more would spill registers
inline constexpr int most_strips = 8;
inline constexpr int most_token_sums = 32;  // strips times the warps of a team
inline constexpr int most_parcels = 16;     // a parcel is one strip of one slot
inline constexpr int most_token_kernel_tokens = 16;
inline constexpr int lone_gated_bytes = 165 * 1024;  // of gate and up, that a multiprocessor stages at once

// A strip is 16 rows, as two panels of 8. A block stages its weights in rounds: some strips of all its slots,
// or one strip of some slots, or some spans of one slot's strip. A team of warps multiplies a strip.
// A unit is one span of one slot. A warp takes neighbouring spans or, if a round has several slots, the same
// span of some.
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
  int warp_units;
  int slot_step;   // from one of a warp's units to the next
  int unit_bytes;  // the same in shared memory
  Staging staging;
  bool bulk;              // by the copy engine
  int parcels_under_way;  // at most
  int delay;              // nanoseconds from the block's start to its first copy
};

// For numbers below 2^31. A division would take some 30 instructions.
struct Divisor {
  uint32_t divisor;
  uint64_t reciprocal;

  static Divisor of(int divisor) {
    return {static_cast<uint32_t>(divisor), (uint64_t{1} << 63) / divisor + 1};
  }
#ifdef __CUDACC__
  __device__ __forceinline__ uint32_t quotient(uint32_t number) const {
    return __umul64hi(2 * number, reciprocal);
  }
#endif
};

// A block's shared memory, apart from the weights and the sums.
struct TokenMemory {
  uint64_t landed[most_parcels];
  Choices routed;
  Choices chosen;
  float squares[most_token_warps];  // of x, by the members of the first team
};

struct TokenArguments {
  Weights weights;  // a side is a panel: 8 neighbouring rows
  Rounds rounds;
  View x;            // [T, k, K]
  View norm_weight;  // optional f32, for a dense matmul that does not combine
  float eps;
  Slots slots;
  bool combines;   // out is [T, N], by the combination
  bool early;      // the weights and the routing do not come from the kernel just before
  bool rehearses;  // see `unforeseen`
  bool rehearses_routing;
  int sums_offset;       // in shared memory: [strip][member][row]; at first, the scores of the experts
  int unwritten_offset;  // of a span's worth of shared memory that a rehearsal may read
  int strip_rows;
  Divisor choices;      // of a token, that blocks of their own take
  Divisor all_choices;  // of all tokens

  Epilogue epilogue;
  RoutingArguments routing;  // if it has logits, it takes the place of slots.ids and combination.weights
  Combination combination;
};

}  // namespace gatefuse::cuda
