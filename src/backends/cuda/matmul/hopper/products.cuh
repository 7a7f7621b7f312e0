// A warpgroup's product of 64 rows of weights, in registers, with a tile's tokens in shared memory.
#pragma once

#include "backends/cuda/ptx/wgmma.cuh"

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define GATEFUSE_EIGHT(i) GATEFUSE_FOUR("+f", sums, i), GATEFUSE_FOUR("+f", sums, i + 4)
#define GATEFUSE_OUTPUTS_16 GATEFUSE_EIGHT(0)
#define GATEFUSE_OUTPUTS_32 GATEFUSE_OUTPUTS_16, GATEFUSE_EIGHT(8)
#define GATEFUSE_OUTPUTS_48 GATEFUSE_OUTPUTS_32, GATEFUSE_EIGHT(16)
#define GATEFUSE_OUTPUTS_64 GATEFUSE_OUTPUTS_48, GATEFUSE_EIGHT(24)
#define GATEFUSE_OUTPUTS_80 GATEFUSE_OUTPUTS_64, GATEFUSE_EIGHT(32)
#define GATEFUSE_OUTPUTS_96 GATEFUSE_OUTPUTS_80, GATEFUSE_EIGHT(40)
#define GATEFUSE_OUTPUTS_112 GATEFUSE_OUTPUTS_96, GATEFUSE_EIGHT(48)
#define GATEFUSE_OUTPUTS_128 GATEFUSE_OUTPUTS_112, GATEFUSE_EIGHT(56)
#define GATEFUSE_PRODUCT(n, inputs)                                                                  \
  if constexpr (tokens == n) {                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" GATEFUSE_SUMS_##n "}, "  \
                 inputs ", 1, 1, 1, 0;"                                                              \
                 : GATEFUSE_OUTPUTS_##n : GATEFUSE_FOUR("r", left, 0), "l"(right) : "memory");       \
  }
// clang-format on

template <int tokens>
__device__ __forceinline__ void start_product(float* sums, const uint32_t* left, uint64_t right) {
  GATEFUSE_PRODUCT(16, "{%8, %9, %10, %11}, %12")
  GATEFUSE_PRODUCT(32, "{%16, %17, %18, %19}, %20")
  GATEFUSE_PRODUCT(48, "{%24, %25, %26, %27}, %28")
  GATEFUSE_PRODUCT(64, "{%32, %33, %34, %35}, %36")
  GATEFUSE_PRODUCT(80, "{%40, %41, %42, %43}, %44")
  GATEFUSE_PRODUCT(96, "{%48, %49, %50, %51}, %52")
  GATEFUSE_PRODUCT(112, "{%56, %57, %58, %59}, %60")
  GATEFUSE_PRODUCT(128, "{%64, %65, %66, %67}, %68")
}

#undef GATEFUSE_PRODUCT

// Of tokens whose octets lie `octet_bytes` apart. Adding n to it moves it on by 16n bytes.
__device__ __forceinline__ uint64_t tokens_descriptor(uint32_t address, int octet_bytes) {
  return swizzled_descriptor(address) + (static_cast<uint64_t>(octet_bytes - 1024) / 16 << 32);
}

// Keeps the compiler from putting off the making of these registers.
template <int registers>
__device__ __forceinline__ void settle(uint32_t (&left)[registers]) {
#pragma unroll
  for (int i = 0; i < registers; i += 4) asm volatile("" : GATEFUSE_FOUR("+r", left, i)::"memory");
}

// Starts sums += left times some neighbouring steps of the tokens. Only from then on is it certain that the
// reads behind `left` are over: an arrival at a barrier does not wait for them, and a bulk copy may pass
// them.
template <int tokens, int registers>
__device__ __forceinline__ void start_products(float* sums, const uint32_t (&left)[registers],
                                               uint64_t right) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < registers / 4; ++step)
    start_product<tokens>(sums, left + 4 * step, right + 2 * step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int tokens>
__device__ __forceinline__ void await_products(float* sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < tokens / 2; i += 8) asm volatile("" : GATEFUSE_EIGHT(i)::"memory");
}

#endif

}  // namespace gatefuse::cuda
