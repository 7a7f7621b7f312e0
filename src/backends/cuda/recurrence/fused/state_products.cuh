// The two large products of the scan, by single warps or by Hopper's four at once. A warp holds 16 columns of
// a state, transposed.
//   read:   results += (factor state) [K | Q]^T
//   update: state = factor state + corrections K
#pragma once

#include "backends/cuda/attention/products.cuh"
#include "backends/cuda/recurrence/fused/products.cuh"

namespace gatefuse::cuda::delta {

inline constexpr int copying_threads = 128;  // the first of a block
inline constexpr int token_tiles = chunk_tokens / 8;
inline constexpr int token_steps = chunk_tokens / 16;

template <class Object>
__device__ __forceinline__ void copy_async(Object& to, const Object& from) {
  const uint32_t address = shared_address(&to);
#pragma unroll 4
  for (int offset = threadIdx.x * 16; offset < sizeof(Object); offset += copying_threads * 16)
    copy_16_async(address + offset, reinterpret_cast<const char*>(&from) + offset);
}

template <int key_size>
struct WarpTile {
  static constexpr int size = key_size;
  KeyTile<size> tile;

  __device__ __forceinline__ void fetch(const KeyTile<size>& from) { copy_async(tile, from); }
  __device__ __forceinline__ static void publish() {}

  __device__ __forceinline__ void read(const Sums (&state)[size / 8], float factor,
                                       Sums (&results)[2 * token_tiles]) const {
    const TileReader<size> reader{shared_address(&tile)};
#pragma unroll
    for (int step = 0; step < size / 16; ++step) {
      multiply_split<2 * token_tiles>(results, Left::of(state[2 * step], state[2 * step + 1], factor),
                                      [&](int i) { return reader.along_rows(8 * i, 16 * step); });
    }
  }

  // The change is summed apart, since the matrix units round towards zero and would wear the state down.
  __device__ __forceinline__ void update(Sums (&state)[size / 8], float factor,
                                         const Left (&corrections)[token_steps]) const {
    const TileReader<size> reader{shared_address(&tile)};
#pragma unroll
    for (int first = 0; first < size / 8; first += 4) {
      Sums change[4] = {};
#pragma unroll
      for (int step = 0; step < token_steps; ++step) {
        multiply_split<4>(change, corrections[step],
                          [&](int i) { return reader.along_columns(16 * step, 8 * (first + i)); });
      }
#pragma unroll
      for (int i = 0; i < 16; ++i)
        state[first + i / 4][i % 4] = fmaf(state[first + i / 4][i % 4], factor, change[i / 4][i % 4]);
    }
  }
};

struct alignas(1024) WarpgroupTile {
  static constexpr int size = usual_size;
  static constexpr int rows = 2 * chunk_tokens;
  using Panel = uint4[rows][8];  // 64 columns, with the 128-byte swizzle
  Panel panels[2][size / 64];    // the high parts, and the low ones

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ __forceinline__ void fetch(const KeyTile<size>& from) {
    static_assert(sizeof(panels) / rows == 32 * sizeof(uint4), "a warp copies a row");
    const int piece = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < rows; i += copying_threads / 32) {
      const int row = i + threadIdx.x / 32;
      copy_16_async(shared_address(&panels[piece / 16][piece / 8 % 2][row][(piece ^ row) % 8]),
                    reinterpret_cast<const uint4*>(&from.rows[row]) + piece);
    }
  }

  __device__ __forceinline__ static void publish() { fence_for_wgmma(); }

  // The right operand has the inner index along its rows.
  __device__ __forceinline__ static void read_step(float (&sums)[32], const uint32_t (&left)[4],
                                                   uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" GATEFUSE_SUMS_64
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : GATEFUSE_SIXTEEN("+f", sums, 0), GATEFUSE_SIXTEEN("+f", sums, 16)
                 : GATEFUSE_FOUR("r", left, 0), "l"(right));
  }

  __device__ __forceinline__ void read(const Sums (&state)[size / 8], float factor,
                                       Sums (&results)[2 * token_tiles]) const {
    using namespace attention;
    auto& sums = reinterpret_cast<float(&)[32]>(results);
    pin(sums);
#pragma unroll
    for (int step = 0; step < size / 16; ++step) {
      Left left = Left::of(state[2 * step], state[2 * step + 1], factor);
      pin(left.high);
      pin(left.low);
      const auto part = [&](int index) {
        return describe_tile(shared_address(panels),
                             (index * 2 + step / 4) * sizeof(Panel) / 16 + step % 4 * 2);
      };
      open_products();
      read_step(sums, left.low, part(0));
      read_step(sums, left.high, part(1));
      read_step(sums, left.high, part(0));
      close_products();
      // Without a wait, the compiler splits the whole state before it starts most products.
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
    await_products<0>(sums);
  }

  __device__ __forceinline__ void update(Sums (&state)[size / 8], float factor,
                                         Left (&corrections)[token_steps]) const {
    using namespace attention;
    float change[size / 2] = {};
    pin(change);
#pragma unroll
    for (Left& left : corrections) {
      pin(left.high);
      pin(left.low);
    }
    open_products();
#pragma unroll
    for (int step = 0; step < token_steps; ++step) {
      const auto part = [&](int index) {
        return describe_tile(shared_address(panels), index * sizeof(panels[0]) / 16 + step * 16 * 8,
                             sizeof(Panel));
      };
      mix_step<Type::f16>(change, corrections[step].low, part(0));
      mix_step<Type::f16>(change, corrections[step].high, part(1));
      mix_step<Type::f16>(change, corrections[step].high, part(0));
    }
    close_products();
    await_products<0>(change);
#pragma unroll
    for (int i = 0; i < size / 2; ++i) state[i / 4][i % 4] = fmaf(state[i / 4][i % 4], factor, change[i]);
  }
#endif
};

}  // namespace gatefuse::cuda::delta
