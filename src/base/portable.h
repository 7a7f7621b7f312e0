// What code shared by the host, its SIMD translation units and the GPU is written with.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: a shared out-of-line copy could come from a translation unit built for a newer CPU.
#ifdef __CUDACC__
#define GATEFUSE_INLINE __host__ __device__ __forceinline__
#else
#define GATEFUSE_INLINE inline __attribute__((always_inline))
#endif

namespace gatefuse {

template <class To, class From>
GATEFUSE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class Integer, class Divisor>
GATEFUSE_INLINE constexpr Integer divide_up(Integer value, Divisor divisor) {
  return (value + static_cast<Integer>(divisor) - 1) / static_cast<Integer>(divisor);
}

template <class Integer, class Step>
GATEFUSE_INLINE constexpr Integer round_up(Integer value, Step step) {
  return divide_up(value, step) * static_cast<Integer>(step);
}

}  // namespace gatefuse
