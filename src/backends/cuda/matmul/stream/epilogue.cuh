// Adds up the sums of some bands and stores them.
#pragma once

#include "backends/cuda/matmul/stream/items.cuh"
#include "backends/cuda/matmul/stream/results.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda {

// The sums of two rows for two tokens.
class Cell {
 public:
  __device__ __forceinline__ Cell(const StreamArguments& arguments, const StreamMemory& memory, int row,
                                  int pair)
      : arguments_(arguments),
        rows_{row, row + (arguments.epilogue.gated ? 0 : arguments.teams * warp_pairs)},
        places_{memory.tokens[2 * pair], memory.tokens[2 * pair + 1]} {}

  // Before the sums are added up, so that the loads have that time.
  __device__ __forceinline__ void load_extras(int expert) {
    const Epilogue& epilogue = arguments_.epilogue;
#pragma unroll
    for (int side = 0; side < 2; ++side) factors_[side] = epilogue.scales.of(side, expert);
    with_loader([&](auto load_value) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const View& bias = epilogue.biases[side];
        if (bias.data != nullptr && rows_[side] < epilogue.out.columns)
          biases_[side] = load_value(bias.row(expert), bias.type, rows_[side]);
      }
      if (arguments_.residual.data == nullptr) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (exists(i))
          residuals_[i] = load_value(places_[i % 2].residual, arguments_.residual.type, rows_[i / 2]);
      }
    });
  }

  __device__ __forceinline__ void store_part(float4 total) const {
    const float sums[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = arguments_.epilogue.gated ? 2 * blockIdx.x + i / 2 : blockIdx.x;
      if (exists(i))
        store_global(places_[i % 2].out, place * arguments_.part_columns + rows_[i / 2], sums[i]);
    }
  }

  __device__ __forceinline__ void finish(float4 total) const {
    float sums[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(fmaf(sums[i], factors_[i / 2], biases_[i / 2]), arguments_.scale, residuals_[i]);
    store_results(arguments_.epilogue, sums, rows_, {places_[0].out, places_[1].out});
  }

 private:
  __device__ __forceinline__ bool exists(int i) const {
    return rows_[i / 2] < arguments_.epilogue.out.columns && places_[i % 2].out != nullptr;
  }

  // Loads of f32 need no branches, so they are all in flight together.
  template <class Body>
  __device__ __forceinline__ void with_loader(Body body) const {
    if (arguments_.has_f32_extras) {
      body([](const char* row, Type, int index) {
        return __ldcg(reinterpret_cast<const float*>(row) + index);
      });
    } else {
      body([](const char* row, Type type, int index) { return load_early(row, type, index); });
    }
  }

  const StreamArguments& arguments_;
  int rows_[2];
  StreamMemory::Token places_[2];
  float factors_[2] = {1, 1};
  float biases_[2] = {};
  float residuals_[4] = {};
};

// Where the sums wait until they are finished together, as [band][warp][row][pair of tokens]. So a tile with
// few tokens has room for more bands.
class HeldSums {
 public:
  __device__ __forceinline__ HeldSums(const StreamArguments& arguments, uint32_t start, int tokens)
      : arguments_(arguments),
        start_(start),
        pair_bits_(tokens <= 2   ? 0
                   : tokens <= 4 ? 1
                                 : 2) {}

  __device__ __forceinline__ int most_bands() const { return arguments_.held_bands << (2 - pair_bits_); }
  __device__ __forceinline__ uint32_t band_bytes() const { return arguments_.multipliers * warp_bytes(); }
  __device__ __forceinline__ bool has_own() const { return threadIdx.x % 4 >> pair_bits_ == 0; }
  __device__ __forceinline__ uint32_t own() const {
    return start_ + 16 * ((threadIdx.x / 4 << pair_bits_) + threadIdx.x % 4);
  }

  // By all warps that multiply, for `count` bands of a tile from `position` on.
  __device__ __forceinline__ void finish(const StreamMemory& memory, const StreamItems& items, uint32_t tile,
                                         int position, int count) const {
    const int members = arguments_.part_spans;
    const uint32_t cells = count * arguments_.teams * warp_pairs << pair_bits_;
#pragma unroll 1
    for (uint32_t index = pinned(threadIdx.x); index < cells; index += 32 * arguments_.multipliers) {
      const uint32_t strip = index >> pair_bits_ >> 3;
      const uint32_t band = strip * arguments_.teams_reciprocal >> 16;
      const int row = items.band(tile, position + band) * arguments_.band_rows + (index >> pair_bits_) -
                      band * arguments_.teams * warp_pairs;
      Cell cell(arguments_, memory, row, index & ((1 << pair_bits_) - 1));
      if (arguments_.has_extras) cell.load_extras(items.expert(tile));
      uint32_t part = fresh(start_) + 16 * index + strip * (members - 1) * warp_bytes();
      float4 total{};
#pragma unroll 1
      for (int left = members; left > 0; left -= 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i, part += warp_bytes()) {
          if (i < left) total = add_scaled(total, bit_cast<float4>(read_shared_128(part)), 1.0F);
        }
      }
      gridDim.x > 1 ? cell.store_part(total) : cell.finish(total);
    }
  }

 private:
  __device__ __forceinline__ uint32_t warp_bytes() const { return 16 * warp_pairs << pair_bits_; }

  const StreamArguments& arguments_;
  uint32_t start_;
  int pair_bits_;
};

}  // namespace gatefuse::cuda
