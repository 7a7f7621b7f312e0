// The general tile kernel's products in 8-bit integers: a warp's two strips of codes times a tile's
// ByteSpans.
//
// A product takes 32 values, and lane (g, j) holds word j of each of its groups. The scales of both sides are
// applied to its sums. What is left of the minimums takes one product of halves for half a span.
#pragma once

#include "backends/cuda/matmul/general/memory.h"
#include "backends/cuda/matmul/general/sums.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

// The decoder interface over one word of each group. The compiler drops the work on the three other words.
template <bool aligned>
struct WordOfBlock : SharedBlock<aligned> {
  using SharedBlock<aligned>::address;
  int index;

  template <class Format>
  __device__ __forceinline__ uint32_t codes(int group) const {
    if constexpr (formats::has_codebook<Format>) {
      const int first = index & -(Format::Codebook::entry_values / 4);
      return Format::word(*this, group, index, formats::WordReader::entry<Format>(*this, group, first));
    } else if constexpr (std::is_base_of_v<formats::Wordwise<Format>, Format>) {
      return Format::word(*this, group, index);
    } else {
      return Format::codes(*this, group).words[0];
    }
  }

  __device__ __forceinline__ formats::WordCodes bits(int offset, int to) const {
    return formats::WordCodes::spread(read_shared_16(address + offset) >> 4 * index, to);
  }

  __device__ __forceinline__ formats::WordCodes bytes(int offset) const {
    if constexpr (aligned) return {read_shared_32(address + 4 * index + offset)};
    return read_unaligned(address + 4 * index + (offset & 3), offset & ~3, 0);
  }
};

// 16 x 8 by 8 x 8 in f16.
__device__ __forceinline__ void multiply_f16_short(float* sums, uint2 left, uint32_t right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(right));
}

template <class Format>
class ByteProducts {
 public:
  static constexpr GeneralMemory memory = GeneralMemory::of<Format>(true);
  static constexpr int most_tokens = memory.tokens;
  using Sums = WarpSums<Format, most_tokens>;

  // A token's pieces are eight of codes, one of scales and one of sums.
  static constexpr int pitch = memory.token_pitch;
  static constexpr int token_pieces = Format::has_minimum ? 10 : 9;
  static constexpr bool pairs_are_adjacent = false;

  __device__ __forceinline__ static uint32_t source(uint32_t span, int half, uint32_t piece) {
    static_assert(offsetof(ByteSpan, scales) == 32 * 8 && offsetof(ByteSpan, sums) == 32 * 9);
    return span * sizeof(ByteSpan) + (piece < 8 ? 128 * half + 16 * piece : 32 * piece + 16 * half);
  }
  __device__ __forceinline__ static uint32_t place(uint32_t token, uint32_t piece) {
    return token * pitch + 16 * piece;
  }
  __device__ __forceinline__ static uint32_t later_place(uint32_t place, int tokens) {
    return place + tokens * pitch;
  }

  template <class Feed>
  __device__ __forceinline__ static void multiply_item(Feed& feed, Sums& sums, int count) {
#pragma unroll 1
    do {
      feed.meet();
      feed.copy_tokens(0);
      if constexpr (Format::wide_range) {
#pragma unroll
        for (int strip = 0; strip < strips; ++strip) {
          const uint2 rows = feed.rows(strip);
          sums.template widen<most_octets>(strip, decoder_of(rows.x), decoder_of(rows.y));
        }
      }
      ByteProducts(feed, sums, 0).multiply(sums, feed.stage(0), count, [](int) {});
      const ByteProducts second(feed, sums, 1);
      feed.meet();
      feed.copy_tokens(1);
      feed.begin_refill();
      second.multiply(sums, feed.stage(1), count,
                      [&](int octet) { feed.template refill<most_octets / 2>(octet); });
    } while (feed.end_span());
  }

 private:
  static constexpr int strips = GeneralTile::strips;
  static constexpr int most_octets = most_tokens / 8;
  static constexpr int groups = span_values / 2 / formats::group_values;
  static constexpr int products = groups / 2;
  static constexpr int scale_groups = Format::scale_values / formats::group_values;
  // Codes count from here, which keeps the offsets, and so their rounding errors, small.
  static constexpr int middle = Format::has_minimum ? (Format::largest_code + 1) / 2 : Format::zero;
  // An integer sum that starts at this float's bits is the float plus that sum, which saves a conversion.
  static constexpr float start = 0x1.8p23F;

  struct Row {
    uint32_t codes[groups];
    float steps[groups / scale_groups];
    float corrections[products];  // take `start` back out
    uint32_t offsets;             // the values of code `middle`, as a left operand
  };

  // The reads are volatile, so that they stay between the barriers of their stage.
  struct Octet {
    uint32_t words[groups];
    float scales[2][products];  // of tokens 2j and 2j + 1
    uint32_t sums;

