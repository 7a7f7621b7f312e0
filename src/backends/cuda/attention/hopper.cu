// Attention with wgmma and bulk tensor copies. One block stays on each multiprocessor and takes jobs.
//
// The first warpgroup only fetches. Each of the others owns 64 queries. In a step it starts the scores of one
// tile of keys and the weighted sum of the tile before, and takes the softmax while that sum runs. They take
// turns at starting, so that one's softmax also lies under another's products. Steps run on from one job into
// the next.

#include <algorithm>

#include "backends/cuda/attention/hopper_fetch.cuh"
#include "backends/cuda/attention/output.cuh"
#include "backends/cuda/attention/products.cuh"
#include "backends/cuda/attention/stages.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::attention {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <Type type, class Tiles>
struct Consumer {
  static constexpr int keys = Tiles::keys;

  const Problem& problem;
  Tiles& tiles;
  const int warpgroup;  // among those that compute
  const int warp_row;
  Job job;
  int hidden_below;  // a tile that starts outside these has keys that some of the warp's rows do not see
  int hidden_above;
  RunningSoftmax softmax;
  float scores[keys / 2] = {};
  uint32_t weights[keys / 4];
  float sums[Tiles::size / 2] = {};

  __device__ __forceinline__ void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
  }
  __device__ __forceinline__ void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 == Tiles::warpgroups ? 1 : 2 + warpgroup)
                 : "memory");
  }

  // Unless the compiler knows that all lanes loop alike, it waits for each product as it starts it.
  __device__ __forceinline__ void take_job() {
    job = tiles.await_job();
    job.key_tiles = __shfl_sync(all_lanes, job.key_tiles, 0);
    hidden_below = visible(warp_row + 15).begin;
    hidden_above = visible(warp_row).end - keys;
  }

  __device__ __forceinline__ Span visible(int row) const {
    const int end = problem.sequences.causal ? max(min(job.first_end + row, job.end), 0) : job.end;
    return {max(end - problem.sequences.window, 0), end};
  }

  __device__ __forceinline__ void start_scoring() {
    start_scores<type, Tiles::size, Tiles::rows>(scores, tiles.q.buffer() + warpgroup * 64 * 128,
                                                 tiles.k.buffer());
  }

  __device__ __forceinline__ void weigh(int tile) {
    tiles.k.release(threadIdx.x % 32 == 0);
    if (tile + 1 == job.key_tiles) tiles.q.release(true);
    const int first_key = job.top - (tile + 1) * keys;
    if (__any_sync(all_lanes, first_key < hidden_below || first_key > hidden_above)) {
      const int row = warp_row + threadIdx.x % 32 / 4;
      hide_keys(scores, first_key, {visible(row), visible(row + 8)});
    }
    softmax.weigh(scores, problem.scale);
    pin(scores);
  }

  __device__ __forceinline__ void finish_mixing() {
    await_products<0>(sums);
    pin(weights);
    tiles.v.release(threadIdx.x % 32 == 0);
  }

  __device__ __forceinline__ void step(int tile) {
    tiles.k.await_full();
    await_turn();
    start_scoring();
    tiles.v.await_full();
    start_mixing<type>(sums, weights, tiles.v.buffer());
    pass_turn();
    await_products<1>(scores);
    weigh(tile);
    finish_mixing();
    pack_all<type>(scores, weights);
  }

  __device__ __forceinline__ void run() {
    take_job();
    if (job.key_tiles == 0) return;
    if (warpgroup + 1 == Tiles::warpgroups) pass_turn();
    tiles.k.await_full();
    start_scoring();
    await_products<0>(scores);
    weigh(0);
    pack_all<type>(scores, weights);
    do {
#pragma unroll 1
      for (int tile = 1; tile < job.key_tiles; ++tile) {
        step(tile);
        softmax.rescale(sums);
      }
      const Job ending = job;
      const RunningSoftmax ending_softmax = softmax;
      softmax = {};
      take_job();
      if (job.key_tiles != 0) {
        step(0);
      } else {
        if (warpgroup == 0) await_turn();  // which leaves no barrier half complete
        tiles.v.await_full();
        start_mixing<type>(sums, weights, tiles.v.buffer());
        finish_mixing();
      }
      store(ending, ending_softmax);
    } while (job.key_tiles != 0);
  }

  __device__ __forceinline__ void store(const Job& ended, const RunningSoftmax& ended_softmax) {
    float factors[2];
    char* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = warp_row + threadIdx.x % 32 / 4 + 8 * i;
      factors[i] = final_factor(problem, ended.head, ended_softmax.summary(i));
      rows[i] = row < ended.rows ? problem.out.at(ended.batch, ended.first_token + row, ended.head) : nullptr;
    }
    store_rows(problem, sums, factors, rows, problem.out.size);
    clear(sums);
  }
};

