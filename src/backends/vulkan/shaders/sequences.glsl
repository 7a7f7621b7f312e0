// The stretches of ops/sequences.h.

struct Stretch {
  uint first;
  uint end;
  uint slot;
  bool has_state;
  bool fresh;
};

Stretch stretch_of(Stretches list, uint index) {
  Stretch stretch = Stretch(0, 0, 0, false, false);
  for (uint i = 0; i <= index; ++i) {
    const int start = i < list.sequences ? int(InputWords(list.starts).at[i]) : int(list.tokens);
    stretch.first = stretch.end;
    stretch.end = uint(clamp(start, int(stretch.first), int(list.tokens)));
  }
  if (index == 0) return stretch;
  stretch.slot = InputWords(list.slots).at[index - 1];
  stretch.has_state = stretch.slot < list.slot_count;
  if (given(list.lengths)) stretch.fresh = int(InputWords(list.lengths).at[index - 1]) <= int(stretch.end - stretch.first);
  return stretch;
}

// Where the state after this token goes.
uint slot_after(Stretches list, Stretch stretch, uint token) {
  const uint slot = word_or(~0u, list.token_slots, token, list.slots);
  return slot < list.slot_count ? slot : stretch.slot;
}
