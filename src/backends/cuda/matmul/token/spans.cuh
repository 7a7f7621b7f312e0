// One token's span of activations as the right operand of a warp's products, and its product with 16 rows.
//
// The eight columns of the operand hold different parts of the span, so a lane loads just 8 activations.
#pragma once

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

template <class Format, bool quantized = Format::quantized>
class TokenSpan;

// For float weights, in f16. Columns 2q and 2q + 1 hold quarter q, and each product is kept for one of them.
template <class Format>
class TokenSpan<Format, false> {
 public:
  // Of the lane's 8 activations.
  __device__ __forceinline__ static int offset() {
    const int lane = threadIdx.x % 32;
    return group_of(Order::sequential, lane / 8, lane % 4) * formats::group_values + lane / 4 % 2 * 8;
  }

  __device__ __forceinline__ void round(const float4* x) {
    const Range range = Range::of(warp_peak(raise_peak(raise_peak(0, x[0]), x[1])));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 scaled = x[i] * range.factor();
      words_[2 * i] = pack_halves(scaled.x, scaled.z);
      words_[2 * i + 1] = pack_halves(scaled.y, scaled.w);
    }
    scale_ = range.inverse();
  }

  // A share of the sums of the lane's two rows. The four lanes that have these rows have all shares.
  __device__ __forceinline__ float2 multiply(uint2 rows, int values) const {
    float2 share{};
    using Shape = Chunk<Format>;
    RowRanges<Format> ranges;
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      decode_chunk<4>(
          {rows.x + quarter * Shape::bytes, rows.y + quarter * Shape::bytes},
          values - quarter * Shape::values, ranges, [](float, float) {},
          [&](int, const uint32_t(&left)[16]) {
            float products[2][4] = {};
#pragma unroll
            for (int step = 0; step < 4; ++step)
              multiply_f16(products[step / 2], left + 4 * step, words_[step % 2 * 2],
                           words_[step % 2 * 2 + 1]);
            if (threadIdx.x % 4 != quarter) return;
            share = {(products[0][0] + products[1][1]) * ranges.inverse(0) * scale_,
                     (products[0][2] + products[1][3]) * ranges.inverse(1) * scale_};
          });
    }
    return share;
  }

 private:
  uint32_t words_[4];
  float scale_;
};

// Adds up a row's groups from the sums of (code - zero) times activation, and of the activations.
template <class Format, bool six_bit_scales = Format::type == Type::q4_k || Format::type == Type::q5_k>
class GroupSums {
 public:
  __device__ __forceinline__ explicit GroupSums(const StagedRow<Format>& row) : row_(row) {}

  __device__ __forceinline__ void add(int quarter, int j, int products, int activations, float scale) {
    const formats::Scales scales = row_.scales(quarter, j);
    // A scale of wide range could overflow before the activations' own brings it back.
    const float sum = Format::wide_range ? products * scale : products;
    total_ = fmaf(scales.scale * scales.multiplier, sum, total_);
    if constexpr (Format::has_minimum)
      total_ = fmaf(-scales.minimum * scales.minimum_multiplier, activations, total_);
  }

  __device__ __forceinline__ float total(float scale) const {
    static_assert(!Format::wide_range || !Format::has_minimum);
    return Format::wide_range ? total_ : total_ * scale;
  }

 private:
  const StagedRow<Format>& row_;
  float total_ = 0;
};

// Q4_K and Q5_K unpack all their multipliers at once. A lane's sums fit integers: 64 * 31 * 63 * 2^14 < 2^31.
template <class Format>
class GroupSums<Format, true> {
 public:
  __device__ __forceinline__ explicit GroupSums(const StagedRow<Format>& row) {
    const uint4 header = read_shared_128(row.address());
    // The lane's groups of quarters 0 and 1 lie in one half of the block, and the others in the other.
    const uint32_t selector = (threadIdx.x & 2) == 0 ? 0x7610 : 0x3254;
    const auto own = [&](uint32_t word, uint32_t low_nibbles) {
      return __byte_perm(word & 0x3F3F3F3FU,
                         mask_and_merge(low_nibbles, 0x0F0F0F0FU, word >> 2 & 0x30303030U), selector);
    };
    factors_ = header.x;
    multipliers_ = own(header.y, header.w);
    minimum_multipliers_ = own(header.z, header.w >> 4);
  }

