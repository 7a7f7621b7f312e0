// Turns one lane's share of a staged chunk into f16 operands of the matrix units.
//
// After begin(quarter), the lane's group is operands 0 to 7. Values (a, b, c, d) of each four become (a, c)
// and (b, d), since masks separate a word's even bytes from its odd ones at no cost.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "formats/plain_block.h"

namespace gatefuse::cuda {

// The 16 bytes at `address + offset`, each word shifted right by `shift` bits. The offset is a multiple of 4.
__device__ __forceinline__ formats::WordCodes read_unaligned(uint32_t address, int offset, int shift) {
  uint32_t words[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = read_shared_32((address & ~3U) + offset + 4 * i);
  formats::WordCodes codes;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes.words[i] = __funnelshift_r(words[i], words[i + 1], address * 8 + shift);
  return codes;
}

// The decoder interface over shared memory.
template <bool aligned>
struct SharedBlock : formats::WordReader {
  uint32_t address;

  __device__ __forceinline__ uint32_t pair(int offset) const { return read_shared_16(address + offset); }
  __device__ __forceinline__ uint32_t word(int offset) const {
    return read_unaligned(address + (offset & 3), offset & ~3, 0).words[0];
  }
  __device__ __forceinline__ static float widen(uint32_t half) {
    return half_to_float(static_cast<uint16_t>(half));
  }
  __device__ __forceinline__ uint32_t byte(int offset) const { return read_shared_8(address + offset); }
  __device__ __forceinline__ float half(int offset) const {
    return half_to_float(read_shared_16(address + offset));
  }
  __device__ __forceinline__ formats::WordCodes bits(int offset, int to) const {
    return formats::WordCodes::spread(read_shared_16(address + offset), to);
  }

  __device__ __forceinline__ formats::WordCodes bytes(int offset) const {
    if constexpr (aligned) return bit_cast<formats::WordCodes>(read_shared_128(address + offset));
    return read_unaligned(address + (offset & 3), offset & ~3, 0);
  }
};

// The f16 whose bits are 0x6400 + n is 1024 + n.
inline constexpr uint32_t twice_1024 = 0x64006400U;

// The same where the compiler cannot see it, since grids are flat. A byte permute takes only one constant,
// and the compiler would keep this one, and load the selector again for every use.
__device__ __forceinline__ uint32_t hidden_twice_1024() { return twice_1024 * gridDim.z; }

// A word's even or odd bytes, less `zero`, over 2^fraction_bits.
template <int fraction_bits>
__device__ __forceinline__ half2 two_codes(uint32_t word, int odd, uint32_t zero) {
  constexpr uint32_t lower = fraction_bits * 0x04000400U;
  return __hsub2(bit_cast<half2>(__byte_perm(word, hidden_twice_1024() - lower, odd == 0 ? 0x5250 : 0x5351)),
                 bit_cast<half2>(twice_1024 - lower + zero * 0x10001U));
}

// Brings a format's codebook into L1 before a decoder waits for it, line after line. For all threads of a
// block.
template <class Format>
__device__ __forceinline__ void prefetch_codebook() {
  if constexpr (formats::has_codebook<Format>) {
    using Codebook = typename Format::Codebook;
    constexpr int sector_words = 8;
#pragma unroll 1
    for (int i = sector_words * threadIdx.x; i < Codebook::entries; i += sector_words * blockDim.x)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(formats::device_table<Codebook>.words + i));
  }
}

// A span of a quantized row, of which only the first `values` count.
template <class Format>
class StagedRow {
 public:
  __device__ __forceinline__ StagedRow(uint32_t address, int values) : address_(address), values_(values) {}

  __device__ __forceinline__ uint32_t address() const { return address_; }

