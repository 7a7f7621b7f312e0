// The memory of an expert cache: pools of slots, each of which holds one expert of any of its pool's layers.
#pragma once

#include "weights/catalog.h"

namespace gatefuse::weights {

// To a layer, a pool looks like banks with more experts, so the matmul kernels know nothing of the cache.
struct PoolLayout {
  std::vector<size_t> layers;  // indices of feed-forward blocks, in their order
  int slots = 0;
  size_t slot_bytes = 0;  // of the layer with the largest experts

  size_t bytes() const;
};

struct CacheLayout {
  std::vector<PoolLayout> pools;
  size_t file_bytes = 0;  // of all experts of those layers
  int64_t experts = 0;

  explicit operator bool() const { return !pools.empty(); }
  size_t bytes() const;
  int64_t slots() const;
};

// Whether a block has experts that a cache can serve.
bool can_be_cached(const MoeBlock& block);
// The tensors whose first axis counts the experts.
std::vector<Tensor*> parts_of(Experts& experts);
size_t bytes_of_one(Experts experts);
MoeBlock without_experts(MoeBlock block);
size_t bytes_of_all(const Experts& experts);

// For those of the blocks from `first` to `end` that can be cached. It takes at most `bytes`, unless that is
// less than it needs to run at all.
CacheLayout lay_out_cache(const Catalog& catalog, size_t first, size_t end, size_t bytes,
                          size_t largest_allocation);

// A layer's view of a pool that lies at `memory`.
Experts banks_in(const PoolLayout& pool, void* memory, Experts experts);

}  // namespace gatefuse::weights
