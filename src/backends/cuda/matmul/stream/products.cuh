// A warp's products: one span of 16 rows with that of a tile.
#pragma once

#include "backends/cuda/matmul/decode_chunk.cuh"
#include "backends/cuda/matmul/stream/arguments.h"
#include "backends/cuda/matmul/stream/integer_rows.cuh"
#include "backends/cuda/matmul/stream/mxfp4_rows.cuh"
#include "backends/cuda/matmul/stream/pinned.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "formats/list.h"

namespace gatefuse::cuda {

// Calls `visitor(Format{})` for a quantized format.
template <class Visitor>
__device__ __forceinline__ void visit_quantized(Type format, Visitor visitor) {
  const auto visit = [&]<class Format>(Format known) {
    if constexpr (Format::quantized) {
      visitor(known);
    } else {
      __builtin_unreachable();
    }
  };
  switch (format) {
#define GATEFUSE_CASE(Format) \
  case formats::Format::type: \
    return visit(formats::Format{});
    GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_CASE)
#undef GATEFUSE_CASE
    default:
      __builtin_unreachable();
  }
}

template <class Format>
inline constexpr bool has_whole_blocks = Format::block_values == span_values;

// Whether a lane's four groups are neighbours, and not in the interleaved order.
__device__ __forceinline__ bool takes_neighbours(Type format) { return format == Type::mxfp4; }

// One span of a tile's activations, as the right operands of 16 products. Lane (g, j) holds a group of each
// quarter of token g.
struct TileOperands {
  uint32_t words[32];
  float2 scales;  // that restore tokens 2j and 2j + 1, whose sums this lane gets
};

// Of the lane's four groups in f16, and what that drops. The minimums nearly cancel the codes' mean, which
// would magnify a rounding.
struct GroupMeans {
  uint2 parts[2];

  // The matrix units add up the groups, with the activations as the left operand.
  __device__ __forceinline__ static GroupMeans of(const TileOperands& operands, int lane) {
    constexpr float share = 1.0F / formats::group_values;
    const int column = lane / 4 - 2 * (lane % 4);
    float halves[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t selector = column == i / 4 ? pack_halves(share, share) : 0;
      multiply_f16(halves[i / 2 % 2], operands.words + 4 * i, selector, selector);
    }
    float exact[4];  // of quarters 0, 2, 1 and 3
#pragma unroll
    for (int i = 0; i < 4; ++i) exact[i] = halves[i / 2][i % 2] + halves[i / 2][i % 2 + 2];
    const uint2 rounded{pack_halves(exact[0], exact[1]), pack_halves(exact[2], exact[3])};
    const float2 first = unpack_halves(rounded.x);
    const float2 second = unpack_halves(rounded.y);
    return {{rounded,
             {pack_halves(exact[0] - first.x, exact[1] - first.y),
              pack_halves(exact[2] - second.x, exact[3] - second.y)}}};
  }
};

// The 16 products of two rows that have RowDecoder's `operand`. `begin(row, quarter)` starts each quarter.
template <class Row, class Begin>
__device__ __forceinline__ float4 multiply_rows(Row (&rows)[2], const TileOperands& right, Begin begin) {
  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    uint32_t left[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (step % 4 == 0 && i < 2) begin(i, step / 4);
      left[i] = rows[i % 2].operand(step / 4, step % 4 * 2 + i / 2);
    }
    multiply_f16(sums[step % 2], left, right.words[2 * step], right.words[2 * step + 1]);
  }
  return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
}

__device__ __forceinline__ float4 scale_rows(float4 sums, float first, float second) {
  return sums * float4{first, first, second, second};
}

