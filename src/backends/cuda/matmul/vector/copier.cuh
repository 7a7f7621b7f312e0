// The warps of a vector block that copy the weights, and the routing that they wait for. All of them take
// part in each parcel, since a warp starts one bulk copy at a time.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/vector/shares.cuh"
#include "backends/cuda/moe/select_among_few.cuh"
#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/late_release.cuh"

namespace gatefuse::cuda {

inline constexpr int copier_threads = 32 * VectorBlock::copiers;
inline constexpr int slots_barrier = 2;

// By one warp, for the copying ones: the ids and, if they are combined, the weights of the token's slots.
__device__ __forceinline__ void choose_slots(const VectorArguments& arguments, VectorMemory& memory) {
  const RoutingArguments& routing = arguments.routing;
  const Slots& slots = arguments.slots;
#pragma unroll 1
  for (int pass = arguments.routes_early ? 1 : 0; pass < 2; ++pass) {
    const bool is_live = unforeseen(pass) == 1;
    if (is_live && !arguments.routes_early) await_and_release_if(arguments.releases_at_once());
    if (routing.logits.data != nullptr) {
      const auto* logits = reinterpret_cast<const float*>(routing.logits.data);
      select_among_few(
          routing, arguments.combines, memory.scores, memory.chosen,
          [&](int expert) { return is_live ? __ldcg(logits + expert) : 0.125F * expert; },
          [] { return 1.0F; });
      continue;
    }
#pragma unroll 1
    for (int slot = threadIdx.x % 32; is_live && slot < slots.top_k; slot += 32) {
      memory.chosen.ids[slot] = expert_of(slots, 0, slot) + slots.first_expert;
      memory.chosen.weights[slot] = weight_of(arguments.combination, slots, 0, slot);
    }
  }
  __syncwarp();
  arrive_with_some(slots_barrier, copier_threads + 32);
}

// What a slot of a matrix multiplies, and what its result counts.
struct VectorSlot {
  int expert;  // negative for an empty slot
  float weight;