  // Of group j of a quarter.
  __device__ __forceinline__ formats::WordCodes codes(int quarter, int j) const {
    const uint32_t group = group_of(Order::interleaved, quarter, j);
    return Format::codes(block(group), group % block_groups);
  }
  __device__ __forceinline__ formats::Scales scales(int quarter, int j) const {
    const uint32_t group = group_of(Order::interleaved, quarter, j);
    formats::Scales scales = Format::scales(block(group), group % block_groups);
    if (Format::block_values < span_values && static_cast<int>(group) * formats::group_values >= values_)
      scales.scale = scales.minimum = 0;
    return scales;
  }

 private:
  static constexpr int block_groups = Format::block_values / formats::group_values;

  __device__ __forceinline__ SharedBlock<Chunk<Format>::aligned> block(uint32_t group) const {
    return {{}, address_ + group / block_groups * Format::block_bytes};
  }

  uint32_t address_;
  int values_;
};

// Group j of each quarter of such a span.
template <class Format>
class LaneGroups {
 public:
  __device__ __forceinline__ LaneGroups(uint32_t address, int j, int values) : row_(address, values), j_(j) {}

  __device__ __forceinline__ formats::WordCodes codes(int quarter) const { return row_.codes(quarter, j_); }
  __device__ __forceinline__ formats::Scales scales(int quarter) const { return row_.scales(quarter, j_); }

 private:
  StagedRow<Format> row_;
  int j_;
};

template <class Format, bool quantized = Format::quantized>
class RowDecoder {
 public:
  __device__ __forceinline__ RowDecoder(uint32_t address, int j, int values) : groups_(address, j, values) {}

  __device__ __forceinline__ float peak() const {
    constexpr int reach = Format::zero > Format::largest_code - Format::zero
                              ? Format::zero
                              : Format::largest_code - Format::zero;
    float peak = 0;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const formats::Scales scales = groups_.scales(quarter);
      peak = fmaxf(peak, fabsf(scales.scale * scales.multiplier) * reach +
                             fabsf(scales.minimum * scales.minimum_multiplier));
    }
    return peak;
  }

  __device__ __forceinline__ void begin(int quarter, float factor) {
    codes_ = groups_.codes(quarter);
    const formats::Scales scales = groups_.scales(quarter);
    const float step = scales.scale * scales.multiplier;
    scale_ = __float2half2_rn(step * (factor * (1 << Format::fraction_bits)));
    offset_ = __float2half2_rn((step * (middle - Format::zero) - scales.minimum * scales.minimum_multiplier) *
                               factor);
  }

  __device__ __forceinline__ uint32_t operand(int /*quarter*/, int index) const {
    const half2 code = two_codes<Format::fraction_bits>(codes_.words[index / 2], index % 2, middle);
    return bit_cast<uint32_t>(Format::has_minimum ? __hfma2(code, scale_, offset_) : __hmul2(code, scale_));
  }

 private:
  // Counted from the middle code, scale and offset are no larger than the values. Counted from 0, they would
  // nearly cancel, and their rounding errors would add up over the group.
  static constexpr int middle = Format::has_minimum ? (Format::largest_code + 1) / 2 : Format::zero;

  static_assert(Format::fraction_bits == 0 || !Format::has_minimum);

  LaneGroups<Format> groups_;
  formats::WordCodes codes_;
  half2 scale_;
  half2 offset_;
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

  __device__ __forceinline__ void begin(int /*quarter*/, float factor) { factor_ = factor; }

  __device__ __forceinline__ uint32_t operand(int /*quarter*/, int index) const {
    const auto low = bits_[index / 2 * 4 + index % 2];
    const auto high = bits_[index / 2 * 4 + index % 2 + 2];
    if constexpr (Format::type == Type::f16) {
      return low | uint32_t{high} << 16;
    } else {
      return pack_halves(Format::to_float(low) * factor_, Format::to_float(high) * factor_);
    }
  }

 private:
  typename Format::Bits bits_[formats::group_values];
  float factor_;
};

}  // namespace gatefuse::cuda
