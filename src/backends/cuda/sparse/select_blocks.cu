// One kernel scores the blocks for runs of up to 16 neighbouring tokens of a sequence. Another finds each
// token's cut by the bytes of its scores, and lists the blocks that pass it.

#include <algorithm>

#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/sparse/tiles.cuh"

namespace gatefuse::cuda {

namespace {

using namespace sparse;

constexpr int64_t most_scores = int64_t{1} << 25;
constexpr int choice_threads = 512;

// Of one turn.
struct SelectionArguments {
  View q, blocks;
  Cache keys;
  PageTable table;
  QueryList queries;
  float* scores;
  int64_t columns;
  int first_token, tokens, heads, top_k;
};

// There is a block for each token, and those of a run's first token do its work.
__global__ __launch_bounds__(threads) void score_kernel(const __grid_constant__ SelectionArguments arguments,
                                                        uint64_t* clock) {
  extern __shared__ uint4 memory[];
  await_previous_kernel(clock);
  const QueryList& queries = arguments.queries;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int leader = arguments.first_token + blockIdx.x;
  const int slot = queries.slots[leader];
  if (blockIdx.x % tile_rows != 0 && queries.slots[leader - 1] == slot) return;
  const int room = min(tile_rows - blockIdx.x % tile_rows, arguments.tokens - blockIdx.x);
  const int tokens =
      __ffs(__ballot_sync(all_lanes, lane >= room || queries.slots[leader + lane] != slot)) - 1;
  const int blocks = __reduce_max_sync(all_lanes, lane < tokens ? queries.whole_blocks(leader + lane) : 0);
  if (blocks <= arguments.top_k || blockIdx.y * warps * tile_rows >= blocks) return;

  const int size = arguments.q.columns;
  const uint32_t query_tiles = shared_address(memory);
  const uint32_t key_tile = query_tiles + (arguments.heads + warp) * tile_bytes(size);
  const auto fetch = [&](int first) {
    const int block = first + lane % tile_rows;
    const int last = block < blocks ? (block + 1) * queries.block_tokens - 1 : -1;
    gather_tile(key_tile, arguments.keys, KeyPlace::at(arguments.table, slot, last), 0, size);
  };
  int first = (blockIdx.y * warps + warp) * tile_rows;
  if (first < blocks) fetch(first);
  load_queries(query_tiles, arguments.heads, arguments.q, [&](int row) -> const char* {
    return row % tile_rows < tokens ? arguments.q.row(leader + row % tile_rows, row / tile_rows) : nullptr;
  });
  __syncthreads();

  while (first < blocks) {
    await_copies<0>();
    __syncwarp();
    float scores[2][4] = {};
    for (int head = 0; head < arguments.heads; ++head) {
      float sums[2][4] = {};
      multiply_tiles(query_tiles + head * tile_bytes(size), key_tile, size, sums);
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] += fmaxf(sums[i / 4][i % 4], 0);
    }
    __syncwarp();
    const int next = first + gridDim.y * warps * tile_rows;
    if (next < blocks) fetch(next);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = lane / 4 + i % 4 / 2 * 8;
      const int block = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row < tokens && block < blocks)
        arguments.scores[(blockIdx.x + row) * arguments.columns + block] = scores[i / 4][i % 4];
    }
    first = next;
  }
}

struct Cut {
  uint32_t bits;  // of the lowest score that is kept
  int ties;       // how many with just that score
};

// No score is negative, so their bits are in their order. Each pass settles a byte.
__device__ __forceinline__ Cut find_cut(const uint32_t* scores, int count, int top_k) {
  __shared__ int counts[256];
  __shared__ Cut found;
  Cut cut{0, top_k};
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    __syncthreads();
    constexpr int together = 8;  // loads in flight
    for (int first = threadIdx.x; first < count; first += together * choice_threads) {
      uint32_t digits[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const int index = first + i * choice_threads;
        digits[i] = index < count ? (scores[index] ^ cut.bits) >> shift : 256;
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (digits[i] < 256) atomicAdd(&counts[digits[i]], 1);
      }
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      uint32_t digit = 255 - 8 * threadIdx.x;  // the highest of a lane's eight
      int own = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) own += counts[digit - i];
      int ties = cut.ties - (sum_through_lane(own) - own);
      if (ties > 0 && ties <= own) {
        while (counts[digit] < ties) ties -= counts[digit--];
        found = {cut.bits | digit << shift, ties};
      }
    }
    __syncthreads();
    cut = found;
  }
  return cut;
}

