// Turns one lane's share of a staged chunk into f16 operands of the matrix units.
//
// A decoded group is eight registers. Values (a, b, c, d) of each four become (a, c) and (b, d), since masks
// separate a word's even bytes from its odd ones at no cost.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "formats/plain_block.h"
#include "formats/q4_k.h"

namespace gatefuse::cuda {

// The decoder interface over shared memory.
template <bool aligned>
struct SharedBlock {
  uint32_t address;

  __device__ __forceinline__ uint32_t byte(int offset) const { return read_shared_8(address + offset); }
  __device__ __forceinline__ float half(int offset) const {
    return half_to_float(read_shared_16(address + offset));
  }
  __device__ __forceinline__ formats::WordCodes bits(int offset, int to) const {
    return formats::WordCodes::spread(read_shared_16(address + offset), to);
  }

  __device__ __forceinline__ formats::WordCodes bytes(int offset) const {
    if constexpr (aligned) return bit_cast<formats::WordCodes>(read_shared_128(address + offset));
    // Split so that fields a multiple of 4 apart share their base and their shift.
    const uint32_t start = address + (offset & 3);
    const uint32_t base = (start & ~3U) + (offset & ~3);
    formats::WordCodes codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes.words[i] =
          __funnelshift_r(read_shared_32(base + 4 * i), read_shared_32(base + 4 * i + 4), start * 8);
    }
    return codes;
  }
};

// The f16 whose bits are 0x6400 + n is 1024 + n.
inline constexpr uint32_t twice_1024 = 0x64006400U;

template <class Format, bool quantized = Format::quantized>
class RowDecoder {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int values)
      : address_(address), j_(j), values_(values) {}

  __device__ __forceinline__ float peak() const {
    constexpr int reach = Format::zero > Format::largest_code - Format::zero
                              ? Format::zero
                              : Format::largest_code - Format::zero;
    float peak = 0;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const formats::Scales scales = scales_of(quarter);
      peak = fmaxf(peak, fabsf(scales.scale * scales.multiplier) * reach +
                             fabsf(scales.minimum * scales.minimum_multiplier));
    }
    return peak;
  }

  __device__ __forceinline__ void decode(int quarter, float factor, uint32_t (&out)[8]) const {
    const formats::WordCodes codes = Format::codes(block(quarter), group(quarter));
    const formats::Scales scales = scales_of(quarter);
    const float step = scales.scale * scales.multiplier;
    const half2 scale = __float2half2_rn(step * factor);
    const half2 offset = __float2half2_rn(
        (step * (middle - Format::zero) - scales.minimum * scales.minimum_multiplier) * factor);
    const half2 zero = bit_cast<half2>(twice_1024 + middle * 0x10001U);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const half2 code = __hsub2(
          bit_cast<half2>(__byte_perm(codes.words[i / 2], twice_1024, i % 2 == 0 ? 0x5250 : 0x5351)), zero);
      out[i] = bit_cast<uint32_t>(Format::has_minimum ? __hfma2(code, scale, offset) : __hmul2(code, scale));
    }
  }

 private:
  static constexpr int block_groups = Format::block_values / formats::group_values;
  // Counted from the middle code, scale and offset are no larger than the values. Counted from 0, they would
  // nearly cancel, and their rounding errors would add up over the group.
  static constexpr int middle = Format::has_minimum ? (Format::largest_code + 1) / 2 : Format::zero;

  __device__ __forceinline__ formats::Scales scales_of(int quarter) const {
    formats::Scales scales = Format::scales(block(quarter), group(quarter));
    if (Format::block_values < span_values &&
        group_of(Order::interleaved, quarter, j_) * formats::group_values >= values_)
      scales.scale = scales.minimum = 0;
    return scales;
  }
  __device__ __forceinline__ int group(int quarter) const {
    return group_of(Order::interleaved, quarter, j_) & (block_groups - 1);
  }
  __device__ __forceinline__ SharedBlock<Chunk<Format>::aligned> block(int quarter) const {
    return {address_ + static_cast<uint32_t>(group_of(Order::interleaved, quarter, j_)) / block_groups *
                           Format::block_bytes};
  }

  uint32_t address_;
  int j_;
  int values_;
};

