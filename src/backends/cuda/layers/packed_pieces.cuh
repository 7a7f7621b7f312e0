// Eight values of a Q8_0 cache, in the four registers that their halves take later.
#pragma once

#include "backends/cuda/access.cuh"
#include "formats/q8_0.h"

namespace gatefuse::cuda::layers {

// `blocks` are two, from a multiple of 4 bytes on, and have 8 pieces. The first one's codes straddle the
// words.
__device__ __forceinline__ uint4 load_packed(const char* blocks, int piece) {
  const char* block = blocks + piece / 4 * formats::Q8_0::block_bytes;
  const bool is_first = piece < 4;
  const auto* words = reinterpret_cast<const uint32_t*>(block + (is_first ? 0 : 2)) + piece % 4 * 2;
  return {words[0], words[1], words[is_first ? 2 : 1], *reinterpret_cast<const uint16_t*>(block)};
}

// The f16 whose bits are 0x6400 + n is 1024 + n.
__device__ __forceinline__ uint4 widen_packed(uint4 packed, int piece) {
  const int shift = piece < 4 ? 16 : 0;
  const auto scale = bit_cast<half2>(packed.w * 0x10001U);
  const auto two = [&](uint32_t codes, uint32_t selector) {
    const auto raised = bit_cast<half2>(__byte_perm(codes ^ 0x80808080U, 0x64646464U, selector));
    return bit_cast<uint32_t>(__hmul2(__hsub2(raised, bit_cast<half2>(0x64806480U)), scale));
  };
  const uint32_t low = __funnelshift_r(packed.x, packed.y, shift);
  const uint32_t high = __funnelshift_r(packed.y, packed.z, shift);
  return {two(low, 0x4140), two(low, 0x4342), two(high, 0x4140), two(high, 0x4342)};
}

}  // namespace gatefuse::cuda::layers
