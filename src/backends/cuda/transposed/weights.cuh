// Brings one span of an expert's rows into shared memory as f16, a stage of 64 rows at a time.
//
// A stage is four panels of swizzled rows of 64 values. Piece 4h + i of panel j holds operands i and i + 4 of
// group j of quarters 2h and 2h + 1, which leaves two threads with the sums of a whole group. The rows come
// in the order of the prepared activations, and a warp copies the eight that it decodes. Formats are told
// apart at run time, once for each stage.
#pragma once

#include "backends/cuda/matmul/fast_decoders.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/transposed/item.cuh"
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
  __device__ __forceinline__ WeightSpan(const TransposedArguments& arguments, const TransposedItem& item)
      : arguments_(arguments),
        expert_(item.tile.expert),
        span_(item.span),
        values_(min(span_values, arguments.weights.columns - item.span * span_values)),
        bytes_(
            min(int64_t{arguments.span_bytes}, arguments.row_bytes - int64_t{span_} * arguments.span_bytes)),
        // The compiler would otherwise work these out again in each stage.
        start_(unforeseen(arguments.weights.row(expert_) + int64_t{span_} * arguments.span_bytes)),
        copied_row_(unforeseen(row_within(threadIdx.x / 4))),
        decoded_row_(unforeseen(row_within(decoded_position()))) {
    const int first = item.first_stage * TransposedTile::rows;
    const int end = min(item.end_stage * TransposedTile::rows, arguments.rows);
    if constexpr (has_floats) {
      settle_range(peak_of_floats(first, end), 1);
    } else {
      with_packed_format(arguments.weights.type, [&]<class Format>(Format) {
        if constexpr (Format::wide_range)
          settle_range(peak_of_scales<Format>(first, end), operand_unit<Format>);
      });
    }
  }

  // What the sums must be multiplied by.
  __device__ __forceinline__ float unit() const { return unit_; }

  __device__ __forceinline__ void copy(int stage, uint32_t packed) const {
    if constexpr (has_floats) return;
    const int position = threadIdx.x / 4;
    const char* from = start(row_at(stage, copied_row_));
    const uint32_t to = packed + position * arguments_.pitch;
    if (arguments_.whole_pieces) {
      const int shift = shift_of(from);
      const int own = threadIdx.x % 4 * 16;
#pragma unroll
      for (int offset = 0; offset < TransposedTile::most_span_bytes + 15; offset += 64) {
        if (offset < shift + bytes_ - own) copy_16_async(to + own + offset, from - shift + own + offset);
      }
    } else {
#pragma unroll 4
      for (int offset = threadIdx.x % 4; offset < bytes_; offset += 4)
        write_shared_8(to + offset, from[offset]);
    }
  }

  __device__ __forceinline__ void decode(int stage, uint32_t packed, uint32_t decoded) const {
    const int position = decoded_position();
    const int j = threadIdx.x % 32 / 8;
    const int row = row_at(stage, decoded_row_);
    const uint32_t to =
        decoded + j * TransposedTile::panel_bytes + position * quarter_bytes + position % 8 * 16;
    uint32_t operands[2][8];
    const auto put = [&](int quarter) {
      if (quarter % 2 == 0) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        write_shared_128(to ^ (quarter / 2 * 4 + i) * 16,
                         {operands[0][i], operands[0][i + 4], operands[1][i], operands[1][i + 4]});
      }
    };
    if constexpr (has_floats) {
      read_floats(row, j, operands, put);
    } else {
      const uint32_t address = fresh(packed + position * arguments_.pitch + shift_of(start(row)));
      with_packed_format(arguments_.weights.type,
                         [&]<class Format>(Format) { unpack<Format>(address, j, operands, put); });
    }
  }

 private:
  // Eight neighbouring lanes take eight rows, so that their stores share no banks.
  __device__ __forceinline__ static int decoded_position() { return threadIdx.x / 32 * 8 + threadIdx.x % 8; }
  __device__ __forceinline__ static int row_within(int position) {
    return position / 2 % 4 * 16 + position / 16 * 4 + position % 2 * 2 + position / 8 % 2;
  }
  // Past the end, the last row stands in, and meets activations of 0.
  __device__ __forceinline__ int row_at(int stage, int within) const {
    return min(stage * TransposedTile::rows + within, arguments_.rows - 1);
  }
  __device__ __forceinline__ const char* start(int row) const {
    return start_ + static_cast<uint32_t>(row) * arguments_.weights.strides[1];
  }
  __device__ __forceinline__ int shift_of(const char* from) const {
    return arguments_.whole_pieces ? reinterpret_cast<uintptr_t>(from) % 16 : 0;
  }

  // These two call put(quarter) once it is among the operands.
  template <class Format, class Put>
  __device__ __forceinline__ void unpack(uint32_t address, int j, uint32_t (&operands)[2][8], Put put) const {
    static_assert(span_values / Format::block_values * Format::block_bytes <=
                  TransposedTile::most_span_bytes);
    const auto take = [&](RowDecoder<Format>& decoder, int quarter) {
      decoder.begin(quarter, Format::wide_range ? factor_ : 1.0F);
#pragma unroll
      for (int i = 0; i < 8; ++i) operands[quarter % 2][i] = decoder.operand(quarter, i);
      put(quarter);
    };
    if constexpr (Format::quantized) {
      RowDecoder<Format> decoder(address, j, values_);
      if constexpr (Format::wide_range) {
        if (decoder.may_have_zeros()) decoder.drop_zeros();
      }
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

  template <class Put>
  __device__ __forceinline__ void read_floats(int row, int j, uint32_t (&operands)[2][8], Put put) const {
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
        operands[quarter % 2][2 * i] = pack_halves(scaled.x, scaled.z);
        operands[quarter % 2][2 * i + 1] = pack_halves(scaled.y, scaled.w);
      }
      put(quarter);
    }
  }

  __device__ __forceinline__ float peak_of_floats(int first_row, int end_row) const {
    constexpr int step = TransposedTile::threads / 16;
    const int first = span_ * span_values + threadIdx.x % 16 * 4;
    float peak = 0;
    for (int row = first_row + threadIdx.x / 16; row < end_row; row += step) {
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
  __device__ __forceinline__ float peak_of_scales(int first_row, int end_row) const {
    static_assert(!Format::has_minimum && Format::scale_values == Format::block_values);
    constexpr int blocks = span_values / Format::block_values;
    const int block = threadIdx.x % blocks;
    const int rows = block * Format::block_values < values_ ? end_row : 0;
    const int first = first_row + threadIdx.x / blocks;
    constexpr int step = TransposedTile::threads / blocks;
    const auto block_of = [&](int row) {
      return formats::PlainBlock(reinterpret_cast<const uint8_t*>(start(row)) + block * Format::block_bytes);
    };
    const auto counts = [&](int row) { return Format::magnitudes(block_of(row).bytes(1)) != 0; };
    float peak = 0;
    int peak_row = first;
#pragma unroll 8
    for (int row = first; row < rows; row += step) {
      const float scale = Format::scales(block_of(row), 0).scale;
      peak_row = scale > peak ? row : peak_row;
      peak = fmaxf(peak, scale);
    }
    // Blocks of zeros must not count, but reading the codes of every block would be slow.
    if (first < rows && !counts(peak_row)) {
      peak = 0;
#pragma unroll 1
      for (int row = first; row < rows; row += step) {
        if (counts(row)) peak = fmaxf(peak, Format::scales(block_of(row), 0).scale);
      }
    }
    return peak * max(Format::zero, Format::largest_code - Format::zero);
  }

  // A sum runs through all of the item's rows, so values that f16 may not hold need one range for all of
  // them.
  __device__ __forceinline__ void settle_range(float own_peak, float operand_unit) {
    __shared__ float peaks[TransposedTile::threads / 32];
    own_peak = warp_peak(own_peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = own_peak;
    synchronize_some(1, TransposedTile::threads);
    const Range range = Range::of(warp_peak(peaks[threadIdx.x % (TransposedTile::threads / 32)]));
    synchronize_some(1, TransposedTile::threads);  // before the next item's peaks
    factor_ = range.factor();
    unit_ = range.inverse() * operand_unit;
  }

  const TransposedArguments& arguments_;
  int expert_;
  int span_;
  int values_;
  int bytes_;
  const char* start_;
  int copied_row_;  // within a stage
  int decoded_row_;
  float factor_ = 1;
  float unit_ = 1;
};

}  // namespace gatefuse::cuda
