#pragma once

#include "ops/sequences.h"

namespace gatefuse {

inline constexpr int widest_convolution = 8;
inline constexpr int largest_dilation = 64;

// out[t, c] = the sum over j of weight[c, j] x[t - (W - 1 - j) dilation, c], within each sequence. The state
// holds the inputs before a sequence's first token, oldest first, and afterwards its last ones.
struct CausalConv {
  static constexpr const char* name = "causal_conv";
  Tensor x;       // floats [T, C]
  Tensor weight;  // floats [C, W], with W from 2 to 8
  Tensor state;   // f32 [slots, (W - 1) dilation, C]
  Sequences sequences;
  Tensor out;         // floats [T, C]
  bool silu = false;  // out = y logistic(y) of the sum y
  int32_t dilation = 1;

  int width() const { return static_cast<int>(weight.columns()); }
  int kept() const { return (width() - 1) * dilation; }
  StretchList stretches() const { return sequences.stretches(x.shape[0], state.shape[0]); }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    GATEFUSE_FIELD(weight);
    GATEFUSE_FIELD(state, Field::updated);
    sequences.fields(visit);
    GATEFUSE_FIELD(silu);
    GATEFUSE_FIELD(dilation);
    GATEFUSE_FIELD_AS(token_slots, sequences.token_slots, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
