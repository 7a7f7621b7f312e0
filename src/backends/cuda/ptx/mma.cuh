// Warp-wide matrix products. With g = lane / 4 and j = lane % 4, a lane holds rows g and g + 8 of the left
// operand, column g of the right one, and the sums (g, 2j), (g, 2j + 1), (g + 8, 2j), (g + 8, 2j + 1).
#pragma once

#include <cstdint>

namespace gatefuse::cuda {

// 16 x 16 by 16 x 8 in f16. Registers hold the inner indices (2j, 2j + 1), then (2j + 8, 2j + 9).
__device__ __forceinline__ void multiply_f16(float* sums, const uint32_t* left, uint32_t right_low,
                                             uint32_t right_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// The same in bf16.
__device__ __forceinline__ void multiply_bf16(float* sums, const uint32_t* left, uint32_t right_low,
                                              uint32_t right_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// 16 x 8 by 8 x 8 in tf32, which ignores the low 13 bits of each float. Inner indices j, then j + 4.
__device__ __forceinline__ void multiply_tf32(float* sums, float4 left, float2 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(left.x)), "r"(__float_as_uint(left.y)), "r"(__float_as_uint(left.z)),
        "r"(__float_as_uint(left.w)), "r"(__float_as_uint(right.x)), "r"(__float_as_uint(right.y)));
}

// 16 x 32 unsigned bytes by 32 x 8 signed ones. Registers hold the inner indices from 4j, then from 4j + 16.
__device__ __forceinline__ void multiply_bytes(int* sums, uint4 left, uint32_t right_low,
                                               uint32_t right_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, "
      "%2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// The same with signed bytes on both sides.
__device__ __forceinline__ void multiply_signed_bytes(int* sums, uint4 left, uint32_t right_low,
                                                      uint32_t right_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// 16 x 16 by 16 x 8.
__device__ __forceinline__ void multiply_signed_bytes(int* sums, uint2 left, uint32_t right) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(right));
}

// An 8 x 8 matrix of 16-bit values, of which a lane holds (g, 2j) and (g, 2j + 1).
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8 x 8 matrices of 16-bit values. Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
__device__ __forceinline__ uint4 load_matrices(uint32_t address) {
  uint4 value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ uint4 load_transposed_matrices(uint32_t address) {
  uint4 value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

}  // namespace gatefuse::cuda
