// A warpgroup's products for one span, whose first overwrites the sums.
#pragma once

#include "backends/cuda/matmul/hopper/products.cuh"
#include "backends/cuda/matmul/layout.h"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define GATEFUSE_FRESH_16 GATEFUSE_FOUR("=f", sums, 0), GATEFUSE_FOUR("=f", sums, 4)
#define GATEFUSE_FRESH_32 GATEFUSE_SIXTEEN("=f", sums, 0)
#define GATEFUSE_FRESH_64 GATEFUSE_FRESH_32, GATEFUSE_SIXTEEN("=f", sums, 16)
#define GATEFUSE_FIRST_PRODUCT(n, inputs)                                                            \
  if constexpr (tokens == n) {                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" GATEFUSE_SUMS_##n "}, "  \
                 inputs ", 0, 1, 1, 0;"                                                              \
                 : GATEFUSE_FRESH_##n : GATEFUSE_FOUR("r", left, 0), "l"(right) : "memory");       \
  }
// clang-format on

template <int tokens>
__device__ __forceinline__ void start_first_product(float* sums, const uint32_t* left, uint64_t right) {
  GATEFUSE_FIRST_PRODUCT(16, "{%8, %9, %10, %11}, %12")
  GATEFUSE_FIRST_PRODUCT(32, "{%16, %17, %18, %19}, %20")
  GATEFUSE_FIRST_PRODUCT(64, "{%32, %33, %34, %35}, %36")
}

#undef GATEFUSE_FIRST_PRODUCT

// Starts sums = left times the span's means, which lie unswizzled in matrices of 8 tokens by 8 halves.
template <int tokens>
__device__ __forceinline__ void start_means_product(float* sums, const uint32_t (&left)[4], uint32_t means) {
  constexpr uint64_t strides = uint64_t{256 / 16} << 32 | 128 / 16 << 16;  // between octets, and along a row
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start_first_product<tokens>(sums, left, strides | means >> 4);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts two steps of the span at `stage`, and waits for those before them.
template <int tokens>
__device__ __forceinline__ void start_two_steps(float* sums, const uint32_t (&left)[8], uint32_t stage,
                                                int step) {
  const uint64_t right = swizzled_descriptor(stage) + (step / 4 * tokens * quarter_bytes / 16 + step % 4 * 2);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  if (step == 0) {
    start_first_product<tokens>(sums, left, right);
  } else {
    start_product<tokens>(sums, left, right);
  }
  start_product<tokens>(sums, left + 4, right + 2);
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
}

#endif

}  // namespace gatefuse::cuda
