// The general tile kernel's products in f16: a span of a warp's two strips times some octets of tokens.
#pragma once

#include "backends/cuda/matmul/general/memory.h"
#include "backends/cuda/matmul/general/sums.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda {

template <class Format>
class HalfProducts {
 public:
  static constexpr GeneralMemory memory = GeneralMemory::of<Format>(false);
  static constexpr int most_tokens = memory.tokens;
  using Sums = WarpSums<Format, most_tokens>;

  // A token's pieces are swizzled, so that 8 tokens spread over the banks.
  static constexpr int pitch = memory.token_pitch;
  static constexpr int token_pieces = pitch / 16;
  static constexpr bool pairs_are_adjacent = Chunk<Format>::pairs_are_adjacent;

  __device__ __forceinline__ static uint32_t source(uint32_t span, int half, uint32_t piece) {
    return (2 * span + half) * pitch + 16 * piece;
  }
  __device__ __forceinline__ static uint32_t place(uint32_t token, uint32_t piece) {
    return token * pitch + 16 * (piece ^ token % 8);
  }
  // Of the same piece up to three tokens after a multiple of 4.
  __device__ __forceinline__ static uint32_t later_place(uint32_t place, int tokens) {
    return (place ^ 16 * tokens) + tokens * pitch;
  }

  // The count is rounded up to 16.
  template <int octets = 2, class Feed>
  __device__ __forceinline__ static void multiply_item(Feed& feed, Sums& sums, int count) {
    if constexpr (8 * octets < most_tokens) {
      if (count > 8 * octets) return multiply_item<octets + 2>(feed, sums, count);
    }
#pragma unroll 1
    do {
      if constexpr (Format::quantized) {
        multiply_codes<octets>(feed, sums);
      } else {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) multiply_floats<octets>(feed, sums, half);
      }
    } while (feed.end_span());
  }

 private:
  static constexpr int strips = GeneralTile::strips;
  using Decoder = RowDecoder<Format>;
  struct Rows {
    Decoder of[2 * strips];
  };

  // It is straight code, in which the assembler fills the gaps between products with the decoding. The later
  // quarters' codes wait in registers, so that the next span can take their place in shared memory. That has
  // the last quarter to arrive.
  template <int octets, class Feed>
  __device__ __forceinline__ static void multiply_codes(Feed& feed, Sums& sums) {
    // Q4_K's quarters share their words, so all four fit.
    constexpr int first_held = Format::type == Type::q4_k ? 0 : 1;
    const int j = threadIdx.x % 4;
    feed.meet();
    const uint2 upper = feed.rows(0);
    const uint2 lower = feed.rows(1);
    Rows rows{{{upper.x, j, span_values},
               {upper.y, j, span_values},
               {lower.x, j, span_values},
               {lower.y, j, span_values}}};
    feed.copy_tokens(0);
    if constexpr (Format::wide_range) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip)
        sums.template widen<octets>(strip, rows.of[2 * strip], rows.of[2 * strip + 1]);
    }
    const auto read = [&](int quarter) {
#pragma unroll
      for (int i = 0; i < 2 * strips; ++i) rows.of[i].begin(quarter, sums.ranges[i / 2].factor(i % 2));
      return rows;
    };
    const auto multiply = [&](const Rows& own, int quarter) {
      multiply_quarter<octets>(
          sums, feed.stage(quarter / 2), quarter % 2,
          [&](int row, int index) { return own.of[row].operand(quarter, index); },
          [&](int step) { feed.template refill<4 * (3 - first_held)>(4 * (quarter - first_held) + step); });
    };
    const Rows first = read(0);
    if constexpr (first_held == 1) multiply(first, 0);
    const Rows second = read(1);
    const Rows third = read(2);
    const Rows fourth = read(3);
    if constexpr (first_held == 0) pin(first);
    pin(second);
    pin(third);
    pin(fourth);
    feed.begin_refill();
    if constexpr (first_held == 0) multiply(first, 0);
    multiply(second, 1);
    feed.meet();
    feed.copy_tokens(1);
    multiply(third, 2);
    multiply(fourth, 3);
  }

  // Floats wait as operands, which take no more registers.
  template <int octets, class Feed>
  __device__ __forceinline__ static void multiply_floats(Feed& feed, Sums& sums, int half) {
    using Shape = Chunk<Format>;
    const int j = threadIdx.x % 4;
    feed.meet();
    feed.copy_tokens(half);
    uint32_t left[2][2 * strips][8];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      const uint2 rows = feed.rows(strip);
      Decoder parts[2][2] = {{{rows.x, j, Shape::values}, {rows.x + Shape::bytes, j, Shape::values}},
                             {{rows.y, j, Shape::values}, {rows.y + Shape::bytes, j, Shape::values}}};
      if constexpr (Format::wide_range) {
        sums.template widen<octets>(strip, fmaxf(parts[0][0].peak(), parts[0][1].peak()),
                                    fmaxf(parts[1][0].peak(), parts[1][1].peak()));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Decoder& part = parts[i / 2][i % 2];
        part.begin(0, sums.ranges[strip].factor(i / 2));
#pragma unroll
        for (int index = 0; index < 8; ++index)
          left[i % 2][2 * strip + i / 2][index] = part.operand(0, index);
      }
    }
    pin(left);
    feed.begin_refill(half == 1);
#pragma unroll
    for (int quarter = 0; quarter < 2; ++quarter) {
      multiply_quarter<octets>(
          sums, feed.stage(half), quarter, [&](int row, int index) { return left[quarter][row][index]; },
          [&](int step) { feed.template refill<4>(4 * quarter + step); });
    }
  }

  // `quarter` counts within the stage. It calls begin(step) before each of its four steps.
  template <int octets, class Operand, class Begin>
  __device__ __forceinline__ static void multiply_quarter(Sums& sums, uint32_t stage, int quarter,
                                                          Operand operand, Begin begin) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      begin(step);
      uint32_t left[strips][4];
#pragma unroll
      for (int i = 0; i < 4 * strips; ++i)
        left[i / 4][i % 4] = operand(i / 4 * 2 + i % 2, 2 * step + i / 2 % 2);
      const uint32_t tokens =
          stage + quarter * quarter_bytes + place(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
#pragma unroll
      for (int octet = 0; octet < octets; octet += 2) {
        const uint4 right = load_matrices(tokens + octet * 8 * pitch);
#pragma unroll
        for (int strip = 0; strip < strips; ++strip) {
          multiply_f16(sums.values[strip] + 4 * octet, left[strip], right.x, right.y);
          multiply_f16(sums.values[strip] + 4 * octet + 4, left[strip], right.z, right.w);
        }
      }
    }
  }
};

}  // namespace gatefuse::cuda
