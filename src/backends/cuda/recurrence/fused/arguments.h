// The delta rule with its convolution, norm and gate, as its kernels see it.
#pragma once

#include "backends/cuda/launcher.h"
#include "backends/cuda/view.h"

namespace gatefuse::cuda::delta {

// Models that keep to these get kernels that hold less.
inline constexpr int usual_size = usual_delta_head;
inline constexpr int usual_width = usual_convolution;

struct Arguments {
  View q, k, v, decay, decay_bias, decay_scale, strength, out;
  View taps, past, norm_weight, gate;
  View state;  // of one slot
  int64_t slot_stride;
  uint32_t* arrivals;
  StretchList stretches;
  int heads;
  int key_heads;
  bool tiled_heads;
  float eps;
  bool logistic_gate;

  GATEFUSE_INLINE bool is_usual() const {
    return q.columns <= usual_size && v.columns <= usual_size && taps.columns <= usual_width;
  }
  GATEFUSE_INLINE int group() const { return heads / key_heads; }
  GATEFUSE_INLINE int key_head(int head) const { return tiled_heads ? head % key_heads : head / group(); }
  GATEFUSE_INLINE int member(int key_head, int index) const {
    return tiled_heads ? key_head + index * key_heads : key_head * group() + index;
  }
  // Where the channels of a head start, in the convolution's order [q | k | v].
  GATEFUSE_INLINE int query_channel(int key_head) const { return key_head * q.columns; }
  GATEFUSE_INLINE int key_channel(int key_head) const { return (key_heads + key_head) * q.columns; }
  GATEFUSE_INLINE int value_channel(int head) const { return key_channel(key_heads) + head * v.columns; }

  // Starts that are out of order and slots that do not exist give wrong results, but lead nowhere outside the
  // arguments.
  GATEFUSE_INLINE int start(int sequence) const {
    if (sequence == 0) return 0;
    const auto given = static_cast<uint32_t>(stretches.starts[sequence]);
    return given < static_cast<uint32_t>(stretches.tokens) ? static_cast<int>(given) : stretches.tokens;
  }
  // Its loads do not depend on each other, since the starts are in order.
  GATEFUSE_INLINE Stretch stretch(int sequence) const {
    const int first = start(sequence);
    const int end = sequence + 1 < stretches.sequences ? start(sequence + 1) : stretches.tokens;
    const int slot = stretches.slots[sequence];
    const bool exists = slot >= 0 && slot < stretches.slot_count && end > first;
    return {first, exists ? end : first, slot,
            stretches.lengths != nullptr && stretches.lengths[sequence] <= end - first};
  }
  GATEFUSE_INLINE char* state_row(int slot, int head, int row) const {
    return state.row(head, row) + slot * slot_stride;
  }
};

// Token by token, in one launch. It takes the usual sizes.
void launch_steps(Launcher& launcher, const Arguments& arguments);
// For a few tokens of one sequence whose states are all kept. False if it does not suit the call or the GPU.
bool launch_round(Launcher& launcher, const Arguments& arguments);

}  // namespace gatefuse::cuda::delta
