// What the two steps of sparse attention share.
#pragma once

#include <bit>

#include "backends/cpu/attention_kernels.h"
#include "ops/sparse_attention.h"

namespace gatefuse::cpu {

// One head of the sequence of a token that lies inside the cache.
inline CacheRows rows_of(const Tensor& cache, const BlockedQueries& queries, int64_t token, int64_t head) {
  const int32_t* slot = static_cast<const int32_t*>(queries.slots.data) + token;
  const Tensor& table = queries.page_table;
  return {.data = cache.at(0, 0, head),
          .page_stride = cache.strides[0],
          .stride = cache.strides[1],
          .pages = table ? reinterpret_cast<const int32_t*>(table.at(*slot)) : slot,
          .pool_pages = static_cast<uint32_t>(cache.shape[0]),
          .page_shift = table ? std::countr_zero(static_cast<uint64_t>(cache.shape[1])) : 31};
}

}  // namespace gatefuse::cpu
