// What a warp of the general tile kernel keeps in registers.
#pragma once

#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

template <class Format, int tokens>
struct WarpSums {
  float values[GeneralTile::strips][tokens / 2] = {};
  RowRanges<Format> ranges[GeneralTile::strips];

  // With the peaks of the lane's two rows.
  template <int octets>
  __device__ __forceinline__ void widen(int strip, float first_peak, float second_peak) {
    ranges[strip].widen(first_peak, second_peak, [&](float first, float second) {
      rescale_sums<8 * octets>(values[strip], first, second);
    });
  }
};

// Keeps the compiler from putting off the reads that an object is made of, until their stage is filled anew.
template <class Object>
__device__ __forceinline__ void pin(const Object& object) {
  uint32_t words[sizeof(Object) / 4];
  memcpy(words, &object, sizeof(words));
#pragma unroll
  for (const uint32_t word : words) asm volatile("" ::"r"(word));
}

}  // namespace gatefuse::cuda
