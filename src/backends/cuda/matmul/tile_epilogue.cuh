// Scales, biases, activates and stores a warp's sums. Sum 4o + 2s + t is side s of the lane's pair, for token
// 8o + 2j + t. It is a loop over batches of tokens, since straight code for all of them would not stay in the
// instruction cache.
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

inline constexpr int batch_octets = 2;
using Batch = float[4 * batch_octets];

// Registers have no run-time index, so this searches for the batch.
template <int low, int high>
__device__ __forceinline__ void take_batch(const float* sums, int index, Batch& batch) {
  if constexpr (low + 1 == high) {
#pragma unroll
    for (int i = 0; i < 4 * batch_octets; ++i)
      asm volatile("mov.f32 %0, %1;" : "=f"(batch[i]) : "f"(sums[4 * batch_octets * low + i]));
  } else if (index < (low + high) / 2) {
    take_batch<low, (low + high) / 2>(sums, index, batch);
  } else {
    take_batch<(low + high) / 2, high>(sums, index, batch);
  }
}

// Stores pack(first, second) of the lane's tokens. `left` counts the tile's tokens from the lane's first on.
template <class Pack>
__device__ __forceinline__ void store_batch(const Batch& batch, char* const (&to)[2 * batch_octets],
                                            int offset, int left, Pack pack) {
#pragma unroll
  for (int i = 0; i < 2 * batch_octets; ++i) {
    const auto value = pack(batch[i / 2 * 4 + i % 2], batch[i / 2 * 4 + i % 2 + 2]);
    if (i / 2 * 8 + i % 2 < left) __stcg(reinterpret_cast<decltype(pack(0, 0))*>(to[i] + offset), value);
  }
}

__device__ __forceinline__ void store_batch(const View& out, int sides, const Batch& batch,
                                            char* const (&to)[2 * batch_octets], int left) {
  if (sides == 2 && out.vectors) {
    if (out.type == Type::bf16) {
      store_batch(batch, to, 0, left, [](float first, float second) { return pack_bfloats(first, second); });
    } else if (out.type == Type::f32) {
      store_batch(batch, to, 0, left, [](float first, float second) { return float2{first, second}; });
    } else {
      store_batch(batch, to, 0, left, [](float first, float second) { return pack_halves(first, second); });
    }
    return;
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side == sides) break;
    const auto store_side = [&](int bytes, auto convert) {
      store_batch(batch, to, side * bytes, left,
                  [&](float first, float second) { return convert(side == 0 ? first : second); });
    };
    if (out.type == Type::bf16) {
      store_side(2, [](float value) { return static_cast<uint16_t>(pack_bfloats(value, 0)); });
    } else if (out.type == Type::f32) {
      store_side(4, [](float value) { return value; });
    } else {
      store_side(2, [](float value) { return static_cast<uint16_t>(pack_halves(value, 0)); });
    }
  }
}

// The memory does the adding, so nothing waits for the old values. Each gets one addend, so the bits are
// fixed.
__device__ __forceinline__ void add_batch(const Batch& batch, char* const (&to)[2 * batch_octets], int left) {
#pragma unroll
  for (int i = 0; i < 2 * batch_octets; ++i) {
    if (i / 2 * 8 + i % 2 >= left) continue;
    const float2 pair{batch[i / 2 * 4 + i % 2], batch[i / 2 * 4 + i % 2 + 2]};
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to[i]), "f"(pair.x), "f"(pair.y));
#else
    asm volatile("red.global.add.f32 [%0], %1;\nred.global.add.f32 [%0 + 4], %2;" ::"l"(to[i]), "f"(pair.x),
                 "f"(pair.y));
#endif
  }
}

// All lanes take part, so that every branch is uniform.
template <class Shape, class Format>
__device__ __forceinline__ void finish_tile(const Epilogue& epilogue, const float* sums,
                                            const RowRanges<Format>& ranges, const TokenNotes<Shape>& notes,
                                            int expert, int count, int pair) {
  const View& out = epilogue.out;
  const int row = epilogue.gated ? pair : 2 * pair;
  float biases[2] = {};
  float factors[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    factors[side] = ranges.inverse(side) * epilogue.scales.of(side, expert);
    const View& bias = epilogue.biases[side];
    if (bias.data != nullptr)
      biases[side] =
          load(bias.row(expert), bias.type, min(epilogue.gated ? row : row + side, bias.columns - 1));
  }
  char* column = out.data + int64_t{row} * (out.type == Type::f32 ? 4 : 2);
  const int sides = epilogue.gated || (!out.vectors && row + 1 == out.columns) ? 1 : 2;
  const int own_count = row < out.columns ? count : 0;

#pragma unroll 1
  for (int index = 0; 8 * batch_octets * index < count; ++index) {
    const int first = 8 * batch_octets * index + threadIdx.x % 4 * 2;
    float2 scales[batch_octets];
    char* to[2 * batch_octets];
#pragma unroll
    for (int octet = 0; octet < batch_octets; ++octet) {
      scales[octet] = *reinterpret_cast<const float2*>(notes.scales + first + 8 * octet);
      const auto offsets = *reinterpret_cast<const longlong2*>(notes.offsets + first + 8 * octet);
      to[2 * octet] = column + offsets.x;
      to[2 * octet + 1] = column + offsets.y;
    }
    Batch batch;
    take_batch<0, Shape::most_tokens / (8 * batch_octets)>(sums, index, batch);
#pragma unroll
    for (int i = 0; i < 4 * batch_octets; ++i) {
      batch[i] = fmaf(batch[i] * factors[i / 2 % 2], i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y,
                      biases[i / 2 % 2]);
    }
    if (epilogue.gated) {
      with_activation(epilogue.activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < 4 * batch_octets; ++i) {
          if (i % 4 < 2) batch[i] = activate(batch[i], batch[i + 2]);
        }
      });
    }
    if (epilogue.adds) {
      add_batch(batch, to, own_count - first);
    } else {
      store_batch(out, sides, batch, to, own_count - first);
    }
  }
}

}  // namespace gatefuse::cuda