template <class Format>
__device__ __forceinline__ float4 multiply_whole_blocks(uint2 addresses, int j, const TileOperands& right,
                                                        const GroupMeans& means) {
  IntegerRow<Format> rows[2] = {{addresses.x, j}, {addresses.y, j}};
  float minimums[4] = {};
  if constexpr (Format::has_minimum) {
    const uint32_t left[4] = {rows[0].minimum_multipliers(0), rows[1].minimum_multipliers(0),
                              rows[0].minimum_multipliers(1), rows[1].minimum_multipliers(1)};
#pragma unroll
    for (const uint2 part : means.parts) multiply_f16(minimums, left, part.x, part.y);
  }
  const float4 sums = multiply_rows(rows, right, [&](int row, int quarter) { rows[row].begin(quarter); });
  const float2 first = rows[0].factors();
  const float2 second = rows[1].factors();
  constexpr float unit = 1 / (subnormal_unit * multiplier_boost);
  const float4 total = scale_rows(sums, first.x * unit, second.x * unit);
  if constexpr (!Format::has_minimum) return total;
  constexpr float mean_unit = -formats::group_values / subnormal_unit;
  return {fmaf(minimums[0], first.y * mean_unit, total.x), fmaf(minimums[1], first.y * mean_unit, total.y),
          fmaf(minimums[2], second.y * mean_unit, total.z), fmaf(minimums[3], second.y * mean_unit, total.w)};
}

__device__ __forceinline__ float4 multiply_mxfp4(uint2 addresses, int j, int values,
                                                 const TileOperands& right) {
  const auto multiply = [&](const Mxfp4Scales& scales) {
    Mxfp4Row rows[2] = {{addresses.x, j, scales, 0}, {addresses.y, j, scales, 1}};
    const float4 sums = multiply_rows(rows, right, [&](int row, int quarter) { rows[row].begin(quarter); });
    return scale_rows(sums, scales.factor(0), scales.factor(1));
  };
  const Mxfp4Scales scales(addresses, j, values, false);
  const float4 sums = multiply(scales);
  // The largest exponent may be that of a block of zeros. A branch before the products would hold them up.
  asm volatile("" ::"f"(sums.x), "f"(sums.y), "f"(sums.z), "f"(sums.w));
  if (!__any_sync(all_lanes, scales.loses_bits())) return sums;
  // Or the assembler would keep the decoded operands for this, and spill them.
  addresses = {pinned(addresses.x), pinned(addresses.y)};
  return multiply({addresses, j, values, true});
}

template <class Format>
__device__ __forceinline__ float4 multiply_decoded(uint2 addresses, int j, int values,
                                                   const TileOperands& right) {
  RowDecoder<Format> rows[2] = {{addresses.x, j, values}, {addresses.y, j, values}};
  RowRanges<Format> ranges;
  if constexpr (Format::wide_range) ranges.widen(rows[0].peak(), rows[1].peak(), [](float, float) {});
  const float4 sums =
      multiply_rows(rows, right, [&](int row, int quarter) { rows[row].begin(quarter, ranges.factor(row)); });
  return scale_rows(sums, ranges.inverse(0), ranges.inverse(1));
}

template <class Format>
class SpanProducts {
 public:
  // Only the first `values` of the span count.
  __device__ __forceinline__ SpanProducts(const TileOperands& right, int lane, int values)
      : right_(right), j_(lane % 4), values_(values) {
    if constexpr (has_whole_blocks<Format> && Format::has_minimum) means_ = GroupMeans::of(right, lane);
  }

  // Takes the addresses of the lane's two rows. It gives the sums of the first row with tokens 2j and 2j + 1,
  // and then those of the second.
  __device__ __forceinline__ float4 multiply(uint2 addresses) const {
    if (values_ <= 0) return {};
    const uint2 rows{fresh(addresses.x), fresh(addresses.y)};
    float4 sums;
    if constexpr (has_whole_blocks<Format>) {
      sums = multiply_whole_blocks<Format>(rows, j_, right_, means_);
    } else if constexpr (Format::type == Type::mxfp4) {
      sums = multiply_mxfp4(rows, j_, values_, right_);
    } else {
      sums = multiply_decoded<Format>(rows, j_, values_, right_);
    }
    return sums * float4{right_.scales.x, right_.scales.y, right_.scales.x, right_.scales.y};
  }

 private:
  const TileOperands& right_;
  int j_;
  int values_;
  GroupMeans means_{};
};

}  // namespace gatefuse::cuda
