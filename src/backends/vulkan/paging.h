// A cache's page table, as shaders read it.
#pragma once

#include <bit>

#include "backends/vulkan/launcher.h"
#include "ops/key_value_cache.h"

namespace gatefuse::vulkan {

inline Paging paging_of(const Launcher& launcher, const Tensor& cache, const Tensor& page_table) {
  const CacheShape shape = cache_shape(cache, page_table);
  const int page_shift = page_table ? std::countr_zero(narrow(cache.shape[1])) : 31;
  return {launcher.view(page_table), narrow(shape.slots), narrow(shape.capacity), narrow(cache.shape[0]),
          narrow(page_shift)};
}

}  // namespace gatefuse::vulkan
