// What passes between the warps of the Hopper tile kernel.
//
//   notes         one stage for each piece of work, from the planner to all but the weights' loader
//   activations   one, two or four quarters of the tile's tokens, as [octet][quarter][8 swizzled rows]
//   weights       one chunk of the warpgroups' rows, as [box][row]; they share a stage or take turns
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"
#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/schedule.cuh"
#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

// A tile times one part of some groups of rows. A tile without tokens ends the block's work.
struct Work {
  Tile tile;
  int first_group;
  int groups;
  int part;
};

struct Spans {
  int first;
  int end;

  __device__ __forceinline__ static Spans of(const HopperArguments::Plain& arguments, int part) {
    const int first = part * arguments.part_spans;
    return {first, min(first + arguments.part_spans, arguments.tiles.weights.spans)};
  }
};

struct WorkNotes {
  Work work;
  TokenNotes<HopperTile> tokens;              // whose scales land with the first stage of activations
  uint32_t sources[HopperTile::most_tokens];  // rows of the activations
};
static_assert(sizeof(WorkNotes) == HopperTile::note_bytes);

// A block's work, round by round. If the last round would leave half of the GPU idle, its items are split.
class WorkList {
 public:
  __device__ __forceinline__ explicit WorkList(const HopperArguments::Plain& arguments)
      : schedule(arguments.tiles), arguments_(arguments) {}

  __device__ __forceinline__ Work next() {
    const uint32_t left = schedule.items() - min(first_, schedule.items());
    const int split_bits = 4 * left <= gridDim.x ? 2 : 2 * left <= gridDim.x ? 1 : 0;
    const int width = HopperTile::groups >> split_bits;
    const Item item = schedule.item(first_ + (blockIdx.x >> split_bits));
    first_ += gridDim.x;
    const int row_block = static_cast<uint32_t>(item.row_block) / arguments_.parts;
    const int first_group = row_block * HopperTile::groups + blockIdx.x * width % HopperTile::groups;
    if (first_group >= arguments_.row_groups) return {};
    return {item.tile, first_group, min(width, arguments_.row_groups - first_group),
            item.row_block - row_block * arguments_.parts};
  }

  const Schedule schedule;

 private:
  const HopperArguments::Plain& arguments_;
  uint32_t first_ = 0;
};

inline constexpr int gather_threads = 64;

// Aligned formats have few boxes.
template <class Format>
__device__ __forceinline__ int group_bits_of(const Boxes& boxes) {
  return Chunk<Format>::aligned ? 0 : boxes.group_bits;
}

class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const HopperArguments::Plain& arguments, uint32_t memory)
      : arguments_(arguments), memory_(memory) {}

  // By one thread of each warp, since a warp sets up barriers one at a time.
  template <class Format>
  __device__ __forceinline__ void initialize(int warp) const {
    constexpr int warps = 4 * HopperTile::groups;
    constexpr int weight_stages = HopperTile::groups * HopperTile::most_weight_stages;
    static_assert(weight_stages + HopperTile::note_stages == HopperTile::threads / 32);
    if (warp < HopperTile::most_stages) activations().initialize(warp, gather_threads, warps);
    if (warp < weight_stages) {
      weights<Format>(0, 1).initialize(warp, 1, 4 << group_bits_of<Format>(arguments_.boxes));
    } else {
      notes().initialize(warp - weight_stages, 32, warps + gather_threads / 32);
    }
  }

  __device__ __forceinline__ Ring notes() const {
    return {memory_, memory_ + HopperTile::barrier_bytes, HopperTile::note_stages, HopperTile::note_bytes};
  }
  __device__ __forceinline__ Ring activations() const {
    return {memory_ + 16 * HopperTile::note_stages, rings(), arguments_.tiles.activation_stages,
            HopperTile::activation_bytes};
  }
  // Every `step`th stage from `first` on.
  template <class Format>
  __device__ __forceinline__ Ring weights(int first, int step) const {
    const int group_bits = group_bits_of<Format>(arguments_.boxes);
    const int bytes = HopperTile::group_rows * Chunk<Format>::pitch << group_bits;
    return {memory_ + 16 * (HopperTile::note_stages + HopperTile::most_stages + first),
            rings() + arguments_.tiles.activation_stages * HopperTile::activation_bytes + first * bytes,
            (HopperTile::groups >> group_bits) * arguments_.tiles.weight_stages, bytes, step};
  }

 private:
  __device__ __forceinline__ uint32_t rings() const {
    return round_up(memory_ + HopperTile::barrier_bytes + HopperTile::note_stages * HopperTile::note_bytes,
                    1024);
  }

  const HopperArguments::Plain& arguments_;
  uint32_t memory_;
};

}  // namespace gatefuse::cuda