  __device__ __forceinline__ void add(int quarter, int /*j*/, int products, int activations,
                                      float /*scale*/) {
    products_ += products * static_cast<int>(__byte_perm(multipliers_, 0, 0x4440 + quarter));
    minimums_ += activations * static_cast<int>(__byte_perm(minimum_multipliers_, 0, 0x4440 + quarter));
  }

  __device__ __forceinline__ float total(float scale) const {
    const float2 factors = unpack_halves(factors_);
    return fmaf(factors.x, products_, -factors.y * minimums_) * scale;
  }

 private:
  uint32_t factors_;
  uint32_t multipliers_;
  uint32_t minimum_multipliers_;
  int products_ = 0;
  int minimums_ = 0;
};

// For quantized weights, whose codes go to the matrix units as they are: that takes half the instructions of
// decoding them. Activations become 15-bit integers, as two signed bytes. Columns 2j and 2j + 1 hold the high
// and the low bytes of group j ^ q of each quarter q, and zeros face the other groups, so lane j gets the
// sums of that group alone, and scales them.
struct IntegerSpan {
  __device__ __forceinline__ static int offset() {
    return group_of(Order::interleaved, own_quarter(), threadIdx.x % 4) * formats::group_values +
           (has_low_bytes() ? 8 : 0);
  }

  __device__ __forceinline__ void round(const float4* x) {
    const auto* values = reinterpret_cast<const float*>(x);
    float peak = fabsf(values[0]);
#pragma unroll
    for (int i = 1; i < 8; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(values[i])));
    peak = warp_peak(peak);
    const Range range = Range::of(peak);
    scale = range.inverse() + (peak - peak);  // NaN if any value is not finite

    // This leaves the integer plus 128 in the low bits, whose bytes are the high one and the low one plus
    // 128.
    constexpr float rounder = 0x1.8p23F + 128;
    uint32_t bits[8];
    uint32_t own_sum = 0U - 8 * __float_as_uint(rounder);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      own_sum += bits[i] = __float_as_uint(fmaf(values[i], range.factor(), rounder));
    sum = static_cast<int>(own_sum + __shfl_xor_sync(all_lanes, own_sum, 4));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t first = __byte_perm(bits[4 * i], bits[4 * i + 1], 0x5140);
      const uint32_t second = __byte_perm(bits[4 * i + 2], bits[4 * i + 3], 0x5140);
      const uint32_t low = __byte_perm(first, second, 0x5410) ^ 0x80808080U;
      const uint32_t high = __byte_perm(first, second, 0x7632);
      const uint32_t other = __shfl_xor_sync(all_lanes, has_low_bytes() ? high : low, 4);
      words[i] = has_low_bytes() ? other : high;
      words[2 + i] = has_low_bytes() ? low : other;
    }
  }

  __device__ __forceinline__ static int own_quarter() { return (threadIdx.x / 8 ^ threadIdx.x) % 4; }
  __device__ __forceinline__ static bool has_low_bytes() { return (threadIdx.x & 4) != 0; }

  uint32_t words[4];
  int sum;  // of the group
  float scale;
};

// The decoder interface over half of an MXFP4 block. A byte permute looks up four neighbouring nibbles as
// they lie, so the two lanes of a block take 8 bytes each, and not one nibble of all 16. Those are no group,
// whose sum could take the format's zero out, so the codes come as signed bytes: twice their distance from
// it.
struct HalfBlock {
  uint32_t address;  // of the block, and 8 more for its second half

  __device__ __forceinline__ HalfBlock bytes(int offset) const { return {address + offset}; }
  __device__ __forceinline__ HalfBlock field(int /*from*/, int /*width*/, int /*to*/) const { return *this; }