#endif

template <Type type, class Tiles>
__global__ __launch_bounds__(Tiles::threads,
                             1) void hopper_kernel(const __grid_constant__ HopperArguments arguments,
                                                   uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  Tiles tiles(shared);
  if (threadIdx.x == 0) {
    prefetch_map(arguments.q);
    if (!Tiles::packed) prefetch_map(arguments.k.tile);
    if (!Tiles::packed) prefetch_map(arguments.v.tile);
    tiles.initialize();
    fence_for_wgmma();
  }
  __syncthreads();
  await_previous_kernel(clock);
  // The shuffle tells the compiler that all lanes agree.
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  if (warp < 4) {
    give_up_registers<Tiles::fetching_registers>();
    fetch_tiles(arguments, tiles, warp);
  } else {
    claim_registers<Tiles::computing_registers>();
    Consumer<type, Tiles>{arguments.problem, tiles, warp / 4 - 1, 16 * (warp - 4)}.run();
  }
#endif
}

CUtensorMap map_of(const Heads& heads, int tokens, int head_count, int batches, int box_rows) {
  using Unsigned = cuuint64_t;
  return tensor_map(
      heads.data, {Unsigned(heads.size), Unsigned(tokens), Unsigned(head_count), Unsigned(batches)},
      {Unsigned(heads.token_stride), Unsigned(heads.head_stride), Unsigned(heads.batch_stride)}, box_rows);
}

// Causal jobs differ in length, and balance better when a section has many.
int section_columns(const Problem& problem, int columns) {
  const Sequences& sequences = problem.sequences;
  if (sequences.cached) return columns;
  const int64_t section_bytes = int64_t{sequences.causal ? 32 : 8} << 20;
  const int64_t fitting = std::max<int64_t>(
      section_bytes / (int64_t{2} * sequences.capacity * (problem.k.size + problem.v.size)), 1);
  const int64_t key_columns = columns / problem.group;
  return static_cast<int>(divide_up(key_columns, divide_up(key_columns, fitting))) * problem.group;
}

template <int size, bool packed>
void launch_sized(Launcher& launcher, const Pass& pass, int64_t items, int* counters) {
  using Tiles = Pipeline<size, packed>;
  const Problem& problem = pass.problem;
  const Sequences& sequences = problem.sequences;
  const int heads = problem.kv_heads * problem.group;
  const int batches = sequences.cached ? 1 : sequences.count;
  const int columns = static_cast<int>(blocks_of(int64_t{batches} * heads).x);
  HopperArguments arguments{{},        {},       {},      problem,
                            pass.list, counters, columns, section_columns(problem, columns)};
  if (launcher.launches()) {
    const PageTable& table = sequences.table;
    const auto key_maps = [&](const Heads& view) {
      const int tokens = table.data != nullptr ? 1 << table.page_bits : sequences.capacity;
      const auto boxes_of = [&](int rows) {
        return map_of(view, tokens, problem.kv_heads, table.pages, rows);
      };
      return packed ? KeyMaps{} : KeyMaps{boxes_of(Tiles::keys), boxes_of(16)};
    };
    arguments.q = map_of(problem.q, sequences.tokens, heads, batches, Tiles::rows);
    arguments.k = key_maps(problem.k);
    arguments.v = key_maps(problem.v);
  }
  const int64_t blocks = std::min<int64_t>(blocks_of(items * columns).x, launcher.gpu().multiprocessors);
  auto kernel = &hopper_kernel<Type::f16, Tiles>;
  if constexpr (!packed) {
    if (problem.k.type == Type::bf16) kernel = &hopper_kernel<Type::bf16, Tiles>;
  }
  launcher.launch(kernel, {blocks_of(blocks), Tiles::threads, Tiles::shared_bytes}, arguments);
}

template <bool packed>
auto launch_of(int size) {
  return size == 64    ? launch_sized<64, packed>
         : size == 128 ? launch_sized<128, packed>
                       : launch_sized<256, packed>;
}

}  // namespace

bool suits_bulk_copies(const Heads& heads) {
  const auto suits = [](int64_t stride) { return stride > 0 && stride < int64_t{1} << 40; };
  return heads.aligned && suits(heads.batch_stride) && suits(heads.token_stride) && suits(heads.head_stride);
}

void launch_hopper(Launcher& launcher, const Pass& pass, int64_t items, int* counters) {
  const int size = pass.problem.kernel_size();
  const auto launch = pass.problem.k.type == Type::q8_0 ? launch_of<true>(size) : launch_of<false>(size);
  launch(launcher, pass, items, counters);
}

}  // namespace gatefuse::cuda::attention
