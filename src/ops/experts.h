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

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(gate, Field::packed);
    GATEFUSE_FIELD(up, Field::packed);
    GATEFUSE_FIELD(gate_bias, Field::optional);
    GATEFUSE_FIELD(up_bias, Field::optional);
    GATEFUSE_FIELD(activation);
  }
};

struct Experts {
  GateUp gate_up;            // [E, ffn, H]
  Tensor down;               // packed [E, H, ffn]
  Tensor down_bias;          // optional floats [E, H], added before the weighting
  int64_t first_expert = 0;  // the id of the banks' first expert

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
};

void check_bank(Checker& checker, const char* name, const Tensor& bank);
void check_slot_count(const Checker& checker, const char* name, int64_t tokens, int64_t top_k);
void check_slot_ids(Checker& checker, const Tensor& ids);
// x is [T, K], shared by a token's slots, or [T, k, K].
void check_slot_input(Checker& checker, const Tensor& x, const Tensor& ids, int64_t columns);

}  // namespace gatefuse
