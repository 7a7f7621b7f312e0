// AVX2's vector operations, and the dot product of AVX-VNNI.
#pragma once

#include "backends/cpu/simd/avx2.h"

namespace gatefuse::cpu::avx_vnni {

inline constexpr int code_bias = 0;
GATEFUSE_INLINE Words add_products(Words sums, Words codes, Words inputs) {
  // With the intrinsic, GCC copies the sums before and after.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
  return sums;
}

}  // namespace gatefuse::cpu::avx_vnni