  __device__ __forceinline__ static VectorSlot of(const VectorArguments& arguments,
                                                  const VectorMatrix& matrix, const Choices& chosen,
                                                  int slot) {
    if (!matrix.is_routed) return {0, shared_weight(arguments.combination, 0)};
    return {expert_in_bank(arguments.slots, chosen.ids[slot]),
            arguments.combines ? chosen.weights[slot] : 1.0F};
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

class ParcelCopier {
 public:
  __device__ __forceinline__ ParcelCopier(const VectorArguments& arguments, int warp, Ring ring)
      : arguments_(arguments), warp_(warp), ring_(ring), free_stages_(arguments.stages) {}

  // Lane 8s + g has row g of side s. A run of bytes, which is a row or a packed panel, keeps its offset from
  // a multiple of 16. `pause` is called before any parcel that has to wait for its stage.
  template <class Pause>
  __device__ __forceinline__ void copy_strip(const VectorMatrix& matrix, Strip strip, VectorSlot slot,
                                             int first_input_span, int sums, Pause pause) {
    const Staging& staging = matrix.staging;
    const Weights& weights = matrix.weights;
    const int lane = threadIdx.x % 32;
    const int side = lane / warp_pairs % 2;
    const int row = lane % warp_pairs;
    const int run_row = staging.packed ? 0 : row;
    const int rows = slot.expert < 0 ? 0 : strip.rows - (arguments_.gated ? 0 : side * warp_pairs);
    const int run_rows = row != run_row ? 0 : min(rows - row, staging.packed ? warp_pairs : 1);
    const char* from = weights.sides[side].data + slot.expert * weights.sides[side].expert_stride +
                       (strip.first_row + run_row) * weights.sides[side].stride;
    const int parcel_bytes = matrix.parcel_spans * matrix.span_bytes;
    const float weight = matrix.scales.given && slot.expert >= 0
                             ? slot.weight * matrix.scales.of(side, slot.expert)
                             : slot.weight;
    int bytes_left = static_cast<int>(weights.row_bytes);
#pragma unroll 1
    for (int span = 0; span < weights.spans; span += matrix.parcel_spans) {
      if (free_stages_-- <= 0) pause();
      const int shift = reinterpret_cast<uintptr_t>(from) & 15;
      const int bytes = run_rows > 0 ? (shift + run_rows * min(bytes_left, parcel_bytes) + 15) & ~15 : 0;
      const uint32_t to = ring_.stage() + sizeof(Parcel) + side * staging.panel_bytes + row * staging.pitch;
      ring_.await_empty();
      if (warp_ == 0) {
        auto& parcel = shared_object<Parcel>(ring_.stage());
        if (lane < 2 * warp_pairs) parcel.rows[row][side] = to + shift;
        if (lane < 2 * warp_pairs && row == 0) parcel.weights[side] = weight;
        if (lane == 0) {
          parcel.format = matrix.format;
          parcel.spans = slot.expert < 0 ? 0 : min(matrix.parcel_spans, weights.spans - span);
          parcel.values = weights.columns - span * span_values;
          parcel.first_input_span = first_input_span + span;
          parcel.strip = sums;
        }
        __syncwarp();
      }
      copy_runs(to, from - shift, bytes);
      ring_.advance();
      from += parcel_bytes;
      bytes_left -= parcel_bytes;
    }
  }

 private:
  __device__ __forceinline__ void copy_runs(uint32_t to, const char* from, int bytes) const {
    const int lane = threadIdx.x % 32;
    const bool is_own = lane / (2 * warp_pairs / VectorBlock::copiers) == warp_;
    const int all_bytes = __reduce_add_sync(all_lanes, is_own ? bytes : 0);
    if (lane == 0) arrive_and_expect(ring_.full(), all_bytes);
    __syncwarp();
    if (is_own && bytes > 0) copy_bulk(to, from, bytes, ring_.full(), read_once_policy());
    __syncwarp();
  }

  const VectorArguments& arguments_;
  int warp_;
  Ring ring_;
  int free_stages_;  // that have never been filled
};

// Routed matrices come last, so the others are under way while the token is routed. `locate` and then
// `complete` run once each, where there is nothing else to do. The second needs the slots, and waits for the
// kernel before.
template <class Locate, class Complete>
__device__ __forceinline__ void copy_parcels(const VectorArguments& arguments, int warp, Ring ring,
                                             VectorMemory& memory, Locate locate, Complete complete) {
  if (!arguments.early) await_and_release_if(arguments.releases_at_once());
  ParcelCopier copier(arguments, warp, ring);
  const bool routes = arguments.slots.ids.data != nullptr;
  bool is_due = !routes;
  const auto pause = [&] {
    if (!is_due) return;
    is_due = false;
    if (!routes) locate();
    complete();
  };
  int strips_before = 0;
#pragma unroll 1
  for (int index = 0; index < arguments.matrix_count; ++index) {
    const Share share(arguments, index);
    const VectorMatrix& matrix = share.matrix;
    if (matrix.is_routed) {
      locate();
      __syncwarp();
      synchronize_some(slots_barrier, copier_threads + 32);
      is_due = true;
    }
#pragma unroll 1
    for (int i = 0; i < share.strips() && !matrix.has_floats; ++i) {
      const Strip strip = share.strip(i);
#pragma unroll 1
      for (int slot = 0; slot < (arguments.combines ? matrix.slots : 1); ++slot) {
        copier.copy_strip(matrix, strip, VectorSlot::of(arguments, matrix, memory.chosen, strip.slot + slot),
                          matrix.first_input_span + slot * matrix.weights.spans, strips_before + i, pause);
      }
    }
    if (!arguments.combines) strips_before += share.strips();
  }
  pause();
}

#endif

}  // namespace gatefuse::cuda
