// Faster unpacks for the formats that most files are made of. They give the general decoder's operands.
#pragma once

#include "backends/cuda/matmul/row_decoder.cuh"
#include "formats/f8_e4m3.h"
#include "formats/mxfp4.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"

namespace gatefuse::cuda {

// (word & mask) | other, which the compiler would make two instructions.
__device__ __forceinline__ uint32_t mask_and_merge(uint32_t word, uint32_t mask, uint32_t other) {
  uint32_t merged;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(merged) : "r"(word), "r"(mask), "r"(other));
  return merged;
}

// The bits of `ones` where the mask has ones, and else those of `zeros`.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(ones), "r"(mask), "r"(zeros));
  return bits;
}

// The header of a Q4_K or Q5_K block, in one read. Byte q of the multipliers is for group j of quarter q.
struct SixBitScales {
  half2 factors;
  uint32_t multipliers;
  uint32_t minimum_multipliers;

  __device__ __forceinline__ static SixBitScales read(uint32_t address, int j) {
    const uint4 header = read_shared_128(address);
    const auto six_bits = [&](uint32_t word, uint32_t low_nibbles) {
      return j < 2 ? word & 0x3F3F3F3FU : mask_and_merge(low_nibbles, 0x0F0F0F0FU, word >> 2 & 0x30303030U);
    };
    return {bit_cast<half2>(header.x), six_bits(header.y, header.w), six_bits(header.z, header.w >> 4)};
  }
};

// All four multipliers at once, and high nibbles left in place.
template <>
class RowDecoder<formats::Q4_K, true> {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int /*values*/)
      : address_(address + 16 + (j & 2) * 32 + (j & 1) * 16) {
    const auto [factors, multipliers, minimum_multipliers] = SixBitScales::read(address, j);
    const half2 eight_scales = __hmul2_rn(__low2half2(factors), __float2half2_rn(8));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto two_of = [&](uint32_t bytes) {
        return __hsub2(bit_cast<half2>(__byte_perm(bytes, hidden_twice_1024(), i == 0 ? 0x5150 : 0x5352)),
                       bit_cast<half2>(twice_1024));
      };
      scales_[i] = __hmul2_rn(two_of(multipliers), __low2half2(factors));
      // The value of code 8, with the rounding error of the minimum taken back out.
      const half2 minimum = __hmul2_rn(two_of(minimum_multipliers), __high2half2(factors));
      const half2 error = __hfma2(two_of(minimum_multipliers), __hneg2(__high2half2(factors)), minimum);
      offsets_[i] = __hadd2(__hfma2(two_of(multipliers), eight_scales, __hneg2(minimum)), error);
    }
  }

  __device__ __forceinline__ void begin(int quarter, float /*factor*/) {
    if (quarter % 2 == 0) codes_ = bit_cast<formats::WordCodes>(read_shared_128(address_ + quarter * 16));
  }

  __device__ __forceinline__ uint32_t operand(int quarter, int index) const {
    const bool is_high = quarter % 2 == 1;
    const half2 scale = is_high ? __high2half2(scales_[quarter / 2]) : __low2half2(scales_[quarter / 2]);
    const half2 offset = is_high ? __high2half2(offsets_[quarter / 2]) : __low2half2(offsets_[quarter / 2]);
    // In an f16 from 64 on, bit 4 counts 1.
    const uint32_t base = is_high ? 0x54005400U : twice_1024;
    const uint32_t mask = is_high ? 0x00F000F0U : 0x000F000FU;
    const uint32_t biased = mask_and_merge(codes_.words[index / 2] >> (index % 2 * 8), mask, base);
    const half2 centred = __hsub2(bit_cast<half2>(biased), bit_cast<half2>(base | (mask & 0x00880088U)));
    return bit_cast<uint32_t>(__hfma2(centred, scale, offset));
  }

 private:
  uint32_t address_;
  half2 scales_[2];
  half2 offsets_[2];
  formats::WordCodes codes_;
};

// Single bytes of a warp's eight rows would often lie in one bank.
template <class Format>
requires(Format::type == Type::q4_k || Format::type == Type::q5_k) class LaneGroups<Format> {
 public:
  __device__ __forceinline__ LaneGroups(uint32_t address, int j, int values)
      : row_(address, values), j_(j), header_(SixBitScales::read(address, j)) {}

  __device__ __forceinline__ formats::WordCodes codes(int quarter) const { return row_.codes(quarter, j_); }

  __device__ __forceinline__ formats::Scales scales(int quarter) const {
    const float2 factors = __half22float2(header_.factors);
    return formats::make_scales(factors.x, __byte_perm(header_.multipliers, 0, 0x4440 + quarter), factors.y,
                                __byte_perm(header_.minimum_multipliers, 0, 0x4440 + quarter));
  }

 private:
  StagedRow<Format> row_;
  int j_;
  SixBitScales header_;
};

// The high bits are read once for all four quarters, and one shift both aligns a word and picks its nibbles.
template <>
class LaneGroups<formats::Q6_K> {
 public:
  __device__ __forceinline__ LaneGroups(uint32_t address, int j, int /*values*/)
      : nibbles_(address + (j & 2) * 32 + (j & 1) * 16),
        multipliers_(address + 192 + (j & 2) * 4 + (j & 1)),
        scale_(half_to_float(read_shared_16(address + 208))),
        high_bits_(read_unaligned(address + 128 + j * 16, 0, 0)) {}

