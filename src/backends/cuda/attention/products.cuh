// The two products of attention by wgmma. They are only started here, so that other work can overlap them.
//
// A tile in shared memory is a series of panels, each 64 columns of all its rows, with the 128-byte swizzle.
#pragma once

#include "backends/cuda/ptx/wgmma.cuh"
#include "base/type.h"

namespace gatefuse::cuda::attention {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define ATTENTION_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define ATTENTION_30 ATTENTION_TEN() ", " ATTENTION_TEN(1) ", " ATTENTION_TEN(2)
#define ATTENTION_60 ATTENTION_30 ", " ATTENTION_TEN(3) ", " ATTENTION_TEN(4) ", " ATTENTION_TEN(5)
#define ATTENTION_NAMES_16 ATTENTION_TEN() ", %10, %11, %12, %13, %14, %15"
#define ATTENTION_NAMES_32 ATTENTION_30 ", %30, %31"
#define ATTENTION_NAMES_40 ATTENTION_30 ", " ATTENTION_TEN(3)
#define ATTENTION_NAMES_64 ATTENTION_60 ", %60, %61, %62, %63"
#define ATTENTION_NAMES_128 ATTENTION_60 ", " ATTENTION_TEN(6) ", " ATTENTION_TEN(7) ", " ATTENTION_TEN(8) ", " \
  ATTENTION_TEN(9) ", " ATTENTION_TEN(10) ", " ATTENTION_TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"

#define ATTENTION_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define ATTENTION_RUN(i) ATTENTION_EIGHT(i), ATTENTION_EIGHT(i + 8), ATTENTION_EIGHT(i + 16), ATTENTION_EIGHT(i + 24)
#define ATTENTION_SUMS_16 ATTENTION_EIGHT(0), ATTENTION_EIGHT(8)
#define ATTENTION_SUMS_32 ATTENTION_RUN(0)
#define ATTENTION_SUMS_40 ATTENTION_RUN(0), ATTENTION_EIGHT(32)
#define ATTENTION_SUMS_64 ATTENTION_RUN(0), ATTENTION_RUN(32)
#define ATTENTION_SUMS_128 ATTENTION_SUMS_64, ATTENTION_RUN(64), ATTENTION_RUN(96)

#define ATTENTION_TYPED(columns, held, types, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" types " {" ATTENTION_NAMES_##held "}, " \
               operands ";" : ATTENTION_SUMS_##held : __VA_ARGS__)
#define ATTENTION_STEP(columns, held, operands, ...) \
  if constexpr (count == held && type == Type::f16) ATTENTION_TYPED(columns, held, ".f16.f16", operands, __VA_ARGS__); \
  if constexpr (count == held && type == Type::bf16) ATTENTION_TYPED(columns, held, ".bf16.bf16", operands, __VA_ARGS__)

// Both operands are in shared memory, with the inner index along their rows.
template <Type type, int adds, int count>
__device__ __forceinline__ void score_step(float (&sums)[count], uint64_t left, uint64_t right) {
  static_assert(count == 32 || count == 40 || count == 64);
  ATTENTION_STEP(64, 32, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(adds));
  ATTENTION_STEP(80, 40, "%40, %41, %42, 1, 1, 0, 0", "l"(left), "l"(right), "n"(adds));
  ATTENTION_STEP(128, 64, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(adds));
}

// The left operand is in registers, and the right one has the inner index across its rows.
template <Type type, int count>
__device__ __forceinline__ void mix_step(float (&sums)[count], const uint32_t* left, uint64_t right) {
  static_assert(count == 32 || count == 64 || count == 128);
#define ATTENTION_INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
  ATTENTION_STEP(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", ATTENTION_INPUTS);
  ATTENTION_STEP(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", ATTENTION_INPUTS);
  ATTENTION_STEP(256, 128, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", ATTENTION_INPUTS);
}

// As score_step, with the left operand in registers.
template <Type type, int adds, int count>
__device__ __forceinline__ void held_score_step(float (&sums)[count], const uint32_t* left, uint64_t right) {
  static_assert(count == 16);
  ATTENTION_STEP(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, 0", ATTENTION_INPUTS, "n"(adds));
}
// clang-format on

// Keeps the compiler from moving a use of the registers across this point.
template <int count>
__device__ __forceinline__ void pin(float (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int count>
__device__ __forceinline__ void pin(uint32_t (&values)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// `step` counts 16 bytes. Only the low word changes, which saves the carry.
__device__ __forceinline__ uint64_t describe_tile(uint32_t address, int step, uint32_t panel_bytes = 16) {
  return (swizzled_descriptor(0) & ~uint64_t{UINT32_MAX}) |
         ((address >> 4) + (panel_bytes / 16 << 16) + step);
}

__device__ __forceinline__ void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void close_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once all products but the last `pending` are complete. `sums` are those of the latest complete one.
template <int pending, int count>
__device__ __forceinline__ void await_products(float (&sums)[count]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
  pin(sums);
}

// scores = 64 rows of a tile of queries, times the transposed keys.
template <Type type, int size, int query_rows, int count>
__device__ __forceinline__ void start_scores(float (&scores)[count], uint32_t queries, uint32_t keys) {
  pin(scores);
  open_products();
  score_step<type, 0>(scores, describe_tile(queries, 0), describe_tile(keys, 0));
#pragma unroll
  for (int step = 1; step < size / 16; ++step) {
    score_step<type, 1>(scores, describe_tile(queries, step / 4 * query_rows * 8 + step % 4 * 2),
                        describe_tile(keys, step / 4 * 2 * count * 8 + step % 4 * 2));
  }
  close_products();
}

// sums += weights times values.
template <Type type, int count, int pairs>
__device__ __forceinline__ void start_mixing(float (&sums)[count], uint32_t (&weights)[pairs],
                                             uint32_t values) {
  constexpr int keys = 4 * pairs;
  pin(sums);
  pin(weights);
  open_products();
#pragma unroll
  for (int step = 0; step < keys / 16; ++step)
    mix_step<type>(sums, weights + 4 * step, describe_tile(values, step * 16 * 8, keys * 128));
  close_products();
}

#endif

}  // namespace gatefuse::cuda::attention
