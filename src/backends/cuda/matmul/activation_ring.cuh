// The tile kernel's pipeline of activations, from its producer warps to its consumer warps.
//
// A stage holds one, two or four quarters of a tile's tokens, as many as fit, each as swizzled rows of 128
// bytes. After an item's last span comes one stage with what the epilogue needs to know of each token.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/tile_scheduler.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace gatefuse::cuda {

template <class Shape>
struct TokenNotes {
  int64_t offsets[Shape::most_tokens];  // of the output rows
  float scales[Shape::most_tokens];
};

// One thread's position in the ring. The barriers lie before the stages.
template <class Shape>
class ActivationRing {
 public:
  static constexpr int stage_bytes = Shape::most_tokens * quarter_bytes;
  static constexpr int barrier_bytes = 2 * most_activation_stages * 8;

  __device__ __forceinline__ ActivationRing(uint32_t memory, int stages) : memory_(memory), stages_(stages) {}

  // By one thread.
  __device__ __forceinline__ void initialize() const {
    for (int stage = 0; stage < stages_; ++stage) {
      initialize_barrier(memory_ - barrier_bytes + 16 * stage, producer_threads);
      initialize_barrier(memory_ - barrier_bytes + 16 * stage + 8, consumer_warps());
    }
  }

  // One less than the quarters in a stage.
  __device__ __forceinline__ static int quarter_mask(int octets) {
    return 32 * octets <= Shape::most_tokens ? 3 : 16 * octets <= Shape::most_tokens ? 1 : 0;
  }

  __device__ __forceinline__ uint32_t stage() const { return memory_ + stage_ * stage_bytes; }
  __device__ __forceinline__ TokenNotes<Shape>& notes() const {
    return *static_cast<TokenNotes<Shape>*>(__cvta_shared_to_generic(stage()));
  }

  __device__ __forceinline__ void await_empty() const { await_phase(full() + 8, parity_ ^ 1); }
  __device__ __forceinline__ void publish_copies() {
    arrive_after_copies(full());
    advance();
  }
  __device__ __forceinline__ void publish_stores() {
    arrive(full());
    advance();
  }

  __device__ __forceinline__ void await_full() const { await_phase(full(), parity_); }
  __device__ __forceinline__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(full() + 8);
    advance();
  }

 private:
  __device__ __forceinline__ uint32_t full() const { return memory_ - barrier_bytes + 16 * stage_; }
  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  uint32_t memory_;
  int stages_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// Thread (r, p) = (thread / 8, thread % 8) copies piece p of tokens r, r + 16 and so on, and looks up
// token r + 16p for its seven neighbours.
template <class Shape>
__device__ __forceinline__ void produce_activations(const TileArguments& arguments,
                                                    ActivationRing<Shape> ring) {
  const TileScheduler scheduler(arguments);
  const Activations& x = arguments.x;
  const int row = threadIdx.x / 8;
  const int piece = threadIdx.x % 8;
  const int own = row + 16 * piece;
  const auto look_up = [&](Tile tile) {
    if (own >= tile.count) return Slot{};
    if (arguments.sorted.slots == nullptr) return Slot{tile.first + own, 0};
    return arguments.sorted.slots[tile.first + own];
  };

  uint32_t index = blockIdx.x;
  Tile tile = scheduler.item(index).tile;
  Slot slot = look_up(tile);
  while (tile.count != 0) {
    const int count = tile.count;
    const int octets = divide_up(count, 8);
    const int mask = ring.quarter_mask(octets);
    const int source = x.per_slot ? slot.token * arguments.top_k + slot.choice : slot.token;
    const float scale = x.scales[source];
    tile = scheduler.item(index += gridDim.x).tile;

    for (int quarter = 0; quarter < 4 * arguments.weights.spans; ++quarter) {
      if ((quarter & mask) == 0) ring.await_empty();
      const uint32_t to =
          ring.stage() + ((quarter & mask) * 8 * octets + row) * quarter_bytes + (piece ^ row % 8) * 16;
      const uint16_t* from = x.values + quarter * 64 + piece * 8;
#pragma unroll
      for (int pass = 0; pass < Shape::most_tokens / 16; ++pass) {
        if (16 * pass >= count) break;
        const int64_t source_row = __shfl_sync(all_lanes, source, pass, 8);
        if (row + 16 * pass < count)
          copy_16_async(to + 16 * pass * quarter_bytes, from + source_row * x.row_values);
      }
      if ((quarter & mask) == mask) ring.publish_copies();
    }

    const View& out = arguments.epilogue.out;
    const int64_t offset = slot.token * out.strides[0] + slot.choice * out.strides[1];
    slot = look_up(tile);
    ring.await_empty();
    if (own < Shape::most_tokens) {
      ring.notes().offsets[own] = offset;
      ring.notes().scales[own] = scale;
    }
    ring.publish_stores();
  }
  commit_copies();
  await_copies<0>();
}

}  // namespace gatefuse::cuda
