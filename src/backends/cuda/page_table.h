// A KV cache's page table as a kernel argument. A cache without one has a single page for each slot.
#pragma once

#include <bit>

#include "base/portable.h"
#include "base/tensor.h"

namespace gatefuse::cuda {

struct PageTable {
  const char* data = nullptr;
  int64_t stride = 0;
  int pages = 0;
  int page_bits = 31;  // a page has 2^page_bits tokens

  static PageTable of(const Tensor& cache, const Tensor& table) {
    const auto pages = static_cast<int>(cache.shape[0]);
    if (!table) return {.pages = pages};
    return {static_cast<const char*>(table.data), table.strides[0], pages,
            std::countr_zero(static_cast<uint64_t>(cache.shape[1]))};
  }

  GATEFUSE_INLINE int within_page(int position) const {
    return static_cast<int>(position & ((1U << page_bits) - 1));
  }
  GATEFUSE_INLINE bool share_a_page(int first, int last) const { return (first ^ last) >> page_bits == 0; }
  GATEFUSE_INLINE bool is_page(int entry) const { return static_cast<uint32_t>(entry) < uint32_t(pages); }
  // Apart from `entry`, so that the read of the table is not waited for until the page is needed.
  GATEFUSE_INLINE int page_to_read(int entry) const { return is_page(entry) ? entry : 0; }

#ifdef __CUDACC__
  // For a position below the capacity. It reads past L1.
  __device__ __forceinline__ int entry(int slot, int position) const {
    if (data == nullptr) return slot;
    return __ldcg(reinterpret_cast<const int*>(data + slot * stride) + (position >> page_bits));
  }
#endif
};

}  // namespace gatefuse::cuda