  // From 8 on, a permute repeats an entry's top bit, which is 0. So is threadIdx.z, which keeps the compiler
  // from loading the table anew for every use.
  __device__ __forceinline__ formats::WordCodes look_up(formats::CodeTable table) const {
    const auto select = [](uint64_t entries, uint32_t nibbles) {
      uint32_t bytes;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(bytes)
          : "r"(static_cast<uint32_t>(entries) | threadIdx.z), "r"(static_cast<uint32_t>(entries >> 32)),
            "r"(nibbles));
      return bytes;
    };
    constexpr uint64_t ones = 0x0101010101010101U;
    const uint64_t positive = 2 * (table.low - formats::MXFP4::zero * ones);
    const uint64_t negative = (table.high + (128 - formats::MXFP4::zero) * ones) & 127 * ones;  // in 7 bits
    const formats::WordCodes nibbles = read_unaligned(address, 0, 0);
    formats::WordCodes codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = nibbles.words[i / 2];
      codes.words[i] =
          select(positive, word >> i % 2 * 16) + 2 * select(negative, (word ^ 0x88888888U) >> i % 2 * 16);
    }
    return codes;
  }

  // Puts an IntegerSpan's words in the order of those codes. Lane ^ 9 has the block's other group.
  __device__ __forceinline__ static void reorder(uint32_t (&words)[4]) {
    const bool is_first = threadIdx.x % 2 == 0;
    const uint32_t kept[2] = {is_first ? words[0] : words[2], is_first ? words[1] : words[3]};
    const uint32_t given[2] = {is_first ? words[2] : words[0], is_first ? words[3] : words[1]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t taken = __shfl_xor_sync(all_lanes, given[i], 9);
      words[2 * i] = __byte_perm(kept[i], taken, is_first ? 0x5140 : 0x1504);
      words[2 * i + 1] = __byte_perm(kept[i], taken, is_first ? 0x7362 : 0x3726);
    }
  }
};

template <class Format>
class TokenSpan<Format, true> : public IntegerSpan {
 public:
  __device__ __forceinline__ float2 multiply(uint2 addresses, int values) const {
    constexpr bool takes_half_blocks = Format::type == Type::mxfp4;
    const int j = threadIdx.x % 4;
    const int own =
        unforeseen(own_quarter());  // or the compiler would keep all 16 operands for the next strip
    const StagedRow<Format> rows[2] = {{fresh(addresses.x), values}, {fresh(addresses.y), values}};
    GroupSums<Format> sums[2] = {GroupSums<Format>(rows[0]), GroupSums<Format>(rows[1])};
    uint32_t operands[4] = {words[0], words[1], words[2], words[3]};
    if constexpr (takes_half_blocks) HalfBlock::reorder(operands);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto codes = [&](const StagedRow<Format>& row) {
        if constexpr (takes_half_blocks) {
          const int block = group_of(Order::interleaved, quarter, j) / 2;
          return Format::codes(HalfBlock{row.address() + block * Format::block_bytes + j % 2 * 8}, 0);
        } else {
          return row.codes(quarter, j);
        }
      };
      const formats::WordCodes first = codes(rows[0]);
      const formats::WordCodes second = codes(rows[1]);
      const auto right = [&](int i) { return quarter == own ? operands[i] : 0; };
      int products[4] = {};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint4 left{first.words[i], second.words[i], first.words[i + 1], second.words[i + 1]};
        if constexpr (takes_half_blocks) {
          multiply_signed_bytes(products, left, right(i), right(i + 1));
        } else {
          multiply_bytes(products, left, right(i), right(i + 1));
        }
      }
      const int activations = takes_half_blocks ? 0 : __shfl_sync(all_lanes, sum, 8 * j + (j ^ quarter));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        sums[side].add(quarter, j ^ quarter,
                       256 * products[2 * side] + products[2 * side + 1] - Format::zero * activations,
                       activations, takes_half_blocks ? scale / 2 : scale);
      }
    }
    return {sums[0].total(scale), sums[1].total(scale)};
  }
};

}  // namespace gatefuse::cuda