    __device__ __forceinline__ static Octet read(uint32_t tokens) {
      const int lane = threadIdx.x % 32;
      Octet octet;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 words = load_matrices(tokens + place(lane % 8, 4 * i + lane / 8));
        uint4 scales;
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(scales.x), "=r"(scales.y), "=r"(scales.z), "=r"(scales.w)
                     : "r"(tokens + place(lane % 4 * 2 + i, 8)));
        memcpy(octet.words + 4 * i, &words, sizeof(words));
        memcpy(octet.scales[i], &scales, sizeof(scales));
      }
      if constexpr (Format::has_minimum)
        asm volatile("ld.shared.u32 %0, [%1];"
                     : "=r"(octet.sums)
                     : "r"(tokens + place(lane / 4, 9) + lane % 4 * 4));
      return octet;
    }
  };

  // Reads that half of the staged span.
  template <class Feed>
  __device__ __forceinline__ ByteProducts(const Feed& feed, const Sums& sums, int half) {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      const uint2 addresses = feed.rows(strip);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const uint32_t address = side == 0 ? addresses.x : addresses.y;
        read_codes(rows_[strip][side], half, address);
        read_scales(rows_[strip][side], half, address, sums.ranges[strip].factor(side));
      }
    }
  }

  // It calls begin(octet) before each octet, also one that the tile lacks.
  template <class Begin>
  __device__ __forceinline__ void multiply(Sums& sums, uint32_t stage, int count, Begin begin) const {
    // Twice the steps leave no registers for reading ahead.
    constexpr bool reads_ahead = scale_groups > 1;
    Octet next = Octet::read(stage);
#pragma unroll
    for (int octet = 0; octet < most_octets; ++octet) {
      begin(octet);
      if (octet != 0 && 8 * octet >= count) {
#pragma unroll
        for (int later = octet + 1; later < most_octets; ++later) begin(later);
        return;
      }
      const Octet right = reads_ahead || octet == 0 ? next : Octet::read(stage + octet * 8 * pitch);
      if (reads_ahead && octet + 1 < most_octets) next = Octet::read(stage + (octet + 1) * 8 * pitch);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        if constexpr (Format::has_minimum) {
          multiply_f16_short(sums.values[strip] + 4 * octet,
                             {rows_[strip][0].offsets, rows_[strip][1].offsets}, right.sums);
        }
      }
#pragma unroll
      for (int i = 0; i < products * strips; ++i) {
        const int index = i / strips;
        float terms[4];
        multiply_32(terms, rows_[i % strips], index, right.words[2 * index], right.words[2 * index + 1]);
        float* own = sums.values[i % strips] + 4 * octet;
#pragma unroll
        for (int sum = 0; sum < 4; ++sum) own[sum] = fmaf(terms[sum], right.scales[sum % 2][index], own[sum]);
      }
    }
  }

  __device__ __forceinline__ static RowDecoder<Format> decoder_of(uint32_t row) {
    return RowDecoder<Format>(row, threadIdx.x % 4, span_values);
  }

  __device__ __forceinline__ static void read_codes(Row& row, int half, uint32_t address) {
    constexpr int block_groups = Format::block_values / formats::group_values;
    static_assert(Format::largest_code - middle < 128 && middle <= 128);
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      const int group = half * groups + i;
      const WordOfBlock<Chunk<Format>::aligned> block{
          {{}, address + group / block_groups * Format::block_bytes}, static_cast<int>(threadIdx.x % 4)};
      const uint32_t word = block.template codes<Format>(group % block_groups);
      row.codes[i] = (word + (128 - middle) * 0x01010101U) ^ 0x80808080U;
    }
    pin(row.codes);
  }

  // Each of a row's four lanes reads the scales of two groups, in the order of a ByteSpan's sums, and gets
  // the others from its neighbours.
  __device__ __forceinline__ static void read_scales(Row& row, int half, uint32_t address, float factor) {
    static_assert(!Format::wide_range || !Format::has_minimum);
    const int j = threadIdx.x % 4;
    const LaneGroups<Format> own(address, 2 * half + j / 2, span_values);
    float offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const formats::Scales scales = own.scales(j % 2 * 2 + i);
      float step = scales.scale * scales.multiplier * factor / operand_unit<Format>;
      // Only a block of zeros can pass this, and its step must stay finite.
      if constexpr (Format::wide_range) step = fminf(step, 0x1p14F);
      offsets[i] = step * (middle - Format::zero) - scales.minimum * scales.minimum_multiplier;
#pragma unroll
      for (int lane = 0; lane < 4 / scale_groups; ++lane)
        row.steps[(lane % 2 * 4 + 2 * i + lane / 2) / scale_groups] = __shfl_sync(all_lanes, step, lane, 4);
    }
    row.offsets = pack_halves(offsets[0], offsets[1]);
    if constexpr (Format::has_minimum) pin(row.offsets);
#pragma unroll
    for (int index = 0; index < products; ++index) {
      // A step has few enough bits for this to be exact.
      const float steps =
          scale_groups == 2 ? row.steps[index]
                            : row.steps[2 * index / scale_groups] + row.steps[(2 * index + 1) / scale_groups];
      row.corrections[index] = -start * steps;
    }
  }

  // The sums of one product, with the weights' scales.
  __device__ __forceinline__ static void multiply_32(float (&terms)[4], const Row (&rows)[2], int index,
                                                     uint32_t low, uint32_t high) {
#pragma unroll
    for (int i = 0; i < 4; ++i) terms[i] = rows[i / 2].corrections[index];
#pragma unroll
    for (int group = 2 * index; group < 2 * index + 2; group += scale_groups) {
      int sums[4];
#pragma unroll
      for (int& sum : sums) sum = __float_as_int(start);
      if constexpr (scale_groups == 2) {
        multiply_signed_bytes(
            sums,
            {rows[0].codes[group], rows[1].codes[group], rows[0].codes[group + 1], rows[1].codes[group + 1]},
            low, high);
      } else {
        multiply_signed_bytes(sums, {rows[0].codes[group], rows[1].codes[group]},
                              group % 2 == 0 ? low : high);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        terms[i] = fmaf(__int_as_float(sums[i]), rows[i / 2].steps[group / scale_groups], terms[i]);
    }
  }

  Row rows_[strips][2];
};

}  // namespace gatefuse::cuda
