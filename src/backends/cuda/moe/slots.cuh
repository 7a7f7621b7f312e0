#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/moe/arguments.h"

namespace gatefuse::cuda {

// The expert's index in the bank, or -1 for an empty slot.
__device__ __forceinline__ int expert_in_bank(const Slots& slots, int64_t id) {
  return id >= slots.first_expert && id < slots.first_expert + slots.experts
             ? static_cast<int>(id) - slots.first_expert
             : -1;
}

__device__ __forceinline__ int expert_of(const Slots& slots, int token, int choice) {
  if (slots.ids.data == nullptr) return 0;
  return expert_in_bank(slots, load_id(slots.ids.row(token), slots.ids.type, choice));
}

__device__ __forceinline__ float shared_weight(const Combination& combination, int token) {
  const View& gate = combination.shared_gate;
  return gate.data != nullptr ? logistic(load(gate.row(token), gate.type, 0)) : 1.0F;
}

}  // namespace gatefuse::cuda
