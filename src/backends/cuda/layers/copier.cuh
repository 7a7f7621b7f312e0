// The warps that bring the weights into the ring. They run ahead of the workers, from stage to stage, and
// stop only for room and for the choice of experts. They take the parcels in turn, and so each has two bays.
#pragma once

#include "backends/cuda/layers/block.cuh"
#include "backends/cuda/layers/splits.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/relaxed.cuh"

namespace gatefuse::cuda::layers {

class Copier {
 public:
  __device__ __forceinline__ Copier(const Arguments& arguments, Memory& memory, int warp)
      : arguments_(arguments), memory_(memory), warp_(warp), next_parcel_(warp) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int index = 0; index < arguments_.stage_count; ++index) {
      if (warp_ == Block::copiers - 1) fetch_stage(arguments_, index + 2, memory_.stages[1]);
      const Stage& stage = memory_.stages[1][index % queued_stages];
      prefetch_regions(stage);
      if (stage.kind == Kind::product) copy_product(stage.product);
      if (stage.kind == Kind::attention) prefetch_keys(stage.attention);
      await_copies<1>();
      synchronize_copiers();
    }
  }

 private:
  static constexpr int line_bytes = 128;

  __device__ __forceinline__ void prefetch_regions(const Stage& stage) const {
    const int first = (blockIdx.x * Block::copier_threads + threadIdx.x % Block::copier_threads) * line_bytes;
#pragma unroll 1
    for (int i = 0; i < stage.region_count; ++i) {
      const Region region = stage.regions[i];
      const char* data = region.data + int64_t{max(memory_.token.state_slot, 0)} * region.slot_bytes;
#pragma unroll 1
      for (int offset = first; offset < region.bytes;
           offset += gridDim.x * Block::copier_threads * line_bytes)
        prefetch_to_l2(data + offset);
    }
  }

  // The block's first round.
  __device__ __forceinline__ void prefetch_keys(const Attention& attention) const {
    const Split split(attention, memory_.token);
    const int end = min(split.span.end, split.first + round_keys(attention));
#pragma unroll 1
    for (int key = split.span.begin + threadIdx.x % Block::copier_threads; key < end;
         key += Block::copier_threads) {
      const int64_t place = key_offset(attention, attention.table.entry(memory_.token.slot, key), key) +
                            split.kv_head * attention.head_stride;
#pragma unroll 1
      for (int offset = 0; offset < attention.head_bytes; offset += line_bytes) {
        prefetch_to_l2(attention.caches[0] + place + offset);
        prefetch_to_l2(attention.caches[1] + place + offset);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy_product(const Product& product) {
    lacks_choices_ = product.routes;
#pragma unroll 1
    for (int i = 0; i < product.matrix_count; ++i) {
      const Matrix& matrix = product.matrices[i];
      const int first_strip = matrix.strips_before.of_block(blockIdx.x);
      const int strips = matrix.strips_through.of_block(blockIdx.x) - first_strip;
      const int parcels = strips * matrix.strip_parcels.divisor;
      const int strip_units = matrix.strip_slots * matrix.spans.divisor;
#pragma unroll 1
      for (; next_parcel_ < parcels; next_parcel_ += Block::copiers) {
        const int strip = matrix.strip_parcels.quotient(next_parcel_);
        copy_parcel(matrix, product.gated, first_strip + strip,
                    next_parcel_ - strip * matrix.strip_parcels.divisor, units_ + strip * strip_units);
      }
      next_parcel_ -= parcels;
      units_ += strips * strip_units;
    }
    if (lacks_choices_) await_choices();
  }

  // Lane 8s + g has a run of bytes of side s: row g or, if the sides are packed, all rows of the parcel's
  // slot g. A run keeps its offset from a multiple of 16, which is the same in all experts.
  __device__ __forceinline__ void copy_parcel(const Matrix& matrix, bool gated, int strip_index, int part,
                                              uint32_t first_unit) {
    const Strip strip(matrix, strip_index);
    const int group = matrix.row_parcels.quotient(part);
    const int first_slot = group * matrix.parcel_slots;
    const int slots = min(matrix.parcel_slots, matrix.strip_slots - first_slot);
    const int first_span = (part - group * matrix.row_parcels.divisor) * matrix.parcel_spans;
    const int spans = min(matrix.parcel_spans, matrix.spans.divisor - first_span);
    const int skipped_units = first_slot * matrix.spans.divisor + first_span;
    const int skipped_bytes = first_span * matrix.span_bytes;

    const int lane = threadIdx.x % 32;
    const int side = lane / warp_pairs % 2;
    const int row = matrix.packed ? 0 : lane % warp_pairs;
    const int slot = lane % warp_pairs - row;
    const int side_rows = min(strip.rows - (gated ? 0 : side * warp_pairs), warp_pairs);
    const bool copies = lane < Block::strip_places && row < side_rows && slot < slots;
    const char* first_row = matrix.sides[side] + int64_t{strip.first_row} * matrix.row_stride + skipped_bytes;
    const char* from = first_row + int64_t{row} * matrix.row_stride;
    const int shift = reinterpret_cast<uintptr_t>(from) & 15;
    const int row_bytes = min(matrix.row_bytes - skipped_bytes, spans * matrix.span_bytes);
    const int bytes = copies ? (shift + (matrix.packed ? side_rows : 1) * row_bytes + 15) & ~15 : 0;
    const int all_bytes = __reduce_add_sync(all_lanes, bytes);
    const int bay = warp_ + issued_ % 2 * Block::copiers;
    const uint32_t parity = issued_ / 2 % 2;
    const uint32_t to = shared_address(&memory_) + arguments_.ring_offset + bay * arguments_.bay_bytes +
                        slot * matrix.slot_bytes + side * matrix.side_bytes + row * matrix.pitch +
                        (reinterpret_cast<uintptr_t>(first_row) & 15);
    const Parcel parcel{{to, __shfl_sync(all_lanes, to, warp_pairs)},
                        static_cast<uint16_t>(matrix.pitch),
                        static_cast<uint16_t>(matrix.slot_bytes),
                        static_cast<uint8_t>(matrix.first_input_span + skipped_units),
                        static_cast<uint8_t>(strip_index),
                        matrix.columns - first_span * span_values,
                        matrix.spans};
    const int64_t expert_stride = matrix.expert_strides[side];
    const bool is_routed = matrix.is_routed;

    await_phase(empty_barrier(memory_, bay), parity ^ 1);
    const uint32_t full = full_barrier(memory_, bay);
    if (lane == 0) {
      memory_.parcels[bay] = parcel;
      arrive_and_expect(full, all_bytes);
      arrive_for(empty_barrier(memory_, bay), empty_arrivals - slots * spans);
      store_shared_relaxed(shared_address(memory_.labels + bay),
                           Label::of(first_unit + skipped_units, slots * spans, matrix.format, parity).word);
    }
    __syncwarp();
    if (is_routed && lacks_choices_) {
      await_choices();
      lacks_choices_ = false;
    }
    if (copies) {
      const int expert = is_routed ? memory_.chosen.ids[strip.slot + first_slot + slot] : 0;
      copy_bulk(to - shift, from + expert * expert_stride - shift, bytes, full, read_once_policy());
      if (matrix.biases[side] != nullptr && first_span == 0)
        prefetch_to_l2(matrix.biases[side] + expert * matrix.rows + strip.first_row +
                       (gated ? 0 : side * warp_pairs));
    }
    __syncwarp();
    ++issued_;
  }

  const Arguments& arguments_;
  Memory& memory_;
  int warp_;
  int next_parcel_;      // of this warp, counted from the first of the matrix at hand
  uint32_t issued_ = 0;  // by this warp
  uint32_t units_ = 0;   // of the block, before that matrix
  bool lacks_choices_ = false;
};

}  // namespace gatefuse::cuda::layers
