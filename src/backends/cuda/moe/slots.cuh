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

// In two steps, so that several loads can be in flight.
__device__ __forceinline__ int64_t id_of(const Slots& slots, int token, int choice) {
  return slots.is_shared(choice) ? 0 : load_id(slots.ids.row(token), slots.ids.type, choice);
}
__device__ __forceinline__ int expert_for(const Slots& slots, int choice, int64_t id) {
  return slots.is_shared(choice) ? slots.experts : expert_in_bank(slots, id);
}

__device__ __forceinline__ int expert_of(const Slots& slots, int token, int choice) {
  return slots.ids.data == nullptr ? 0 : expert_for(slots, choice, id_of(slots, token, choice));
}

__device__ __forceinline__ float shared_weight(const Combination& combination, int token) {
  const View& gate = combination.shared_gate;
  return gate.data != nullptr ? logistic(load_early(gate.row(token), gate.type, 0)) : 1.0F;
}

__device__ __forceinline__ float weight_of(const Combination& combination, const Slots& slots, int token,
                                           int choice) {
  if (slots.is_shared(choice)) return shared_weight(combination, token);
  const View& weights = combination.weights;
  return weights.data != nullptr ? load_early(weights.row(token), weights.type, choice) : 1.0F;
}

}  // namespace gatefuse::cuda
