// dot_loop.h's main loop on AVX2, for codes up to 127.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr int code_bias = 0;
GATEFUSE_INLINE Words add_products(Words sums, Words codes, Words inputs) {
  return sums + multiply_shorts(multiply_bytes(codes, inputs), broadcast(0x00010001U));
}

}  // namespace gatefuse::cpu::GATEFUSE_SET

#include "backends/cpu/kernels/dot_one_token.h"
