// Operands for MXFP4. Lane j has blocks 2j and 2j + 1 of a span whole, so it reads each byte once.
#pragma once

#include "backends/cuda/matmul/fast_decoders.cuh"

namespace gatefuse::cuda {

// Of a lane's two rows, one in each half of a word. A row's operands count from the largest exponent in its
// span. They stay below 16, and are exact down to 2^-24.
class Mxfp4Scales {
 public:
  // With `skips_zeros`, which is slow, the exponents of blocks of zeros do not count.
  __device__ __forceinline__ Mxfp4Scales(uint2 addresses, int j, int values, bool skips_zeros) {
    using Format = formats::MXFP4;
    uint32_t exponents[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Past a row's end the activations are 0, so any finite scale will do.
      const int offset = (2 * j + i) * Format::block_values < values ? (2 * j + i) * Format::block_bytes : 0;
      const auto exponent = [&](uint32_t row) {
        const uint32_t block = row + offset;
        return skips_zeros && holds_only_zeros(block) ? 0 : read_shared_8(block);
      };
      exponents[i] = exponent(addresses.x) + (exponent(addresses.y) << 16);
    }
    largest_ = __vimax3_u16x2(exponents[0], exponents[1], twice(1));
    largest_ = __vmaxu2(largest_, __shfl_xor_sync(all_lanes, largest_, 1));
    largest_ = __vmaxu2(largest_, __shfl_xor_sync(all_lanes, largest_, 2));
    largest_ = __vminu2(largest_, twice(254));
    // 2^(14 + exponent - largest), or 0 if that is no normal f16.
    uint32_t fields[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      fields[i] = __viaddmax_u16x2(exponents[i], twice(15 + 14), largest_) - largest_;
      scales_[i] = bit_cast<half2>(fields[i] << 10);
    }
    // Under a scale of 2^-9, the smallest code is f16's smallest number.
    const uint32_t least_exact = twice(15 - 9);
    loses_bits_ = __vimin3_u16x2(fields[0], fields[1], least_exact) != least_exact;
  }

  __device__ __forceinline__ bool loses_bits() const { return loses_bits_; }

  __device__ __forceinline__ half2 of_block(int row, int block) const {
    return row == 0 ? __low2half2(scales_[block]) : __high2half2(scales_[block]);
  }
  // That the row's sums need.
  __device__ __forceinline__ float factor(int row) const {
    return __uint_as_float((row == 0 ? largest_ : largest_ >> 16) << 23);
  }

 private:
  __device__ __forceinline__ static constexpr uint32_t twice(uint32_t half) { return half * 0x10001U; }

  uint32_t largest_;
  half2 scales_[2];
  bool loses_bits_;
};

// The interface is IntegerRow's.
class Mxfp4Row {
 public:
  __device__ __forceinline__ Mxfp4Row(uint32_t address, int j, const Mxfp4Scales& scales, int row)
      : address_(address + 2 * j * formats::MXFP4::block_bytes + 1),
        scales_{scales.of_block(row, 0), scales.of_block(row, 1)} {}

  __device__ __forceinline__ void begin(int quarter) {
    bytes_ = read_unaligned(address_ + quarter / 2, quarter / 2 * 16, 0);
  }

  // With its sign in bit 15 and the rest in bits 9 to 11 of an f16, a code is its value times 2^-14. A high
  // nibble has its sign in place. For the low ones, one product moves both parts in all four bytes:
  // 113 - 14 n ends in the four bits of 2 n + 1, and is negative from n = 9 on. That leaves out only -0, and
  // the odd bit takes what the byte below borrows.
  __device__ __forceinline__ uint32_t operand(int quarter, int index) const {
    const uint32_t word = bytes_.words[index / 2];
    const uint32_t spread = quarter % 2 == 0 ? 0x71717171U - 14 * (word & 0x0F0F0F0FU)
                                             : select_bits(0x80808080U, word, word >> 3);
    const uint32_t codes = spread << (index % 2 == 0 ? 8 : 0) & 0x8E008E00U;
    return bit_cast<uint32_t>(__hmul2(bit_cast<half2>(codes), scales_[quarter / 2]));
  }

 private:
  uint32_t address_;
  half2 scales_[2];
  formats::WordCodes bytes_;
};

}  // namespace gatefuse::cuda
