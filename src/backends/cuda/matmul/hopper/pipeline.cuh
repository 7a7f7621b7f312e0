// What passes between the warps of the Hopper tile kernel.
//
//   notes         one stage for each piece of work, from the planner to all but the weights' loader
//   activations   one, two or four quarters of the tile's tokens, as [octet][quarter][8 swizzled rows]
//   weights       one ring for each warpgroup, with one chunk of its 64 rows in a stage
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"
#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/schedule.cuh"
#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

// A tile times some groups of rows. A tile without tokens ends the block's work.
struct Work {
  Tile tile;
  int first_group;
  int groups;
};

struct WorkNotes {
  Work work;
  TokenNotes<HopperTile> tokens;
  int sources[HopperTile::most_tokens];  // rows of the activations, as [token / 32][token % 8][token / 8 % 4]
};
static_assert(sizeof(WorkNotes) == HopperTile::note_bytes);

// A block's work, round by round. If the last round would leave half of the GPU idle, its items are split.
class WorkList {
 public:
  __device__ __forceinline__ explicit WorkList(const HopperArguments& arguments)
      : schedule(arguments.tiles), row_groups_(arguments.row_groups) {}

  __device__ __forceinline__ Work next() {
    const uint32_t left = schedule.items() - min(first_, schedule.items());
    const int split_bits = 4 * left <= gridDim.x ? 2 : 2 * left <= gridDim.x ? 1 : 0;
    const int width = HopperTile::groups >> split_bits;
    const Item item = schedule.item(first_ + (blockIdx.x >> split_bits));
    first_ += gridDim.x;
    const int first_group = item.row_block * HopperTile::groups + blockIdx.x * width % HopperTile::groups;
    if (first_group >= row_groups_) return {};
    return {item.tile, first_group, min(width, row_groups_ - first_group)};
  }

  const Schedule schedule;

 private:
  int row_groups_;
  uint32_t first_ = 0;
};

inline constexpr int gather_threads = 64;

class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const HopperArguments& arguments, uint32_t memory)
      : arguments_(arguments), memory_(memory) {}

  // By the first 64 threads.
  __device__ __forceinline__ void initialize() const {
    const int ring = threadIdx.x / HopperTile::most_stages;
    const int stage = threadIdx.x % HopperTile::most_stages;
    if (ring == 0) notes().initialize(stage, 32, 4 * HopperTile::groups + gather_threads / 32);
    if (ring == 1) activations().initialize(stage, gather_threads, 4 * HopperTile::groups);
    if (ring >= 2 && ring < 2 + HopperTile::groups) weights(ring - 2).initialize(stage, 1, 4);
  }

  __device__ __forceinline__ Ring notes() const {
    return {barriers(0), memory_ + HopperTile::barrier_bytes, HopperTile::note_stages,
            HopperTile::note_bytes};
  }
  __device__ __forceinline__ Ring activations() const {
    return {barriers(1), rings(), arguments_.tiles.activation_stages, HopperTile::activation_bytes};
  }
  __device__ __forceinline__ Ring weights(int group) const {
    const int stages = arguments_.tiles.weight_stages;
    const int bytes = arguments_.boxes.count * arguments_.boxes.stride;
    return {
        barriers(2 + group),
        rings() + arguments_.tiles.activation_stages * HopperTile::activation_bytes + group * stages * bytes,
        stages, bytes};
  }

 private:
  __device__ __forceinline__ uint32_t barriers(int ring) const {
    return memory_ + ring * HopperTile::most_stages * 16;
  }
  __device__ __forceinline__ uint32_t rings() const {
    return round_up(memory_ + HopperTile::barrier_bytes + HopperTile::note_stages * HopperTile::note_bytes,
                    1024);
  }

  const HopperArguments& arguments_;
  uint32_t memory_;
};

}  // namespace gatefuse::cuda
