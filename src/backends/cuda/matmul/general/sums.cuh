// What a warp of the general tile kernel keeps in registers.
#pragma once

#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

template <class Format, int tokens>
struct WarpSums {
  float values[GeneralTile::strips][tokens / 2] = {};
  RowRanges<Format> ranges[GeneralTile::strips];

  // With the lane's two rows, as their peaks or their decoders.
  template <int octets, class Row>
  __device__ __forceinline__ void widen(int strip, Row&& first_row, Row&& second_row) {
    ranges[strip].widen(first_row, second_row, [&](float first, float second) {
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
