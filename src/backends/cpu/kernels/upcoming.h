// Software prefetch, paced as in pacer.h but at compile time.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// As __builtin_prefetch's locality. On Zen 4, 32 runs into the first level take twice as long as into the
// second.
enum class Cache { first = 3, second = 2 };

// `bytes` bytes of each of `rows` rows, which will be needed later. They may lie outside every object.
template <int rows, int bytes>
struct Upcoming {
  uintptr_t address;
  uintptr_t stride;

  // All zeros stands for nothing.
  GATEFUSE_INLINE bool wanted() const { return stride != 0; }

  // One of a power of two of equal parts.
  template <int parts>
  GATEFUSE_INLINE auto part(uintptr_t index) const {
    if constexpr (parts <= rows) {
      return Upcoming<rows / parts, bytes>{address + index * (rows / parts) * stride, stride};
    } else {
      constexpr int cuts = parts / rows;
      constexpr int cut_bytes = divide_up(bytes, cuts);
      return Upcoming<1, cut_bytes>{address + index / cuts * stride + index % cuts * cut_bytes, stride};
    }
  }

  template <Cache level = Cache::first>
  GATEFUSE_INLINE void prefetch() const {
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 16
      for (int offset = 0; offset < bytes; offset += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(address + row * stride + offset), 0,
                           static_cast<int>(level));
      }
    }
  }
};

// A kernel works through a panel in stretches of `tiles` tiles, and meanwhile prefetches another stretch.
// Each tile takes one share of that while it is unpacked, and one while it is multiplied.
template <int tiles, int row_bytes>
using UpcomingStretch = Upcoming<panel_rows, tiles * row_bytes>;
template <int tiles, int row_bytes>
using UpcomingShare = decltype(UpcomingStretch<tiles, row_bytes>{}.template part<2 * tiles>(0));

}  // namespace gatefuse::cpu::GATEFUSE_SET
