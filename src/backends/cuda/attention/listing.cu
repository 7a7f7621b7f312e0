// Lists the items of a pass, for launches whose blocks would take too long to find their own.

#include "backends/cuda/attention/items.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::attention {

namespace {

constexpr int threads = 512;

struct Scan {
  int before;  // this thread
  int total;
};

// Over values that are not negative, and `carried` from the rounds before.
template <class Combine>
__device__ __forceinline__ Scan scan_block(int value, int carried, Combine combine) {
  __shared__ int of_warps[threads / 32];
  const int lane = threadIdx.x % 32;
  const int through = scan_lanes(value, combine);
  __syncthreads();
  if (lane == 31) of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  const int warps_before = scan_lanes(lane == 0 ? carried : of_warps[(lane - 1) % (threads / 32)], combine);
  const int lanes_before = __shfl_up_sync(all_lanes, through, 1);
  return {combine(__shfl_sync(all_lanes, warps_before, threadIdx.x / 32), lane == 0 ? 0 : lanes_before),
          __shfl_sync(all_lanes, warps_before, threads / 32)};
}

// As read_sequences, with one for each thread.
__device__ __forceinline__ Item read_round(const Sequences& sequences, int first, int& reached) {
  if (!sequences.cached)
    return threadIdx.x == 0 ? Item{0, 0, 0, sequences.tokens, sequences.capacity} : Item{};
  const auto [stated_end, slot, keys] = read_sequence(sequences, first + threadIdx.x);
  const int end = min(max(stated_end, 0), sequences.tokens);
  const Scan ends = scan_block(end, reached, [](int a, int b) { return max(a, b); });
  reached = ends.total;
  return checked_item(sequences, ends.before, max(end, ends.before), slot, keys);
}

struct ListingArguments {
  Pass pass;
  int items;
  int* counters;
};

// There is one block, and a thread writes the items of one sequence in each round.
__global__ __launch_bounds__(threads) void listing_kernel(const __grid_constant__ ListingArguments arguments,
                                                          uint64_t* clock) {
  const Pass& pass = arguments.pass;
  const Sequences& sequences = pass.problem.sequences;
  // The kernels that take a list read nothing before they wait.
  sequences.settled ? release_next_kernel() : await_previous_kernel(clock);
  int first_reached = 0;
  const Item first_round = read_round(sequences, -1, first_reached);
  float cost = Load::of(pass, first_round).cost();
  for (int first = threads - 1, reached = first_reached; first < sequences.count; first += threads)
    cost += Load::of(pass, read_round(sequences, first, reached)).cost();
  const float total_cost = block_sums_and_peak({cost, 0, 0}, threads).x;

  const auto add = [](int a, int b) { return a + b; };
  Scan items{};
  Scan partials{};
  for (int first = -1, reached = first_reached; first < sequences.count; first += threads) {
    const Item own = first < 0 ? first_round : read_round(sequences, first, reached);
    const Load load = Load::of(pass, own);
    const int splits = load.splits(pass.partition, total_cost);
    const int count = load.tiles * splits;
    items = scan_block(count, items.total, add);
    partials = scan_block(splits > 1 || pass.partition.fixed_splits ? count : 0, partials.total, add);
    if (first < 0 && sequences.settled) await_previous_kernel(clock);
    for (int index = 0; index < min(count, arguments.items - items.before); ++index) {
      const Item item = item_within(own, index, load.tiles, splits, partials.before);
      pass.list[items.before + index] = item;
      if (pass.split_list != nullptr && splits > 1) pass.split_list[partials.before + index] = item;
    }
  }
  const auto clear = [](Item* list, int begin, int end) {
    for (int index = begin + threadIdx.x; index < end; index += threads) list[index] = {};
  };
  clear(pass.list, items.total, arguments.items);
  if (pass.split_list != nullptr) clear(pass.split_list, partials.total, pass.partition.target);
  if (threadIdx.x == 0 && arguments.counters != nullptr) {
    arguments.counters[0] = 0;
    arguments.counters[1] = items.total;
  }
}

}  // namespace

void launch_listing(Launcher& launcher, const Pass& pass, int64_t items, int* counters) {
  launcher.launch(listing_kernel, {blocks_of(1), threads}, {pass, static_cast<int>(items), counters});
}

}  // namespace gatefuse::cuda::attention
