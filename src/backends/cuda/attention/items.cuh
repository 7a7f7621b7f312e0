// Finds an item of work from its number. Only the device knows the lengths, so the host launches enough
// blocks for any, and the keys are split here, in proportion to each sequence's share of the work.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/attention/arguments.h"

namespace gatefuse::cuda::attention {

struct Span {
  int begin;
  int end;

  __device__ __forceinline__ bool holds(int index) const { return index >= begin && index < end; }
  __device__ __forceinline__ Span from(int origin) const { return {begin - origin, end - origin}; }
};

__device__ __forceinline__ Span visible_keys(const Sequences& sequences, const Item& item, int query) {
  const int end = sequences.causal ? max(item.keys - item.queries + query + 1, 0) : item.keys;
  return {max(end - sequences.window, 0), end};
}

__device__ __forceinline__ Span granules_of(const Pass& pass, const Item& item) {
  const uint32_t granule = pass.partition.granule;
  return {static_cast<int>(visible_keys(pass.problem.sequences, item, 0).begin / granule),
          static_cast<int>((item.keys + granule - 1) / granule)};
}

// The keys of the item's split. The last split may reach past the sequence.
__device__ __forceinline__ Span split_keys(const Pass& pass, const Item& item) {
  const Span granules = granules_of(pass, item);
  const int each = divide_up(granules.end - granules.begin, item.splits);
  const int first = granules.begin + item.split * each;
  return {first * pass.partition.granule, min(first + each, granules.end) * pass.partition.granule};
}

struct Load {
  int tiles;
  int granules;

  __device__ __forceinline__ static Load of(const Pass& pass, const Item& item) {
    const Partition& partition = pass.partition;
    if (item.queries < partition.fewest_queries || item.queries > partition.most_queries) return {0, 0};
    const Span granules = granules_of(pass, item);
    return {divide_up(item.queries * partition.group, partition.tile_rows), granules.end - granules.begin};
  }

  __device__ __forceinline__ float cost() const { return __int2float_rn(tiles) * __int2float_rn(granules); }

