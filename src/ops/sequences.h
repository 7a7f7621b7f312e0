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
  const int32_t* token_slots = nullptr;

  // The first of a stretch's tokens after which the state is stored, and where it goes.
  GATEFUSE_INLINE int first_stored(const Stretch& stretch) const {
    return token_slots != nullptr ? stretch.first : stretch.end - 1;
  }
  GATEFUSE_INLINE int slot_after(const Stretch& stretch, int token) const {
    const int slot = token_slots != nullptr ? token_slots[token] : -1;
    return slot >= 0 && slot < slot_count ? slot : stretch.slot;
  }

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
  // Optional i32 [T]: the state after each token goes to this slot, so that tokens can be taken back. One
  // outside the state stands for the sequence's own, which only its last token may name. No other may be
  // named twice.
  Tensor token_slots;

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
