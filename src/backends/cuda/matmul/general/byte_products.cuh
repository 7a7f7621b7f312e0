// The general tile kernel's products in 8-bit integers: a span of 16 rows of codes times 8 tokens' ByteSpans.
//
// A product takes 32 values, and lane (g, j) holds word j of each of its groups. The scales of both sides are
// applied to its sums. What is left of the minimums takes one product of halves for the whole span.
#pragma once

#include "backends/cuda/matmul/decode_chunk.cuh"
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

template <class Format>
class ByteRows {
 public:
  // `rows` are the addresses of the lane's two rows. It calls rescale(first, second) if their ranges grow.
  template <class Rescale>
  __device__ __forceinline__ ByteRows(uint2 rows, RowRanges<Format>& ranges, Rescale rescale) {
    const uint32_t addresses[2] = {fresh(rows.x), fresh(rows.y)};
    if constexpr (Format::wide_range) {
      const auto peak = [&](int side) {
        return RowDecoder<Format>(addresses[side], threadIdx.x % 4, span_values).peak();
      };
      ranges.widen(peak(0), peak(1), rescale);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      read_codes(side, addresses[side]);
      read_scales(side, addresses[side], ranges.factor(side));
    }
    // The stage is filled anew before these are used, so the compiler must not put off reading them.
#pragma unroll
    for (auto& words : codes_) asm volatile("" : "+r"(words[0]), "+r"(words[1]));
    if constexpr (Format::has_minimum) {
#pragma unroll
      for (uint32_t& word : offsets_) asm volatile("" : "+r"(word));
    }
  }

  // `tokens` is the address of the first of 8 ByteSpans, which lie ByteTile::pitch apart.
  __device__ __forceinline__ void multiply(float* sums, uint32_t tokens) const {
    const int lane = threadIdx.x % 32;
    const uint32_t codes = tokens + lane % 8 * ByteTile::pitch + lane / 8 * 16;
    const uint32_t scales = tokens + lane % 4 * 2 * ByteTile::pitch + offsetof(ByteSpan, scales);
#pragma unroll
    for (int first = 0; first < products; first += 4) {
      const uint4 right[2] = {load_matrices(codes + 32 * first), load_matrices(codes + 32 * first + 64)};
      const uint4 both[2] = {read_shared_128(scales + 4 * first),
                             read_shared_128(scales + 4 * first + ByteTile::pitch)};
      const auto* words = reinterpret_cast<const uint32_t*>(right);
      const auto* token_scales = reinterpret_cast<const float*>(both);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float terms[4];
        multiply_32(terms, first + index, words[2 * index], words[2 * index + 1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = fmaf(terms[i], token_scales[i % 2 * 4 + index], sums[i]);
      }
    }
    if constexpr (Format::has_minimum) {
      const uint2 right =
          read_shared_64(tokens + lane / 4 * ByteTile::pitch + offsetof(ByteSpan, sums) + lane % 4 * 8);
      multiply_f16(sums, offsets_, right.x, right.y);
    }
    // The compiler must not put off reading the scales until the tokens' stage is released.
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]));
  }

 private:
  static constexpr int groups = span_values / formats::group_values;
  static constexpr int products = groups / 2;
  static constexpr int scale_groups = Format::scale_values / formats::group_values;
  // Codes count from here, which keeps the offsets, and so their rounding errors, small.
  static constexpr int middle = Format::has_minimum ? (Format::largest_code + 1) / 2 : Format::zero;
  // An integer sum that starts at this float's bits is the float plus that sum, which saves a conversion.
  static constexpr float start = 0x1.8p23F;

  __device__ __forceinline__ void read_codes(int side, uint32_t address) {
    constexpr int block_groups = Format::block_values / formats::group_values;
    static_assert(Format::largest_code - middle < 128 && middle <= 128);
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const WordOfBlock<Chunk<Format>::aligned> block{
          {{}, address + group / block_groups * Format::block_bytes}, static_cast<int>(threadIdx.x % 4)};
      const uint32_t word = block.template codes<Format>(group % block_groups);
      codes_[group][side] = (word + (128 - middle) * 0x01010101U) ^ 0x80808080U;
    }
  }

  // Each of a row's four lanes reads the scales of four groups, and gets the others from its neighbours.
  __device__ __forceinline__ void read_scales(int side, uint32_t address, float factor) {
    static_assert(!Format::wide_range || !Format::has_minimum);
    const LaneGroups<Format> own(address, threadIdx.x % 4, span_values);
    float offsets[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const formats::Scales scales = own.scales(quarter);
      const float step = scales.scale * scales.multiplier * factor / operand_unit<Format>;
      offsets[quarter] = step * (middle - Format::zero) - scales.minimum * scales.minimum_multiplier;
#pragma unroll
      for (int j = 0; j < 4; j += scale_groups)
        steps_[group_of(Order::interleaved, quarter, j) / scale_groups][side] =
            __shfl_sync(all_lanes, step, j, 4);
    }
    offsets_[side] = pack_halves(offsets[0], offsets[1]);
    offsets_[2 + side] = pack_halves(offsets[2], offsets[3]);
#pragma unroll
    for (int index = 0; index < products; ++index) {
      // A step has few enough bits for this to be exact.
      const float steps = scale_groups == 2 ? steps_[index][side]
                                            : steps_[2 * index / scale_groups][side] +
                                                  steps_[(2 * index + 1) / scale_groups][side];
      corrections_[index][side] = -start * steps;
    }
  }

  // The sums of one product, with the weights' scales.
  __device__ __forceinline__ void multiply_32(float (&terms)[4], int index, uint32_t low,
                                              uint32_t high) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) terms[i] = corrections_[index][i / 2];
#pragma unroll
    for (int group = 2 * index; group < 2 * index + 2; group += scale_groups) {
      int sums[4];
#pragma unroll
      for (int& sum : sums) sum = __float_as_int(start);
      if constexpr (scale_groups == 2) {
        multiply_signed_bytes(
            sums, {codes_[group][0], codes_[group][1], codes_[group + 1][0], codes_[group + 1][1]}, low,
            high);
      } else {
        multiply_signed_bytes(sums, {codes_[group][0], codes_[group][1]}, group % 2 == 0 ? low : high);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        terms[i] = fmaf(__int_as_float(sums[i]), steps_[group / scale_groups][i / 2], terms[i]);
    }
  }

  // The last index is the side.
  uint32_t codes_[groups][2];
  float steps_[groups / scale_groups][2];
  float corrections_[products][2];  // take `start` back out
  uint32_t offsets_[4];             // the values of code `middle`, as a left operand
};

}  // namespace gatefuse::cuda
