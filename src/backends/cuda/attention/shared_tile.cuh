// Rows of 16-bit values in shared memory, for ldmatrix. Piece p (16 bytes) of row r lies at p ^ (r % 8).
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/attention/streaming.cuh"
#include "formats/q8_0.h"

namespace gatefuse::cuda::attention {

// Eight values of any type and alignment, times a sign, with zeros from `columns` on.
template <Type type>
static __device__ __noinline__ uint4 convert_eight(const char* row, Type from, bool aligned, int column,
                                                   int columns, float sign) {
  float4 values[2];
  if (from == Type::q8_0) {
    using formats::Q8_0;
    const char* block = row + column / Q8_0::block_values * Q8_0::block_bytes;
    const auto* codes = reinterpret_cast<const char2*>(block + 2 + column % Q8_0::block_values);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] = make_float4(codes[2 * i].x, codes[2 * i].y, codes[2 * i + 1].x, codes[2 * i + 1].y) *
                  load(block, Type::f16, 0);
    }
  } else {
    load_fours({nullptr, {}, from, columns, aligned}, values, [&](int i) {
      return Place{row, column + 4 * i};
    });
  }
  const float4 low = values[0] * sign;
  const float4 high = values[1] * sign;
  return {pack<type>(low.x, low.y), pack<type>(low.z, low.w), pack<type>(high.x, high.y),
          pack<type>(high.z, high.w)};
}

template <int size>
__device__ __forceinline__ uint32_t piece_offset(int row, int piece) {
  return row * size * 2 + (piece ^ row % 8) * 16;
}

// The place of a lane's piece, `step` times 16 columns further on.
__device__ __forceinline__ uint32_t step_along(uint32_t offset, int step) {
  return (offset ^ step % 4 * 32) + step / 4 * 128;
}

// Whether the keys and values may land as BF16, which `convert_landed` then rounds.
template <Type type>
__device__ __forceinline__ bool lands_as_bfloats(const Heads& source) {
  return type == Type::f16 && source.type == Type::bf16 && source.aligned;
}

// From BF16 to F16, in place.
__device__ __forceinline__ void convert_landed_piece(uint32_t piece) {
  const auto convert = [](uint32_t pair) {
    const float2 values = unpack_bfloats(pair);
    return pack_halves(values.x, values.y);
  };
  uint4& words = shared_object<uint4>(piece);
  words = {convert(words.x), convert(words.y), convert(words.z), convert(words.w)};
}

// A thread takes the pieces that it copied, so it needs no barrier first.
template <int size, int rows, int threads>
__device__ __forceinline__ void convert_landed(uint32_t tile) {
  constexpr int pieces = size / 8;
#pragma unroll 2
  for (int row = threadIdx.x / pieces; row < rows; row += threads / pieces)
    convert_landed_piece(tile + piece_offset<size>(row, threadIdx.x % pieces));
}

// The block starts to copy a tile from the aligned rows at locate(row), with zeros outside the `present` rows
// and beyond `columns` columns.
template <int size, int rows, int threads, class Reads, class Locate>
__device__ __forceinline__ void copy_tile(uint32_t tile, Span present, int columns, Reads reads,
                                          Locate locate) {
  constexpr int pieces = size / 8;
  constexpr int pass_rows = threads / pieces;
  const int piece = threadIdx.x % pieces;
  const int own_row = threadIdx.x / pieces;
  if (8 * piece >= columns) present.end = 0;
  present = present.from(own_row);
#pragma unroll
  for (int i = 0; i < rows / pass_rows; ++i) {
    const uint32_t target = tile + piece_offset<size>(own_row + i * pass_rows % 8, piece);
    reads.copy(target + i * pass_rows / 8 * 8 * size * 2, locate(own_row + i * pass_rows) + 16 * piece,
               present.holds(i * pass_rows) ? 16 : 0);
  }
}

// The same in less code and more time, for rows of any kind. Unless it `copies`, it converts them. All lanes
// call `locate` together.
template <Type type, int size, int rows, int threads, class Locate>
__device__ __forceinline__ void gather_tile(uint32_t tile, const Heads& source, Span present, float sign,
                                            bool copies, Locate locate) {
  constexpr int pieces = size / 8;
  const int piece = threadIdx.x % pieces;
  if (8 * piece >= source.size) present.end = 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += threads / pieces) {
    const int row = first + threadIdx.x / pieces;
    const char* from = locate(row);
    const uint32_t target = tile + piece_offset<size>(row, piece);
    if (copies) {
      copy_part_of_16_async(target, from + 16 * piece, present.holds(row) ? 16 : 0);
    } else {
      shared_object<uint4>(target) =
          present.holds(row)
              ? convert_eight<type>(from, source.type, source.aligned, 8 * piece, source.size, sign)
              : uint4{};
    }
  }
}

}  // namespace gatefuse::cuda::attention
