// Software prefetch. Kernels ask for memory a few lines at a time, all through their arithmetic, since a
// burst of prefetches stalls once the core's miss buffers are full.
#pragma once

#include "base/portable.h"

namespace gatefuse::cpu {

// Prefetches one row for each `row_work` of work that is done. The rows may lie outside every object.
struct Pacer {
  // Work is counted in columns times tokens, and unpacking costs as much as this many tokens.
  static constexpr int unpacking_cost = 4;

  uintptr_t address;
  uintptr_t stride;
  int row_bytes;
  int row_work;
  int work = 0;

  GATEFUSE_INLINE void advance(int done) {
#pragma GCC unroll 1
    for (work += done; work >= row_work; work -= row_work, address += stride) {
#pragma GCC unroll 1
      for (int offset = 0; offset < row_bytes; offset += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
      }
    }
  }
};

}  // namespace gatefuse::cpu
