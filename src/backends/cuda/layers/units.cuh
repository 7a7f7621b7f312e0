// The workers' products. They take the block's units in turn, through all stages, and know of the weights
// only what the bays say.
#pragma once

#include "backends/cuda/layers/inputs.cuh"
#include "formats/list.h"

namespace gatefuse::cuda::layers {

// Where a unit lies: its bay's label, with the bay and the unit's index in the place of the first unit.
struct Unit {
  Label label;

  __device__ __forceinline__ int bay() const { return label.word >> 12 & 15; }
  __device__ __forceinline__ int index() const { return label.word >> 16; }

  __device__ __forceinline__ bool is_known() const { return label.word != 0; }

  // A lane looks at one bay.
  __device__ __forceinline__ static Unit look_for(uint32_t number) {
    const uint32_t bay = threadIdx.x % Block::bays;
    const Label label{load_shared_relaxed(shared_address(block_memory().labels + bay))};
    const uint32_t index = label.index_of(number);
    return {{__reduce_max_sync(all_lanes,
                               index < label.units() ? index << 16 | bay << 12 | (label.word & 0xFFF) : 0)}};
  }

  __device__ __forceinline__ static Unit find(uint32_t number) {
#pragma unroll 1
    while (true) {
      if (const Unit unit = look_for(number); unit.is_known()) return unit;
      __nanosleep(100);  // its bytes are further off than that
    }
  }
};

// The addresses in shared memory of a product's input.
struct Operands {
  uint32_t spans;
  uint32_t floats;
};

// A share of the sums of the lane's two rows. A row of floats is multiplied in f32.
template <class Format>
__device__ __forceinline__ float2 multiply_unit(const Parcel& parcel, int index, Operands operands) {
  const int lane = threadIdx.x % 32;
  const int slot = parcel.spans.quotient(index);
  const int span = index - slot * parcel.spans.divisor;
  const int values = parcel.values - span * span_values;
  const int input_span = parcel.first_input_span + index;
  const uint32_t skipped = slot * parcel.slot_bytes + span * Chunk<Format>::per_span * Chunk<Format>::bytes;
  if constexpr (Format::quantized) {
    const uint32_t row = skipped + lane / 4 * parcel.pitch;
    return load_span<Format>(shared_object<StagedSpan>(operands.spans + input_span * sizeof(StagedSpan)))
        .multiply({parcel.sides[0] + row, parcel.sides[1] + row}, values);
  } else {
    const auto* row = &shared_object<typename Format::Bits>(fresh(parcel.sides[0] + skipped));
    const float* x = &shared_object<float>(operands.floats) + input_span * span_values;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < span_values; i += 32)
      sum = fmaf(lane + i < values ? Format::to_float(row[lane + i]) : 0.0F, x[lane + i], sum);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
    return {sum, 0};
  }
}

struct Progress {
  uint32_t number;  // of the worker's next unit
  Unit unit;        // which that is, if it comes before the end
};

// Multiplies while the format stays. If it were inlined, what each format computes of the lane alone would
// take registers throughout the kernel.
template <class Format>
__device__ __noinline__ Progress multiply_run(Progress progress, uint32_t end, Operands operands) {
  const Memory& memory = block_memory();
  const int lane = threadIdx.x % 32;
  float* sums = block_sums() + (lane % 2 * warp_pairs + lane / 4) * Block::place_sums + threadIdx.x / 32;
  auto [number, unit] = progress;
#pragma unroll 1
  do {
    await_phase(full_barrier(memory, unit.bay()), unit.label.parity());
    const Parcel parcel = memory.parcels[unit.bay()];
    float& kept = sums[parcel.strip * Block::strip_sums];
    const float before = kept;
    const float2 total = multiply_unit<Format>(parcel, unit.index(), operands);
    // Even lanes keep the first side and odd lanes the second.
    const bool is_even = lane % 2 == 0;
    float sum = (is_even ? total.x : total.y) + __shfl_xor_sync(all_lanes, is_even ? total.y : total.x, 1);
    sum += __shfl_xor_sync(all_lanes, sum, 2);
    if (lane % 4 < 2) kept = before + sum;
    arrive_if(lane == 0, empty_barrier(memory, unit.bay()));
    if ((number += Block::workers) >= end) break;
    unit = Unit::find(number);
  } while (unit.label.format() == Format::type);
  return {number, unit};
}

class Units {
 public:
  __device__ __forceinline__ explicit Units(int warp) : progress_{static_cast<uint32_t>(warp)} {}

  // Looks for the worker's first among the block's next `count`. It must not wait, since that one's bay may
  // be taken by units that need the input.
  __device__ __forceinline__ void begin(int count) {
    end_ += count;
    progress_.unit = Unit::look_for(progress_.number);
  }

  __device__ __forceinline__ void multiply(const Worker& worker, const Input& input) {
    const Operands operands{shared_address(worker.scratch<StagedSpan>()),
                            shared_address(kept_floats(worker, input))};
    if (progress_.number < end_ && !progress_.unit.is_known()) progress_.unit = Unit::find(progress_.number);
#pragma unroll 1
    while (progress_.number < end_) {
      switch (progress_.unit.label.format()) {
#define GATEFUSE_CASE(Format)                                             \
  case formats::Format::type:                                             \
    static_assert(static_cast<int>(formats::Format::type) < 64);          \
    progress_ = multiply_run<formats::Format>(progress_, end_, operands); \
    break;
        GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_CASE)
#undef GATEFUSE_CASE
        default:
          __builtin_unreachable();
      }
    }
  }

 private:
  Progress progress_;
  uint32_t end_ = 0;  // of all stages so far
};

}  // namespace gatefuse::cuda::layers
