// Hopper's matrix products by four warps at once. Registers are laid out as in mma.cuh, 16 rows a warp.
#pragma once

#include <cstdint>

namespace gatefuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int registers>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}

template <int registers>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

// Orders ordinary accesses to shared memory before those of wgmma.
__device__ __forceinline__ void fence_for_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Describes rows of 128 bytes from a multiple of 1024, with piece p of row r stored as piece p ^ (r % 8).
__device__ __forceinline__ uint64_t swizzled_descriptor(uint32_t address) {
  return (uint64_t{1} << 62) | (uint64_t{1024 / 16} << 32) | (1U << 16) | (address >> 4);
}

#define GATEFUSE_SUMS_8 "%0, %1, %2, %3"
#define GATEFUSE_SUMS_16 GATEFUSE_SUMS_8 ", %4, %5, %6, %7"
#define GATEFUSE_SUMS_24 GATEFUSE_SUMS_16 ", %8, %9, %10, %11"
#define GATEFUSE_SUMS_32 GATEFUSE_SUMS_24 ", %12, %13, %14, %15"
#define GATEFUSE_SUMS_40 GATEFUSE_SUMS_32 ", %16, %17, %18, %19"
#define GATEFUSE_SUMS_48 GATEFUSE_SUMS_40 ", %20, %21, %22, %23"
#define GATEFUSE_SUMS_56 GATEFUSE_SUMS_48 ", %24, %25, %26, %27"
#define GATEFUSE_SUMS_64 GATEFUSE_SUMS_56 ", %28, %29, %30, %31"
#define GATEFUSE_SUMS_72 GATEFUSE_SUMS_64 ", %32, %33, %34, %35"
#define GATEFUSE_SUMS_80 GATEFUSE_SUMS_72 ", %36, %37, %38, %39"
#define GATEFUSE_SUMS_88 GATEFUSE_SUMS_80 ", %40, %41, %42, %43"
#define GATEFUSE_SUMS_96 GATEFUSE_SUMS_88 ", %44, %45, %46, %47"
#define GATEFUSE_SUMS_104 GATEFUSE_SUMS_96 ", %48, %49, %50, %51"
#define GATEFUSE_SUMS_112 GATEFUSE_SUMS_104 ", %52, %53, %54, %55"
#define GATEFUSE_SUMS_120 GATEFUSE_SUMS_112 ", %56, %57, %58, %59"
#define GATEFUSE_SUMS_128 GATEFUSE_SUMS_120 ", %60, %61, %62, %63"

#define GATEFUSE_FOUR(constraint, array, i) \
  constraint(array[i]), constraint(array[i + 1]), constraint(array[i + 2]), constraint(array[i + 3])
#define GATEFUSE_SIXTEEN(constraint, array, i)                                  \
  GATEFUSE_FOUR(constraint, array, i), GATEFUSE_FOUR(constraint, array, i + 4), \
      GATEFUSE_FOUR(constraint, array, i + 8), GATEFUSE_FOUR(constraint, array, i + 12)

#endif

}  // namespace gatefuse::cuda