template <class Format>
class RowDecoder<Format, false> {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int values) {
    constexpr int pieces = sizeof(bits_) / 16;
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const uint4 piece = read_shared_128(address + (j * pieces + i) * 16);
      memcpy(bits_ + i * formats::group_values / pieces, &piece, 16);
    }
    if (values >= Chunk<Format>::values) return;
#pragma unroll
    for (int i = 0; i < formats::group_values; ++i)
      bits_[i] = j * formats::group_values + i < values ? bits_[i] : 0;
  }

  __device__ __forceinline__ float peak() const {
    float peak = 0;
#pragma unroll
    for (const auto bits : bits_) peak = fmaxf(peak, fabsf(Format::to_float(bits)));
    return peak;
  }

  __device__ __forceinline__ void decode(int /*quarter*/, float factor, uint32_t (&out)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto low = bits_[i / 2 * 4 + i % 2];
      const auto high = bits_[i / 2 * 4 + i % 2 + 2];
      if constexpr (Format::type == Type::f16) {
        out[i] = low | uint32_t{high} << 16;
      } else {
        out[i] = pack_halves(Format::to_float(low) * factor, Format::to_float(high) * factor);
      }
    }
  }

 private:
  typename Format::Bits bits_[formats::group_values];
};

// A faster unpack for the commonest format: all four multipliers at once, and high nibbles left in place.
template <>
class RowDecoder<formats::Q4_K, true> {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int /*values*/)
      : codes_(address + 16 + (j & 2) * 32 + (j & 1) * 16) {
    const uint4 header = read_shared_128(address);
    const auto six_bits = [&](uint32_t word, uint32_t low_nibbles) {
      return j < 2 ? word & 0x3F3F3F3FU : (low_nibbles & 0x0F0F0F0FU) | (word >> 2 & 0x30303030U);
    };
    const uint32_t multipliers = six_bits(header.y, header.w);
    const uint32_t minimum_multipliers = six_bits(header.z, header.w >> 4);
    const half2 factors = bit_cast<half2>(header.x);
    const half2 eight_scales = __hmul2_rn(__low2half2(factors), __float2half2_rn(8));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto two_of = [&](uint32_t bytes) {
        return __hsub2(bit_cast<half2>(__byte_perm(bytes, twice_1024, i == 0 ? 0x5150 : 0x5352)),
                       bit_cast<half2>(twice_1024));
      };
      scales_[i] = __hmul2_rn(two_of(multipliers), __low2half2(factors));
      // The value of code 8, with the rounding error of the minimum taken back out.
      const half2 minimum = __hmul2_rn(two_of(minimum_multipliers), __high2half2(factors));
      const half2 error = __hfma2(two_of(minimum_multipliers), __hneg2(__high2half2(factors)), minimum);
      offsets_[i] = __hadd2(__hfma2(two_of(multipliers), eight_scales, __hneg2(minimum)), error);
    }
  }

  __device__ __forceinline__ void decode(int quarter, float /*factor*/, uint32_t (&out)[8]) const {
    const auto codes = bit_cast<formats::WordCodes>(read_shared_128(codes_ + quarter / 2 * 32));
    const bool is_high = quarter % 2 == 1;
    const half2 scale = is_high ? __high2half2(scales_[quarter / 2]) : __low2half2(scales_[quarter / 2]);
    const half2 offset = is_high ? __high2half2(offsets_[quarter / 2]) : __low2half2(offsets_[quarter / 2]);
    // In an f16 from 64 on, bit 4 counts 1.
    const uint32_t base = is_high ? 0x54005400U : twice_1024;
    const uint32_t mask = is_high ? 0x00F000F0U : 0x000F000FU;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t biased;  // (word & mask) | base, which the compiler would make two instructions
      asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
          : "=r"(biased)
          : "r"(codes.words[i / 2] >> (i % 2 * 8)), "r"(mask), "r"(base));
      out[i] = bit_cast<uint32_t>(__hfma2(
          __hsub2(bit_cast<half2>(biased), bit_cast<half2>(base | (mask & 0x00880088U))), scale, offset));
    }
  }

 private:
  uint32_t codes_;
  half2 scales_[2];
  half2 offsets_[2];
};

}  // namespace gatefuse::cuda