  __device__ __forceinline__ formats::WordCodes codes(int quarter) const {
    formats::WordCodes codes = read_unaligned(nibbles_, quarter % 2 * 32, quarter / 2 * 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t high = high_bits_.words[i];
      codes.words[i] = mask_and_merge(quarter == 3 ? high >> 2 : high << (4 - 2 * quarter), 0x30303030U,
                                      codes.words[i] & 0x0F0F0F0FU);
    }
    return codes;
  }

  __device__ __forceinline__ formats::Scales scales(int quarter) const {
    return {scale_, static_cast<int8_t>(read_shared_8(multipliers_ + 2 * quarter))};
  }

 private:
  uint32_t nibbles_;
  uint32_t multipliers_;
  float scale_;
  formats::WordCodes high_bits_;
};

// What a decoder's operands count, apart from its factor.
template <class Format>
inline constexpr float operand_unit = Format::type == Type::mxfp4 ? 0x1p10F : 1;

// Of an MXFP4 block in shared memory. The first reads one word, which rules out nearly all blocks.
__device__ __forceinline__ bool may_hold_only_zeros(uint32_t block) {
  return (read_shared_32((block + 4) & ~3U) & formats::MXFP4::magnitude_bits) == 0;
}
__device__ __forceinline__ bool holds_only_zeros(uint32_t block) {
  return formats::MXFP4::magnitudes(read_unaligned(block + 1, 0, 0)) == 0;
}

// E2M1 needs no table: with its bits moved to the top of an f16, it is that number times 2^-14. No scale in
// f16 can undo all of that, so a row's operands stay below 16. They are exact down to 2^-24.
template <>
class RowDecoder<formats::MXFP4, true> {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int values)
      : address_(address + (j & 2) * 2 * Format::block_bytes), is_high_(j % 2) {
    const int own_values = values - (j & 2) * 2 * Format::block_values;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int exponent = static_cast<int>(read_shared_8(address_ + quarter * Format::block_bytes));
      exponents_[quarter] = quarter * Format::block_values < own_values ? exponent : absent;
    }
  }

  __device__ __forceinline__ bool may_have_zeros() const {
    bool result = false;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      result |= may_hold_only_zeros(address_ + quarter * Format::block_bytes);
    return result;
  }

  // The scale of a block of zeros would widen the row's range for nothing, or overflow in a settled one.
  __device__ __forceinline__ void drop_zeros() {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (holds_only_zeros(address_ + quarter * Format::block_bytes)) exponents_[quarter] = absent;
    }
  }

  // Only its exponent counts. A block's values are at most 12 times 2^(exponent - 128).
  __device__ __forceinline__ float peak() const {
    const int largest = max(max(exponents_[0], exponents_[1]), max(exponents_[2], exponents_[3]));
    return __int_as_float(min(max(largest + 2, 0), 255) << 23);
  }

  // The scale is 2^(exponent - 128) times the factor and 2^5, or 0 if that is no normal f16.
  __device__ __forceinline__ void begin(int quarter, float factor) {
    // From one bit before the lane's first nibble, which leaves each in bits 1 to 4 of a byte.
    nibbles_ = read_unaligned(address_ + quarter + is_high_, 16 * quarter, 7 - 4 * is_high_);
    const int bias = (__float_as_int(factor) >> 23) - 127 - 128 + 5 + 15;
    scale_ = bit_cast<half2>(__viaddmin_s32_relu(exponents_[quarter], bias, 31) * 0x04000400U);
  }

  __device__ __forceinline__ uint32_t operand(int /*quarter*/, int index) const {
    const uint32_t word = nibbles_.words[index / 2];
    const uint32_t bytes = select_bits(0x80808080U, word * 8, word);
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<half2>(bytes * (index % 2 == 0 ? 256 : 1) & 0x8E008E00U), scale_));
  }

 private:
  using Format = formats::MXFP4;
  static constexpr int absent = -256;

  uint32_t address_;
  int is_high_;
  int exponents_[4];
  formats::WordCodes nibbles_;
  half2 scale_;
};

// Two values at a time, and never through f32.
template <>
class RowDecoder<formats::F8_E4M3, false> {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int values)
      : bytes_(bit_cast<formats::WordCodes>(read_shared_128(address + 16 * j))) {
    if (values >= Chunk<Format>::values) return;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bytes_.words[i] &= __funnelshift_lc(~0U, 0, 8 * max(values - 16 * j - 4 * i, 0));
  }

  __device__ __forceinline__ void begin(int /*quarter*/, float /*factor*/) {}

  __device__ __forceinline__ uint32_t operand(int /*quarter*/, int index) const {
    const uint32_t word = bytes_.words[index / 2];
#if __CUDA_ARCH__ >= 890
    const auto both = static_cast<uint16_t>(__byte_perm(word, 0, 0x3120) >> (index % 2 * 16));
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(both));
    return halves;
#else
    const auto halves = bit_cast<half2>(Format::as_halves(index % 2 == 0 ? word << 8 : word));
    return bit_cast<uint32_t>(__hmul2(halves, __float2half2_rn(Format::half_unit)));
#endif
  }

 private:
  using Format = formats::F8_E4M3;

  formats::WordCodes bytes_;
};

}  // namespace gatefuse::cuda
