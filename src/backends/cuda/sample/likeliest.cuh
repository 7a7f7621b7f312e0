// Lists a row's N likeliest tokens. They lie in the N tiles with the highest peaks.
#pragma once

#include "backends/cuda/sample/block.cuh"

namespace gatefuse::cuda::sample {

// In the order of the logits, and of equals the lower index first. 0 stands for no item.
using Key = uint64_t;

__device__ __forceinline__ Key key_of(float logit, int index) {
  return Key{level_of(logit) ^ 0x80000000U} << 32 | ~static_cast<uint32_t>(index);
}
__device__ __forceinline__ int index_of(Key key) { return ~static_cast<uint32_t>(key); }

inline constexpr int groups = 256;
inline constexpr int most_listed = most_top_tokens * most_top_tokens * tile_tokens / groups;
static_assert(sampling::largest_vocabulary / tile_tokens <= most_top_tokens * tile_tokens);

__device__ __forceinline__ int count_above(Key key, const Key* keys, int count) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) above += keys[i] > key;
  return above;
}

// Puts the best of `count` items into `best`, in order. Only items of the `wanted` best groups can reach the
// leader of the last of these, which bounds the list.
template <class KeyOfItem>
__device__ __forceinline__ void rank_best(int count, int wanted, KeyOfItem key_of_item, Key* list,
                                          Key* best) {
  __shared__ Key floor;
  __shared__ int listed;
  Key leader = 0;
  if (threadIdx.x < groups) {
#pragma unroll 8
    for (int item = threadIdx.x; item < count; item += groups) leader = max(leader, key_of_item(item));
    list[threadIdx.x] = leader;
  }
  if (threadIdx.x == 0) {
    floor = 1;
    listed = 0;
  }
  __syncthreads();
  if (leader != 0 && count_above(leader, list, groups) == wanted - 1) floor = leader;
  __syncthreads();
#pragma unroll 4
  for (int item = threadIdx.x; item < count; item += block_threads) {
    if (const Key key = key_of_item(item); key >= floor) list[atomicAdd(&listed, 1)] = key;
  }
  __syncthreads();
  static_assert(most_listed <= block_threads);
  if (threadIdx.x < listed) {
    if (const int rank = count_above(list[threadIdx.x], list, listed); rank < wanted)
      best[rank] = list[threadIdx.x];
  }
  __syncthreads();
}

// Gives each of the first `wanted` threads the token of its rank.
__device__ __forceinline__ int likeliest(const Row& row, int wanted, Key* list) {
  __shared__ Key best[most_top_tokens];
  rank_best(
      row.tile_count, wanted, [&](int tile) { return key_of(row.tiles[tile].given.peak, tile); }, list, best);
  const auto key_of_token = [&](int item) {
    const int token = index_of(best[item / tile_tokens]) * tile_tokens + item % tile_tokens;
    return token < row.vocabulary ? key_of(row.given[token], token) : 0;
  };
  rank_best(min(wanted, row.tile_count) * tile_tokens, wanted, key_of_token, list, best);
  return index_of(best[threadIdx.x % most_top_tokens]);
}

}  // namespace gatefuse::cuda::sample