  __device__ __forceinline__ int splits(const Partition& partition, float total_cost) const {
    if (partition.fixed_splits) return total_cost <= partition.target ? max(granules, 1) : 1;
    if (granules < partition.fewest_granules) return 1;
    const int share = __float2int_rz(__fdividef(__int2float_rn(granules) * partition.target, total_cost));
    if (share <= 1 || int64_t{granules - partition.fewest_granules} * share < partition.crowded_granules)
      return 1;
    return divide_up(granules, divide_up(granules, share));
  }
};

template <class Combine>
__device__ __forceinline__ int scan_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(all_lanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

// A sequence that does not lie within the cache has no keys.
__device__ __forceinline__ Item checked_item(const Sequences& sequences, int begin, int end, int slot,
                                             int keys) {
  const bool inside = slot >= 0 && slot < sequences.slot_count && keys >= 0 && keys <= sequences.capacity;
  return {0, inside ? slot : 0, begin, end - begin, inside ? keys : 0};
}

struct StatedSequence {
  int end;  // of its queries
  int slot;
  int keys;
};

// Number -1 holds the tokens before the first start.
__device__ __forceinline__ StatedSequence read_sequence(const Sequences& sequences, int index) {
  const bool exists = index >= 0 && index < sequences.count;
  return {index + 1 < sequences.count ? __ldcg(sequences.starts + index + 1) : sequences.tokens,
          exists ? __ldcg(sequences.slots + index) : 0, exists ? __ldcg(sequences.lengths + index) : 0};
}

// Gives each lane one of the sequences from `first` on. `reached` is the token at which the sequences so far
// have ended.
__device__ __forceinline__ Item read_sequences(const Sequences& sequences, int first, int& reached) {
  const int index = first + threadIdx.x % 32;
  auto [end, slot, keys] = read_sequence(sequences, index);
  end = scan_lanes(min(max(end, reached), sequences.tokens), [](int a, int b) { return max(a, b); });
  const int previous = __shfl_up_sync(all_lanes, end, 1);
  const int begin = index == first ? reached : previous;
  reached = __shfl_sync(all_lanes, end, 31);
  return checked_item(sequences, begin, end, slot, keys);
}

// Completes a sequence's item. Late tiles see most keys, so they come first.
__device__ __forceinline__ Item item_within(Item item, int index, int tiles, int splits, int first_partial) {
  const int order = index / splits;
  item.tile = tiles - 1 - order;
  item.split = static_cast<short>(index - order * splits);
  item.splits = static_cast<short>(splits);
  item.partial = first_partial + order * splits;
  return item;
}

// A whole warp calls this. It reads past L1.
__device__ __forceinline__ Item find_item(const Pass& pass, int index) {
  const Sequences& sequences = pass.problem.sequences;
  const Partition& partition = pass.partition;
  if (!sequences.cached) {
    Item item{0, 0, 0, sequences.tokens, sequences.capacity};
    const Load load = Load::of(pass, item);
    const int splits = load.splits(partition, load.cost() * sequences.count);
    const int each = load.tiles * splits;
    item.batch = item.slot = index / each;
    if (item.batch >= sequences.count) return {};
    return item_within(item, index - item.batch * each, load.tiles, splits, item.batch * each);
  }

  // One sequence that has all tokens is the usual call of a model, and this is much less code to run.
  if (sequences.count == 1) {
    const int start = __ldcg(sequences.starts);
    const Item item =
        checked_item(sequences, 0, sequences.tokens, __ldcg(sequences.slots), __ldcg(sequences.lengths));
    if (start <= 0) {
      const Load load = Load::of(pass, item);
      const int splits = load.splits(partition, load.cost());
      return index < load.tiles * splits ? item_within(item, index, load.tiles, splits, 0) : Item{};
    }
  }

  int first_reached = 0;
  const Item first_round = read_sequences(sequences, -1, first_reached);
  float cost = Load::of(pass, first_round).cost();
  for (int first = 31, reached = first_reached; first < sequences.count; first += 32)
    cost += Load::of(pass, read_sequences(sequences, first, reached)).cost();
  const float total_cost = warp_sum(cost);

  int partials_before = 0;
  for (int first = -1, reached = first_reached; first < sequences.count; first += 32) {
    const Item own = first < 0 ? first_round : read_sequences(sequences, first, reached);
    const Load load = Load::of(pass, own);
    const int splits = load.splits(partition, total_cost);
    const int items = load.tiles * splits;
    const int partials = splits > 1 || partition.fixed_splits ? items : 0;
    const int end = scan_lanes(items, [](int a, int b) { return a + b; });
    const int owner = __ffs(__ballot_sync(all_lanes, index < end)) - 1;
    partials_before += __reduce_add_sync(all_lanes, owner < 0 || threadIdx.x % 32 < owner ? partials : 0);
    const auto from = [&](int value) { return __shfl_sync(all_lanes, value, owner); };
    if (owner >= 0) {
      return item_within({0, from(own.slot), from(own.first_token), from(own.queries), from(own.keys)},
                         index - from(end - items), from(load.tiles), from(splits), partials_before);
    }
    index -= __shfl_sync(all_lanes, end, 31);
  }
  return {};
}

__device__ __forceinline__ Item listed_item(const Item* list, int index) {
  const auto* halves = reinterpret_cast<const int4*>(list + index);
  const int4 read[2] = {__ldcg(halves), __ldcg(halves + 1)};
  Item item;
  memcpy(&item, read, sizeof(item));
  return item;
}

// What a block of the general kernel or of the merge works on: one item, for one key head.
struct Assignment {
  Item item;
  int kv_head;
  int first_row;
  int rows;  // 0 if there is nothing to do

  __device__ __forceinline__ explicit Assignment(const Pass& pass) {
    const int index = blockIdx.x / pass.problem.kv_heads;
    kv_head = blockIdx.x - index * pass.problem.kv_heads;
    item = pass.list != nullptr ? listed_item(pass.list, index) : find_item(pass, index);
    first_row = item.tile * pass.partition.tile_rows;
    rows = min(item.queries * pass.problem.group - first_row, pass.partition.tile_rows);
  }

  __device__ __forceinline__ int query(const Problem& problem, int row) const {
    return static_cast<uint32_t>(first_row + row) / problem.group;
  }
  __device__ __forceinline__ int head(const Problem& problem, int row) const {
    return kv_head * problem.group + static_cast<uint32_t>(first_row + row) % problem.group;
  }
  __device__ __forceinline__ char* in(const Heads& heads, const Problem& problem, int row) const {
    return heads.at(item.batch, item.first_token + query(problem, row), head(problem, row));
  }
  __device__ __forceinline__ int64_t partial_row(const Pass& pass, int split, int row) const {
    return (int64_t{item.partial + split} * pass.problem.kv_heads + kv_head) * pass.partition.tile_rows + row;
  }
};

}  // namespace gatefuse::cuda::attention
