#pragma once

#include "ops/activation.h"
#include "ops/checker.h"

namespace gatefuse {

// A slot is one (token, choice) pair. An id outside the bank makes it empty: it reads nothing, gets no
// bias and gives exact zeros.

struct GateUp {
  Tensor gate;       // packed [E, N, K]
  Tensor up;         // the same shape, in any format; both may be views into one merged bank
  Tensor gate_bias;  // optional floats [E, N]
  Tensor up_bias;    // optional floats [E, N]
  Activation activation;
  // Optional f32 [E]: a factor on all of an expert's weights, as NVFP4 and F8_E4M3 come with.
  Tensor gate_scale;
  Tensor up_scale;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(gate, Field::packed);
    GATEFUSE_FIELD(up, Field::packed);
    GATEFUSE_FIELD(gate_bias, Field::optional);
    GATEFUSE_FIELD(up_bias, Field::optional);
    GATEFUSE_FIELD(activation);
  }
  // Apart, since an operator lists them after its other tensors.
  template <class Visit>
  constexpr void scale_fields(Visit& visit) {
    GATEFUSE_FIELD(gate_scale, Field::optional);
    GATEFUSE_FIELD(up_scale, Field::optional);
  }
};

struct Experts {
  GateUp gate_up;            // [E, ffn, H]
  Tensor down;               // packed [E, H, ffn]
  Tensor down_bias;          // optional floats [E, H], added before the weighting
  int64_t first_expert = 0;  // the id of the banks' first expert
  Tensor down_scale;         // optional f32 [E]

  int64_t count() const { return down.shape[0]; }
  int64_t hidden_size() const { return down.shape[1]; }
  int64_t ffn_size() const { return down.shape[2]; }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    gate_up.fields(visit);
    GATEFUSE_FIELD(down, Field::packed);
    GATEFUSE_FIELD(down_bias, Field::optional);
    GATEFUSE_FIELD(first_expert);
  }
  template <class Visit>
  constexpr void scale_fields(Visit& visit) {
    gate_up.scale_fields(visit);
    GATEFUSE_FIELD(down_scale, Field::optional);
  }
};

void check_bank(Checker& checker, const char* name, const Tensor& bank);
void check_slot_count(const Checker& checker, const char* name, int64_t tokens, int64_t top_k);
void check_slot_ids(Checker& checker, const Tensor& ids);
// x is [T, K], shared by a token's slots, or [T, k, K].
void check_slot_input(Checker& checker, const Tensor& x, const Tensor& ids, int64_t columns);

}  // namespace gatefuse
