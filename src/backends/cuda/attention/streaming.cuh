// Decoding reads each key once. A long cache should then not push activations, tables and code out of L2.
#pragma once

#include "backends/cuda/attention/arguments.h"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda::attention {

// For keys that other blocks read too.
struct PlainReads {
  __device__ __forceinline__ static PlainReads of(const Pass&, const Item&) { return {}; }

  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes) const {
    copy_part_of_16_async(to, from, bytes);
  }
};

struct StreamingReads {
  uint64_t policy;

  // The short caches of all layers fit in L2 together, and are better left there.
  __device__ __forceinline__ static StreamingReads of(const Pass& pass, const Item& item) {
    constexpr int most_kept_keys = 512;
    const Sequences& sequences = pass.problem.sequences;
    uint64_t once;
    uint64_t normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return {int64_t{min(item.keys, sequences.window)} * sequences.count > most_kept_keys ? once : normal};
  }

  // As copy_part_of_16_async.
  __device__ __forceinline__ void copy(uint32_t to, const void* from, int bytes) const {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(bytes), "l"(policy)
                 : "memory");
  }

  // Reads past L1, and has L2 fetch the whole line.
  __device__ __forceinline__ uint4 load(const char* from) const {
    uint4 words;
    asm volatile("ld.global.cg.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from), "l"(policy)
                 : "memory");
    return words;
  }
};

}  // namespace gatefuse::cuda::attention
