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
#define GATEFUSE_STEP(n, operands)                                                            \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" GATEFUSE_SUMS_##n "}, " operands \
                                                                               ", 1, 1, 1, 0;\n"

// One statement holds the whole batch, so that the compiler can put nothing into it.
#define GATEFUSE_CASE(n)                                                                                                                                                                                                                                                                                        \
  case n / 8:                                                                                                                                                                                                                                                                                                   \
    if constexpr (n <= most_columns) {                                                                                                                                                                                                                                                                          \
      asm volatile("wgmma.fence.sync.aligned;\n" GATEFUSE_STEP(n, "{%64, %65, %66, %67}, %80") GATEFUSE_STEP(n, "{%68, %69, %70, %71}, %81") GATEFUSE_STEP(n, "{%72, %73, %74, %75}, %82") GATEFUSE_STEP(n, "{%76, %77, %78, %79}, %83") "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" \
                   : GATEFUSE_SIXTEEN("+f", sums, 0), GATEFUSE_SIXTEEN("+f", sums, 16), GATEFUSE_SIXTEEN("+f", sums, 32), GATEFUSE_SIXTEEN("+f", sums, 48) \
                   : GATEFUSE_SIXTEEN("r", left, 0), "l"(right), "l"(right + 2), "l"(right + 4), "l"(right + 6) \
                   : "memory"); \
    } else {                                                                                                                                                                                                                                                                                                    \
      __builtin_unreachable();                                                                                                                                                                                                                                                                                  \
    }                                                                                                                                                                                                                                                                                                           \
    break;

// sums += left (64 x 64, f16, in registers) times the transpose of 8 * octets swizzled rows of 64 f16 values.
// Returns when the product is complete.
template <int most_columns>
__device__ __forceinline__ void multiply_by_warpgroup(float (&sums)[64], const uint32_t (&left)[16],
                                                      uint64_t right, int octets) {
  switch (octets) {
    GATEFUSE_CASE(8)
    GATEFUSE_CASE(16)
    GATEFUSE_CASE(24)
    GATEFUSE_CASE(32)
    GATEFUSE_CASE(40)
    GATEFUSE_CASE(48)
    GATEFUSE_CASE(56)
    GATEFUSE_CASE(64)
    GATEFUSE_CASE(72)
    GATEFUSE_CASE(80)
    GATEFUSE_CASE(88)
    GATEFUSE_CASE(96)
    GATEFUSE_CASE(104)
    GATEFUSE_CASE(112)
    GATEFUSE_CASE(120)
    GATEFUSE_CASE(128)
    default:
      __builtin_unreachable();
  }
}

#undef GATEFUSE_CASE
#undef GATEFUSE_STEP

#endif

}  // namespace gatefuse::cuda