// Each warp counts what it keeps of its stretch of the scores, and then knows where in the list that goes.
__device__ __forceinline__ void list_blocks(const uint32_t* scores, int count, Cut cut, int32_t* list) {
  constexpr int choice_warps = choice_threads / 32;
  __shared__ int2 of_warps[choice_warps];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int each = round_up(divide_up(count, choice_warps), 32);
  const int end = min((warp + 1) * each, count);
  int above = 0;
  int level = 0;
#pragma unroll 8
  for (int block = warp * each + lane; block < end; block += 32) {
    above += scores[block] > cut.bits;
    level += scores[block] == cut.bits;
  }
  const int2 sums{__reduce_add_sync(all_lanes, above), __reduce_add_sync(all_lanes, level)};
  if (lane == 0) of_warps[warp] = sums;
  __syncthreads();
  above = __reduce_add_sync(all_lanes, lane < warp ? of_warps[lane].x : 0);
  level = __reduce_add_sync(all_lanes, lane < warp ? of_warps[lane].y : 0);
  const uint32_t earlier_lanes = (1U << lane) - 1;
  for (int first = warp * each; first < end; first += 32) {
    const int block = first + lane;
    const bool is_above = block < end && scores[block] > cut.bits;
    const bool is_level = block < end && scores[block] == cut.bits;
    const uint32_t lanes_above = __ballot_sync(all_lanes, is_above);
    const uint32_t lanes_level = __ballot_sync(all_lanes, is_level);
    const int earlier_ties = level + __popc(lanes_level & earlier_lanes);
    if (is_above || (is_level && earlier_ties < cut.ties))
      list[above + __popc(lanes_above & earlier_lanes) + min(earlier_ties, cut.ties)] = block;
    above += __popc(lanes_above);
    level += __popc(lanes_level);
  }
}

__global__ __launch_bounds__(choice_threads) void choice_kernel(
    const __grid_constant__ SelectionArguments arguments, uint64_t* clock) {
  await_previous_kernel(clock);
  const int token = arguments.first_token + blockIdx.x;
  auto* const list = reinterpret_cast<int32_t*>(arguments.blocks.row(token));
  const int whole = arguments.queries.whole_blocks(token);
  const bool has_tail = arguments.queries.length(token) % arguments.queries.block_tokens != 0;
  const int kept = min(whole, arguments.top_k);
  for (int entry = (kept == whole ? 0 : kept) + threadIdx.x; entry <= arguments.top_k;
       entry += choice_threads)
    list[entry] = entry < kept ? entry : entry == kept && has_tail ? whole : -1;
  if (kept == whole) return;
  const auto* scores = reinterpret_cast<const uint32_t*>(arguments.scores + blockIdx.x * arguments.columns);
  list_blocks(scores, whole, find_cut(scores, whole, kept), list);
}

}  // namespace

const char* queue(Launcher& launcher, const SelectBlocks& operation) {
  const SelectBlocks::ScoreTable table = operation.score_table(most_scores);
  SelectionArguments arguments{.q = view_of(operation.q),
                               .blocks = view_of(operation.blocks),
                               .keys = Cache::of(operation.k_cache),
                               .table = PageTable::of(operation.k_cache, operation.queries.page_table),
                               .queries = operation.queries.list(operation.k_cache),
                               .scores = launcher.arena().take<float>(table.size),
                               .columns = table.columns,
                               .heads = static_cast<int>(operation.q.shape[1]),
                               .top_k = operation.top_k};
  const auto shared_bytes = static_cast<size_t>((arguments.heads + warps) * tile_bytes(arguments.q.columns));
  const int64_t all_tokens = operation.q.shape[0];
  for (int64_t first = 0; first < all_tokens; first += table.rows()) {
    const int64_t tokens = std::min(table.rows(), all_tokens - first);
    arguments.first_token = static_cast<int>(first);
    arguments.tokens = static_cast<int>(tokens);
    const int64_t splits =
        std::min(divide_up(int64_t{4} * launcher.gpu().multiprocessors, divide_up(tokens, 4)),
                 divide_up(table.columns, warps * tile_rows));
    launcher.begin_stage("block scores");
    launcher.launch(score_kernel, {blocks_of(tokens, std::max<int64_t>(splits, 4)), threads, shared_bytes},
                    arguments);
    launcher.begin_stage("block choice");
    launcher.launch(choice_kernel,
                    {.blocks = blocks_of(tokens), .threads = choice_threads, .wants_cache = true}, arguments);
  }
  return "tensor cores";
}

}  // namespace gatefuse::cuda
