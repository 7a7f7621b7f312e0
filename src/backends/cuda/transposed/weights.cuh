// Brings one span of an expert's rows into shared memory as f16, a stage of 64 rows at a time.
//
// A stage is four panels of swizzled rows of 64 values. Piece i of panel j holds operand i of group j of each
// quarter, which leaves a thread with the sums of 16 neighbouring columns. The rows come in the order of the
// prepared activations.
#pragma once

#include "backends/cuda/matmul/fast_decoders.cuh"
#include "backends/cuda/transposed/arguments.h"
#include "formats/formats.h"

namespace gatefuse::cuda {

template <class Body>
__device__ __forceinline__ void with_packed_format(Type type, Body body) {
  switch (type) {
#define GATEFUSE_CASE(Format)                                                           \
  case formats::Format::type:                                                           \
    if constexpr (formats::Format::quantized || formats::Format::type == Type::f8_e4m3) \
      body(formats::Format{});                                                          \
    break;
    GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_CASE)
#undef GATEFUSE_CASE
    default:
      __builtin_unreachable();
  }
}

// F32, F16 and BF16 are read where they lie. All other formats are copied to shared memory first.
template <bool has_floats>
class WeightSpan {
 public:
  __device__ __forceinline__ WeightSpan(const TransposedArguments& arguments, int expert, int span)
      : arguments_(arguments),
        expert_(expert),
        span_(span),
        values_(min(span_values, arguments.weights.columns - span * span_values)) {
    if constexpr (has_floats) {
      settle_range(peak_of_floats(), 1);
    } else {
      with_packed_format(arguments.weights.type, [&]<class Format>(Format) {
        if constexpr (Format::wide_range) settle_range(peak_of_scales<Format>(), operand_unit<Format>);
      });
    }
  }

  // What the sums must be multiplied by.
  __device__ __forceinline__ float unit() const { return unit_; }

  __device__ __forceinline__ void copy(int stage, uint32_t packed) const {
    if constexpr (has_floats) return;
    const int position = threadIdx.x / 4;
    const char* from = start(row_at(stage, position));
    const uint32_t to = packed + position * arguments_.pitch;
    const int bytes =
        min(int64_t{arguments_.span_bytes}, arguments_.row_bytes - int64_t{span_} * arguments_.span_bytes);
    if (arguments_.whole_pieces) {
      const int shift = shift_of(from);
#pragma unroll 1
      for (int offset = threadIdx.x % 4 * 16; offset < shift + bytes; offset += 64)
        copy_16_async(to + offset, from - shift + offset);
    } else {
#pragma unroll 4
      for (int offset = threadIdx.x % 4; offset < bytes; offset += 4)
        write_shared_8(to + offset, from[offset]);
    }
  }

