// Conversions of IEEE half and bfloat16, held as their bits. Narrowing rounds to nearest even.
#pragma once

#include "base/portable.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace gatefuse {

inline constexpr float half_max = 65504.0F;

GATEFUSE_INLINE float half_to_float(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return bit_cast<float>(sign | 0x7F800000U | (magnitude << 13));
  if (magnitude >= 0x0400U) return bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
#endif
}

GATEFUSE_INLINE uint16_t float_to_half(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  uint32_t result = 0;
  if (magnitude > 0x7F800000U) {
    result = 0x7E00U;
  } else if (magnitude >= 0x477FF000U) {
    result = 0x7C00U;
  } else if (magnitude >= 0x38800000U) {
    result = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  } else {
    // The last place of 0.5 is 2^-24, so the addition does the rounding of a subnormal.
    result = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  }
  return static_cast<uint16_t>(sign | result);
#endif
}

GATEFUSE_INLINE float bfloat_to_float(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

GATEFUSE_INLINE uint16_t float_to_bfloat(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<uint16_t>((bits >> 16) | 0x40U);
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

}  // namespace gatefuse
