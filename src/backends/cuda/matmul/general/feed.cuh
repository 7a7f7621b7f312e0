// Keeps a block of the general tile kernel supplied, across the ends of its items. All threads take part.
#pragma once

#include "backends/cuda/matmul/general/weight_stage.cuh"
#include "backends/cuda/matmul/schedule.cuh"
#include "backends/cuda/matmul/tile_epilogue.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "formats/plain_block.h"

namespace gatefuse::cuda {

// What the threads must know of an item.
template <class Products>
struct alignas(16) ItemNotes {
  TokenNotes<Products> tokens;
  uint32_t rows[Products::most_tokens];  // of the activations
  int count;                             // 0 after the last item
  int expert;
  int first_pair;
};

// `Products` says how the tokens lie in their stages.
template <class Format, class Products>
class Feed {
  using Notes = ItemNotes<Products>;
  static constexpr int stage_bytes = Products::memory.stage_bytes();
  static constexpr int weights_offset = Products::memory.weights_offset();
  static_assert(sizeof(Notes) == Products::memory.note_bytes());

 public:
  __device__ __forceinline__ Feed(const TileArguments& arguments, char* memory, uint64_t* clock)
      : arguments_(arguments),
        schedule_(arguments),
        notes_(reinterpret_cast<Notes*>(memory + 2 * stage_bytes)),
        stages_(shared_address(memory)),
        weights_(arguments.weights, stages_ + weights_offset) {
    const Item first = schedule_.item(blockIdx.x);
    coming_ = schedule_.item(index_);
    const Slot first_slot = schedule_.slot(first.tile, threadIdx.x);
    look_ahead();
    weights_.seek(first.tile.expert, first_pair(first) + warp_offset());
    weights_.begin_load();
    refill<1>(0);
    if (arguments.early) await_previous_kernel(clock);
    note(notes_[0], first, first_slot);
    __syncthreads();
    copy_half(notes_[0], 0, 0);
  }

  __device__ __forceinline__ const Notes& item() const { return notes_[own_notes_]; }
  __device__ __forceinline__ int warp_pair() const { return item().first_pair + warp_offset(); }
  __device__ __forceinline__ uint2 rows(int strip) const { return weights_.rows(strip); }
  __device__ __forceinline__ uint32_t stage(int half) const { return stages_ + half * stage_bytes; }

  // An item's tile, its slots and their scales depend on each other, so each load gets a long start.
  __device__ __forceinline__ void begin_item() {
    note(notes_[next_notes()], coming_, slot_);
    coming_ = schedule_.item(index_ += gridDim.x);
    spans_left_ = arguments_.weights.spans;
  }
  // Returns whether the item has more.
  __device__ __forceinline__ bool end_span() { return --spans_left_ != 0; }
  __device__ __forceinline__ void look_ahead() { slot_ = schedule_.slot(coming_.tile, threadIdx.x); }
  __device__ __forceinline__ void end_item() { own_notes_ = next_notes(); }

  // Before each half of a span. It does not wait for a refill that has steps to go.
  __device__ __forceinline__ void meet() const {
    await_copies<0>();
    __syncthreads();
  }

  // Those that follow this half of the span.
  __device__ __forceinline__ void copy_tokens(int half) const {
    const bool moves_on = half == 1 && spans_left_ == 1;
    copy_half(notes_[moves_on ? next_notes() : own_notes_],
              moves_on ? 0 : arguments_.weights.spans - spans_left_ + half, 1 - half);
  }

  // Once the warp has read its weights.
  __device__ __forceinline__ void begin_refill(bool ends_span = true) {
    __syncwarp();
    if (ends_span && spans_left_ == 1) {
      const Notes& next = notes_[next_notes()];
      weights_.seek(next.expert, next.first_pair + warp_offset());
    } else {
      weights_.advance();
    }
    weights_.begin_load();
  }

  // One of so many steps. Any other number does nothing.
  template <int steps>
  __device__ __forceinline__ void refill(int step) const {
    constexpr int parts = decltype(weights_)::parts;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (part * steps / parts == step) weights_.load_part(part);
    }
    if (step == steps - 1) commit_copies();
  }

 private:
  __device__ __forceinline__ int next_notes() const {
    return own_notes_ + 1 == GeneralMemory::notes ? 0 : own_notes_ + 1;
  }
  __device__ __forceinline__ static int warp_offset() { return threadIdx.x / 32 * GeneralTile::pairs; }
  __device__ __forceinline__ int first_pair(const Item& of) const {
    if (of.tile.count == 0) return arguments_.weights.sides[0].rows;
    return of.row_block * (blockDim.x / 32) * GeneralTile::pairs;
  }

  // A block has a thread for each token.
  __device__ __forceinline__ void note(Notes& notes, const Item& of, Slot slot) const {
    if (threadIdx.x >= Products::most_tokens) return;
    const int row = schedule_.activation_row(slot);
    notes.rows[threadIdx.x] = row;
    notes.tokens.offsets[threadIdx.x] = schedule_.output_offset(slot);
    copy_4_async(shared_address(notes.tokens.scales + threadIdx.x), arguments_.x.scales + row);
    if (threadIdx.x != 0) return;
    notes.count = of.tile.count;
    notes.expert = of.tile.expert;
    notes.first_pair = first_pair(of);
  }

  // Half a warp copies four tokens. Those past the end of the tile are some other token.
  __device__ __forceinline__ void copy_half(const Notes& notes, int span, int half) const {
    const Activations& x = arguments_.x;
    const uint32_t piece = threadIdx.x % 16;
    const char* from = reinterpret_cast<const char*>(x.values) + Products::source(span, half, piece);
    const int count = piece < Products::token_pieces ? notes.count : 0;
    const auto copy_four = [&](uint32_t first) {
      const auto rows = bit_cast<formats::WordCodes>(*reinterpret_cast<const uint4*>(notes.rows + first));
      const uint32_t place = Products::place(first, piece);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        stream_16_async_if(first < count, stage(half) + Products::later_place(place, i),
                           from + uint64_t{rows.words[i]} * (2U * x.row_values));
      }
    };
    const uint32_t own = threadIdx.x / 16 * 4;
    if (count > blockDim.x / 4) {
#pragma unroll 1
      for (uint32_t first = own + blockDim.x / 4; first < count; first += blockDim.x / 4) copy_four(first);
    }
    copy_four(own);
    commit_copies();
  }

  const TileArguments& arguments_;
  Schedule schedule_;
  Notes* notes_;
  uint32_t stages_;
  WeightStage<Format, Products::pairs_are_adjacent> weights_;
  uint32_t index_ = blockIdx.x + gridDim.x;
  Item coming_;  // the first item without notes
  Slot slot_;    // of its token that this thread notes
  int own_notes_ = 0;
  int spans_left_ = 0;
};

}  // namespace gatefuse::cuda
