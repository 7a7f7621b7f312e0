// Several sequences end to end, each with a slot that carries its state from call to call.
#pragma once

#include "base/portable.h"
#include "ops/checker.h"

namespace gatefuse {

// The tokens of one sequence.
struct Stretch {
  int first = 0;
  int end = 0;
  int slot = -1;       // negative if the tokens give zeros
  bool fresh = false;  // the slot's state counts as zeros
};

// The arrays as kernels read them.
struct StretchList {
  const int32_t* starts = nullptr;
  const int32_t* slots = nullptr;
  const int32_t* lengths = nullptr;
  int sequences = 0;
  int tokens = 0;
  int slot_count = 0;

  // The first stretch holds the tokens before the first sequence, so that all tokens are covered.
  GATEFUSE_INLINE int size() const { return sequences + 1; }
  GATEFUSE_INLINE Stretch operator[](int index) const {
    Stretch stretch;
    for (int i = 0; i <= index; ++i) {
      const int start = i < sequences && starts[i] < tokens ? starts[i] : tokens;
      stretch.first = stretch.end;
      stretch.end = start > stretch.first ? start : stretch.first;
    }
    if (index == 0) return stretch;
    if (slots[index - 1] < slot_count) stretch.slot = slots[index - 1];
    stretch.fresh = lengths != nullptr && lengths[index - 1] <= stretch.end - stretch.first;
    return stretch;
  }
};

// Starts count as in CachedAttention. A sequence whose slot lies outside the state gives zeros, and touches
// no state. Sequences that share a slot get values that are not defined.
struct Sequences {
  Tensor starts;   // i32 [S]
  Tensor slots;    // i32 [S]
  Tensor lengths;  // optional i32 [S], with this call's tokens: a sequence with no others starts from zeros

  StretchList stretches(int64_t tokens, int64_t slot_count) const;
  void check(Checker& checker, int64_t tokens, int64_t slot_count) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(starts);
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(lengths, Field::optional);
  }
};

}  // namespace gatefuse
