// A counting sort of the slots by expert. Every block counts all slots and places its own share, so blocks
// need not talk. The order within an expert varies from run to run, which no result depends on.

#include "backends/cuda/matmul/hopper/arguments.h"
#include "backends/cuda/moe/slots.cuh"
#include "backends/cuda/moe/stages.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {

namespace {

struct SortArguments {
  Slots slots;
  SortedSlots out;
  int tile_tokens;
  int block_slots;
  bool has_quads;  // the ids are one aligned run of i32
};

constexpr int size_classes = 32;  // by octets of tokens

// Calls visit(index, slot, expert) for the filled slots of a range, with several loads in flight.
template <class Visit>
__device__ __forceinline__ void for_each_slot(const Slots& slots, int begin, int end, Visit visit) {
  constexpr int batch = 4;
  for (int first = begin + threadIdx.x; first < end; first += batch * blockDim.x) {
    Slot found[batch];
    int64_t ids[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const uint32_t index = first + i * blockDim.x;
      found[i] = {static_cast<int>(index / slots.top_k), static_cast<int>(index % slots.top_k)};
      ids[i] = index < end ? load_id(slots.ids.row(found[i].token), slots.ids.type, found[i].choice) : -1;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int expert = expert_in_bank(slots, ids[i]);
      if (expert >= 0) visit(first + i * blockDim.x, found[i], expert);
    }
  }
}

// Calls visit(index, expert) for the filled slots among the first `quads` fours, with far fewer instructions.
template <class Visit>
__device__ __forceinline__ void for_each_in_quads(const Slots& slots, int quads, Visit visit) {
  constexpr int batch = 4;
  for (int first = threadIdx.x; first < quads; first += batch * blockDim.x) {
    int4 ids[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int quad = first + i * blockDim.x;
      ids[i] =
          quad < quads ? __ldcg(reinterpret_cast<const int4*>(slots.ids.data) + quad) : int4{-1, -1, -1, -1};
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int four[4] = {ids[i].x, ids[i].y, ids[i].z, ids[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t expert = static_cast<uint32_t>(four[j]) - slots.first_expert;
        if (expert < slots.experts) visit(4 * (first + i * blockDim.x) + j, expert);
      }
    }
  }
}

// Tiles of about equal size cost less than full ones and a rest.
__device__ __forceinline__ int even_tile_size(int count, int most) {
  return count <= most ? round_up(count, 8) : round_up(divide_up(count, divide_up(count, most)), 16);
}

__global__ __launch_bounds__(1024) void sort_kernel(const __grid_constant__ SortArguments arguments,
                                                    uint64_t* clock) {
  extern __shared__ int counters[];
  __shared__ int warp_totals[32];
  __shared__ int class_tiles[size_classes];
  __shared__ int class_placed[size_classes];
  const Slots& slots = arguments.slots;
  int* counts = counters;
  int* cursors = counters + slots.experts;  // at first, each expert's slots before this block's share
  const int lane = threadIdx.x % 32;
  for (int i = threadIdx.x; i < 2 * slots.experts; i += blockDim.x) counters[i] = 0;
  if (threadIdx.x < size_classes) class_tiles[lane] = class_placed[lane] = 0;
  __syncthreads();
  touch_arguments(arguments);
  await_previous_kernel(clock);

  const int all = slots.tokens * slots.top_k;
  const int begin = blockIdx.x * arguments.block_slots;
  const auto count_slot = [&](int index, int expert) {
    atomicAdd((index < begin ? cursors : counts) + expert, 1);
  };
  const int quads = arguments.has_quads ? all / 4 : 0;
  for_each_in_quads(slots, quads, count_slot);
  for_each_slot(slots, 4 * quads, all, [&](int index, Slot, int expert) { count_slot(index, expert); });
  __syncthreads();

  const int share = divide_up(slots.experts, blockDim.x);
  const int first_expert = threadIdx.x * share;
  const int end_expert = min(first_expert + share, slots.experts);
  int own = 0;
  for (int expert = first_expert; expert < end_expert; ++expert) {
    const int count = counts[expert] += cursors[expert];
    own += count;
    if (count == 0) continue;
    const int size = even_tile_size(count, arguments.tile_tokens);
    atomicAdd(class_tiles + size / 8, count <= size ? 1 : divide_up(count, size));
  }
  const int through = sum_through_lane(own);
  if (lane == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();

  int offset = through - own + __reduce_add_sync(all_lanes, lane < threadIdx.x / 32 ? warp_totals[lane] : 0);
  if (blockIdx.x == 0 && threadIdx.x < 32) {
    const int tiles = __reduce_add_sync(all_lanes, class_tiles[lane]);
    if (lane == 0) *arguments.out.tile_count = tiles;
  }
  for (int expert = first_expert; expert < end_expert; offset += counts[expert++]) {
    cursors[expert] += offset;
    const int count = counts[expert];
    if (count == 0 || blockIdx.x != 0) continue;
    // Large tiles go first, so that dealing them out in turn balances the blocks.
    const int size = even_tile_size(count, arguments.tile_tokens);
    int position = atomicAdd(class_placed + size / 8, count <= size ? 1 : divide_up(count, size));
#pragma unroll
    for (int larger = 2; larger <= HopperTile::most_tokens / 8; ++larger)
      position += larger > size / 8 ? class_tiles[larger] : 0;
    for (int first = 0; first < count; first += size) {
      arguments.out.tiles[position++] = {offset + first, expert, min(size, count - first)};
    }
  }
  __syncthreads();
  for_each_slot(slots, begin, min(begin + arguments.block_slots, all), [&](int, Slot slot, int expert) {
    arguments.out.slots[atomicAdd(cursors + expert, 1)] = slot;
  });
}

// For a slot or less a thread. The weights then set the pace, so experts and tiles may come in any order.
__global__ __launch_bounds__(1024) void short_sort_kernel(const __grid_constant__ SortArguments arguments,
                                                          uint64_t* clock) {
  extern __shared__ int counters[];  // each expert's count, and then its first position
  __shared__ uint32_t placed;        // tiles in the upper half, slots in the lower
  const Slots& slots = arguments.slots;
  const Slot slot{static_cast<int>(threadIdx.x / slots.top_k), static_cast<int>(threadIdx.x % slots.top_k)};
  const char* ids = slots.ids.row(slot.token);
  if (threadIdx.x < slots.experts) counters[threadIdx.x] = 0;
  if (threadIdx.x == 0) placed = 0;
  touch_arguments(arguments);
  __syncthreads();
  await_previous_kernel(clock);

  const int expert =
      slot.token < slots.tokens ? expert_in_bank(slots, load_id(ids, slots.ids.type, slot.choice)) : -1;
  const int rank = expert >= 0 ? atomicAdd(counters + expert, 1) : 0;
  __syncthreads();
  if (const int count = threadIdx.x < slots.experts ? counters[threadIdx.x] : 0; count > 0) {
    const int size = arguments.tile_tokens;
    const uint32_t before = atomicAdd(&placed, (count <= size ? 1 : divide_up(count, size)) << 16 | count);
    const int offset = counters[threadIdx.x] = before & 0xFFFFU;
    Tile* tile = arguments.out.tiles + (before >> 16);
#pragma unroll 1
    for (int first = 0; first < count; first += size)
      *tile++ = {offset + first, static_cast<int>(threadIdx.x), min(size, count - first)};
  }
  __syncthreads();
  if (expert >= 0) arguments.out.slots[counters[expert] + rank] = slot;
  if (threadIdx.x == 0) *arguments.out.tile_count = placed >> 16;
}

}  // namespace

SortedSlots take_sorted_slots(Arena& arena, const Slots& slots) {
  const int all = slots.tokens * slots.top_k;
  return {arena.take<Slot>(all),
          arena.take<Tile>(all / GeneralTile::most_tokens + std::min(all, slots.experts)),
          arena.take<int>(1)};
}

void launch_sort(Launcher& launcher, const Slots& slots, int tile_tokens, const SortedSlots& sorted) {
  const int all = slots.tokens * slots.top_k;
  if (const int threads = round_up(std::max(all, slots.experts), 32); threads <= 1024) {
    launcher.launch(short_sort_kernel, {blocks_of(1), threads, sizeof(int) * slots.experts},
                    SortArguments{slots, sorted, tile_tokens});
    return;
  }
  const int blocks = std::min(divide_up(all, 1024), 64);
  const Grid grid{blocks_of(blocks), 1024, 2 * sizeof(int) * slots.experts};
  const View& ids = slots.ids;
  const bool has_quads = ids.type == Type::i32 && ids.strides[0] == int64_t{4} * slots.top_k &&
                         reinterpret_cast<uintptr_t>(ids.data) % 16 == 0;
  launcher.launch(sort_kernel, grid,
                  SortArguments{slots, sorted, tile_tokens, divide_up(all, blocks), has_quads});
}

}  // namespace gatefuse::cuda
