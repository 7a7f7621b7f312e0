// Scales, biases, activates and stores a warp's sums. Sum 4o + 2s + t is side s of the lane's pair, for token
// 8o + 2j + t. Each choice made at run time has a loop of its own, to keep the tests out of the loops.
#pragma once

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/decode_chunk.cuh"

namespace gatefuse::cuda {

template <class Shape>
struct TokenNotes {
  int64_t offsets[Shape::most_tokens];  // of the output rows
  float scales[Shape::most_tokens];
};

template <int tokens>
__device__ __forceinline__ void rescale_sums(float* sums, float first, float second) {
#pragma unroll
  for (int i = 0; i < tokens / 2; ++i) sums[i] *= i % 4 < 2 ? first : second;
}

// Two octets go together, so that their loads overlap.
template <class Shape, class Body>
__device__ __forceinline__ void for_each_octet(int count, Body body) {
#pragma unroll
  for (int octet = 0; octet < Shape::most_tokens / 8; ++octet) {
    if ((octet == 1 || octet % 2 == 0) && octet != 0 && 8 * octet >= count) break;
    body(octet);
  }
}

// Stores pack(first, second) of each token at a column's byte offset.
template <class Shape, class Pack>
__device__ __forceinline__ void store_tokens(const float* sums, const TokenNotes<Shape>& notes, int count,
                                             char* column, Pack pack) {
  const int first = threadIdx.x % 4 * 2;
  for_each_octet<Shape>(count, [&](int octet) {
    const auto offsets = *reinterpret_cast<const longlong2*>(notes.offsets + 8 * octet + first);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const auto value = pack(sums[4 * octet + t], sums[4 * octet + 2 + t]);
      if (8 * octet + t < count - first)
        *reinterpret_cast<decltype(pack(0, 0))*>(column + (t == 0 ? offsets.x : offsets.y)) = value;
    }
  });
}

template <class Shape, class Format>
__device__ __forceinline__ void finish_tile(const Epilogue& epilogue, float* sums,
                                            const RowRanges<Format>& ranges, const TokenNotes<Shape>& notes,
                                            Tile tile, int pair) {
  const View& out = epilogue.out;
  const int count = tile.count;
  const int row = epilogue.gated ? pair : 2 * pair;
  if (row >= out.columns) return;

  float biases[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const View& bias = epilogue.biases[side];
    const int index = epilogue.gated ? row : row + side;
    if (index < bias.columns) biases[side] = load(bias.row(tile.expert), bias.type, index);
  }
  for_each_octet<Shape>(count, [&](int octet) {
    const auto scales = *reinterpret_cast<const float2*>(notes.scales + 8 * octet + threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& sum = sums[4 * octet + i];
      sum = fmaf(sum * ranges.inverse(i / 2), i % 2 == 0 ? scales.x : scales.y, biases[i / 2]);
    }
  });
  if (epilogue.gated) {
    with_activation(epilogue.activation, [&](auto activate) {
      for_each_octet<Shape>(count, [&](int octet) {
#pragma unroll
        for (int i = 4 * octet; i < 4 * octet + 2; ++i) sums[i] = activate(sums[i], sums[i + 2]);
      });
    });
  }

  char* column = out.data + int64_t{row} * (out.type == Type::f32 ? 4 : 2);
  const auto store_all = [&](auto pack) { store_tokens<Shape>(sums, notes, count, column, pack); };
  if (!epilogue.gated && out.vectors) {
    if (out.type == Type::f32) {
      store_all([](float first, float second) { return float2{first, second}; });
    } else if (out.type == Type::f16) {
      store_all([](float first, float second) { return pack_halves(first, second); });
    } else {
      store_all([](float first, float second) { return pack_bfloats(first, second); });
    }
    return;
  }
  const int sides = epilogue.gated || row + 1 == out.columns ? 1 : 2;
#pragma unroll 1
  for (int side = 0; side < sides; ++side, column += out.type == Type::f32 ? 4 : 2) {
    if (out.type == Type::f32) {
      store_all([&](float first, float second) { return side == 0 ? first : second; });
    } else {
      store_all([&](float first, float second) {
        const float value = side == 0 ? first : second;
        return static_cast<uint16_t>(out.type == Type::f16 ? pack_halves(value, 0) : pack_bfloats(value, 0));
      });
    }
  }
}

}  // namespace gatefuse::cuda
