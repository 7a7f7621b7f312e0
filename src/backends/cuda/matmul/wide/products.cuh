// A warpgroup's product of 64 rows of weights, in registers, with 128 to 256 tokens in shared memory.
#pragma once

#include "backends/cuda/matmul/hopper/products.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define WIDE_TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define WIDE_NAMES_90 GATEFUSE_SUMS_120 WIDE_TEN(6) WIDE_TEN(7) WIDE_TEN(8)
#define WIDE_RUN(i) GATEFUSE_SIXTEEN("+f", sums, i), GATEFUSE_SIXTEEN("+f", sums, i + 16)

template <int tokens>
__device__ __forceinline__ void start_wide_product(float* sums, const uint32_t* left, uint64_t right) {
  if constexpr (tokens == 128) {
    start_product<tokens>(sums, left, right);
  } else if constexpr (tokens == 192) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {" WIDE_NAMES_90 ", %90, %91, %92, %93, %94, %95}, "
                 "{%96, %97, %98, %99}, %100, 1, 1, 1, 0;"
                 : WIDE_RUN(0), WIDE_RUN(32), WIDE_RUN(64) : GATEFUSE_FOUR("r", left, 0), "l"(right) : "memory");
  } else {
    static_assert(tokens == 256);
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" WIDE_NAMES_90 WIDE_TEN(9) WIDE_TEN(10) WIDE_TEN(11)
                 ", %120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"
                 : WIDE_RUN(0), WIDE_RUN(32), WIDE_RUN(64), WIDE_RUN(96)
                 : GATEFUSE_FOUR("r", left, 0), "l"(right) : "memory");
  }
}
// clang-format on

// Starts sums += left times a quarter of the tokens.
template <int tokens>
__device__ __forceinline__ void start_quarter(float* sums, const uint32_t (&left)[16], uint32_t stage) {
  const uint64_t right = swizzled_descriptor(stage & 0x3FFFFU);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) start_wide_product<tokens>(sums, left + 4 * step, right + 2 * step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#endif

}  // namespace gatefuse::cuda