  __device__ __forceinline__ void decode(int stage, uint32_t packed, uint32_t decoded) const {
    // Eight neighbouring lanes take eight rows, so that their stores share no banks.
    const int position = threadIdx.x / 32 * 8 + threadIdx.x % 8;
    const int j = threadIdx.x % 32 / 8;
    const int row = row_at(stage, position);
    uint32_t operands[4][8];
    if constexpr (has_floats) {
      read_floats(row, j, operands);
    } else {
      const uint32_t address = fresh(packed + position * arguments_.pitch + shift_of(start(row)));
      with_packed_format(arguments_.weights.type,
                         [&]<class Format>(Format) { unpack<Format>(address, j, operands); });
    }
    const uint32_t to = decoded + j * TransposedTile::panel_bytes + position * quarter_bytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      write_shared_128(to + (i ^ position % 8) * 16,
                       {operands[0][i], operands[1][i], operands[2][i], operands[3][i]});
    }
  }

 private:
  // Past the end, the last row stands in, and meets activations of 0.
  __device__ __forceinline__ int row_at(int stage, int position) const {
    const int within = position / 2 % 4 * 16 + position / 16 * 4 + position % 2 * 2 + position / 8 % 2;
    return min(stage * TransposedTile::rows + within, arguments_.rows - 1);
  }
  __device__ __forceinline__ const char* start(int row) const {
    return arguments_.weights.row(expert_, row) + int64_t{span_} * arguments_.span_bytes;
  }
  __device__ __forceinline__ int shift_of(const char* from) const {
    return arguments_.whole_pieces ? reinterpret_cast<uintptr_t>(from) % 16 : 0;
  }

  template <class Format>
  __device__ __forceinline__ void unpack(uint32_t address, int j, uint32_t (&operands)[4][8]) const {
    const auto take = [&](RowDecoder<Format>& decoder, int quarter) {
      decoder.begin(quarter, Format::wide_range ? factor_ : 1.0F);
#pragma unroll
      for (int i = 0; i < 8; ++i) operands[quarter][i] = decoder.operand(quarter, i);
    };
    if constexpr (Format::quantized) {
      RowDecoder<Format> decoder(address, j, values_);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) take(decoder, quarter);
    } else {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        RowDecoder<Format> decoder(address, group_of(Order::interleaved, quarter, j), span_values);
        take(decoder, quarter);
      }
    }
  }

  __device__ __forceinline__ void read_floats(int row, int j, uint32_t (&operands)[4][8]) const {
    const char* from = arguments_.weights.row(expert_, row);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int first =
          span_ * span_values + group_of(Order::interleaved, quarter, j) * formats::group_values;
      float4 fours[4];
      load_fours(arguments_.weights, fours, [&](int i) { return Place{from, first + 4 * i}; });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 scaled = fours[i] * factor_;
        operands[quarter][2 * i] = pack_halves(scaled.x, scaled.z);
        operands[quarter][2 * i + 1] = pack_halves(scaled.y, scaled.w);
      }
    }
  }

  __device__ __forceinline__ float peak_of_floats() const {
    constexpr int step = TransposedTile::threads / 16;
    const int first = span_ * span_values + threadIdx.x % 16 * 4;
    float peak = 0;
    for (int row = threadIdx.x / 16; row < arguments_.rows; row += step) {
      float4 fours[4];
      load_fours(arguments_.weights, fours, [&](int i) {
        return Place{arguments_.weights.row(expert_, row), first + 64 * i};
      });
#pragma unroll
      for (const float4 four : fours) peak = raise_peak(peak, four);
    }
    return peak;
  }

  template <class Format>
  __device__ __forceinline__ float peak_of_scales() const {
    static_assert(!Format::has_minimum && Format::scale_values == Format::block_values);
    constexpr int blocks = span_values / Format::block_values;
    const int block = threadIdx.x % blocks;
    const int rows = block * Format::block_values < values_ ? arguments_.rows : 0;
    float peak = 0;
#pragma unroll 8
    for (int row = threadIdx.x / blocks; row < rows; row += TransposedTile::threads / blocks) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(start(row)) + block * Format::block_bytes;
      peak = fmaxf(peak, Format::scales(formats::PlainBlock(bytes), 0).scale);
    }
    return peak * max(Format::zero, Format::largest_code - Format::zero);
  }

  // A sum runs through all rows, so values that f16 may not hold need one range for all of them.
  __device__ __forceinline__ void settle_range(float own_peak, float operand_unit) {
    __shared__ float peaks[TransposedTile::threads / 32];
    own_peak = warp_peak(own_peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = own_peak;
    __syncthreads();
    const Range range = Range::of(warp_peak(peaks[threadIdx.x % (TransposedTile::threads / 32)]));
    factor_ = range.factor();
    unit_ = range.inverse() * operand_unit;
  }

  const TransposedArguments& arguments_;
  int expert_;
  int span_;
  int values_;
  float factor_ = 1;
  float unit_ = 1;
};

}  // namespace gatefuse::cuda
