// Operands for formats whose block is a whole span. A warp sums one span at a time, so it can apply the
// block's scale and minimum to the sums, and its operands are just (code - zero) times multiplier. A code
// needs no conversion either: as the low bits of an f16, it is a subnormal number, which costs the hardware
// nothing.
#pragma once

#include "backends/cuda/matmul/fast_decoders.cuh"

namespace gatefuse::cuda {

inline constexpr float subnormal_unit = 0x1p-24F;
// Multipliers are scaled up by this, so that operands keep their precision in the matrix units.
inline constexpr float multiplier_boost = 32;

// `factor` times the numbers n, from the f16 values 1024 + `bias` + n.
__device__ __forceinline__ half2 unbias(uint32_t biased, float bias, float factor) {
  return __hfma2(bit_cast<half2>(biased), __float2half2_rn(factor),
                 __float2half2_rn(-(1024 + bias) * factor));
}

// The interface is RowDecoder's. Minimum multipliers come as the subnormal numbers of quarters (0, 2) and (1,
// 3).
template <class Format>
class IntegerRow {
 public:
  __device__ __forceinline__ IntegerRow(uint32_t address, int j) : groups_(address, j, span_values) {}

  // The scale and the minimum.
  __device__ __forceinline__ float2 factors() const {
    const formats::Scales scales = groups_.scales(0);
    return {scales.scale, scales.minimum};
  }
  __device__ __forceinline__ uint32_t minimum_multipliers(int pair) const {
    return groups_.scales(pair).minimum_multiplier | groups_.scales(pair + 2).minimum_multiplier << 16;
  }

  __device__ __forceinline__ void begin(int quarter) {
    codes_ = groups_.codes(quarter);
    const uint32_t biased = (groups_.scales(quarter).multiplier + 128) * 0x10001U + twice_1024;
    multiplier_ = unbias(biased, 128, multiplier_boost);
    offset_ = __hmul2(multiplier_, __float2half2_rn(-Format::zero * subnormal_unit));
  }

  __device__ __forceinline__ uint32_t operand(int /*quarter*/, int index) const {
    const auto codes =
        bit_cast<half2>(__byte_perm(codes_.words[index / 2], 0, index % 2 == 0 ? 0x4240 : 0x4341));
    return bit_cast<uint32_t>(Format::zero == 0 ? __hmul2(codes, multiplier_)
                                                : __hfma2(codes, multiplier_, offset_));
  }

 private:
  LaneGroups<Format> groups_;
  formats::WordCodes codes_;
  half2 multiplier_;
  half2 offset_;
};

// All four multipliers at once, and high nibbles left in place.
template <class Format>
requires(Format::type == Type::q4_k || Format::type == Type::q5_k) class IntegerRow<Format> {
 public:
  __device__ __forceinline__ IntegerRow(uint32_t address, int j)
      : address_(address + (has_fifth_bits ? 48 : 16) + (j & 2) * 32 + (j & 1) * 16),
        first_bit_((j & 2) * 2) {
    if constexpr (has_fifth_bits)
      fifth_bits_ = bit_cast<formats::WordCodes>(read_shared_128(address + 16 + (j & 1) * 16));
    const uint4 header = read_shared_128(address);
    // The top two bits of each byte are to be ignored.
    const auto six_bits = [&](uint32_t word, int nibble) {
      return select_bits(0x0F0F0F0FU, j < 2 ? word : header.w >> nibble, word >> (j & 2));
    };
    factors_ = header.x;
    minimum_multipliers_ = six_bits(header.z, 4);
    const uint32_t multipliers = six_bits(header.y, 0);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      multipliers_[pair] = unbias(mask_and_merge(multipliers >> 8 * pair, 0x003F003FU, twice_1024), 0,
                                  multiplier_boost / (pair == 0 ? 1 : 16));
    }
  }

  __device__ __forceinline__ float2 factors() const { return unpack_halves(factors_); }
  __device__ __forceinline__ uint32_t minimum_multipliers(int pair) const {
    return minimum_multipliers_ >> 8 * pair & 0x003F003FU;
  }

  __device__ __forceinline__ void begin(int quarter) {
    if (quarter % 2 == 0) codes_ = bit_cast<formats::WordCodes>(read_shared_128(address_ + quarter * 16));
  }

  __device__ __forceinline__ uint32_t operand(int quarter, int index) const {
    const half2 both = multipliers_[quarter % 2];
    const int place = quarter % 2 * 4;
    uint32_t word = codes_.words[index / 2];
    // That of a high nibble goes to the next byte, or from the last byte to the first.
    if constexpr (has_fifth_bits) {
      word = select_bits(0x0F0F0F0FU << place, word,
                         rotate_right(fifth_bits_.words[index / 2], first_bit_ + quarter - 4 - place));
    }
    const uint32_t codes = rotate_right(word, index % 2 * 8) & Format::largest_code * 0x10001U << place;
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<half2>(codes), quarter < 2 ? __low2half2(both) : __high2half2(both)));
  }

 private:
  static constexpr bool has_fifth_bits = Format::type == Type::q5_k;

  __device__ __forceinline__ static uint32_t rotate_right(uint32_t word, int bits) {
    return __funnelshift_r(word, word, bits);
  }

  uint32_t address_;
  int first_bit_;  // among the fifth bits of a byte
  formats::WordCodes fifth_bits_;
  uint32_t factors_;
  uint32_t minimum_multipliers_;
  half2 multipliers_[2];
  formats::WordCodes codes_;
};

}  // namespace gatefuse::cuda
