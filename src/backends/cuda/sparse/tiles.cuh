// What the two steps of sparse attention share: tiles of 16 rows of f16 in shared memory, which one warp
// gathers from a cache and multiplies on the tensor cores.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/page_table.h"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "formats/q8_0.h"
#include "ops/sparse_attention.h"

namespace gatefuse::cuda::sparse {

inline constexpr int tile_rows = 16;
inline constexpr int warps = 4;
inline constexpr int threads = 32 * warps;

// An odd number of 16 bytes, which spreads the rows over all banks.
GATEFUSE_INLINE constexpr int pitch_of(int size) { return 2 * size + 16; }
GATEFUSE_INLINE constexpr int tile_bytes(int size) { return tile_rows * pitch_of(size); }

struct Cache {
  const char* data;
  int64_t page_stride, token_stride, head_stride;
  bool is_packed;
  bool is_aligned;  // F16 that can be copied 16 bytes at a time

  static Cache of(const Tensor& cache) {
    const auto [page, token, head, unused] = cache.strides;
    const bool is_packed = cache.type == Type::q8_0;
    return {static_cast<const char*>(cache.data),
            page,
            token,
            head,
            is_packed,
            !is_packed && (reinterpret_cast<uintptr_t>(cache.data) | page | token | head) % 16 == 0};
  }
};

// Where a lane's key lies. A negative page stands for none, which reads as zeros.
struct KeyPlace {
  int page = -1;
  int row = 0;

  __device__ __forceinline__ static KeyPlace at(const PageTable& table, int slot, int position) {
    if (position < 0) return {};
    return {table.page_to_read(table.entry(slot, position)), table.within_page(position)};
  }
};

// Eight values of a row as they are stored, at any even address.
struct Octet {
  uint16_t shorts[8];

  __device__ __forceinline__ void fetch(const char* row, bool is_packed, int index) {
    using formats::Q8_0;
    const auto* from =
        reinterpret_cast<const uint16_t*>(row + (is_packed ? index / 4 * Q8_0::block_bytes : 16 * index));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!is_packed) shorts[i] = from[i];
      if (is_packed && i < 4) shorts[i] = from[1 + index % 4 * 4 + i];
      if (is_packed && i == 4) shorts[i] = from[0];
    }
  }

  __device__ __forceinline__ uint4 halves(bool is_packed) const {
    const auto pair = [&](int i) {
      if (!is_packed) return shorts[2 * i] | uint32_t{shorts[2 * i + 1]} << 16;
      // Under these exponents, a code plus 128 reads as 1152 more than the code.
      const auto raised = bit_cast<half2>(__byte_perm(shorts[i] ^ 0x8080U, 0x64646464U, 0x4140));
      return bit_cast<uint32_t>(
          __hmul2(__hsub2(raised, __float2half2_rn(1152)), __half2half2(__ushort_as_half(shorts[4]))));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

template <bool is_packed>
__device__ __forceinline__ void convert_rows(uint32_t to, uint64_t own_row, int size) {
  constexpr int together = is_packed ? 8 : 2;  // rows whose loads are in flight
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 0; first < tile_rows; first += together) {
    Octet octets[together] = {};
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const auto* row = reinterpret_cast<const char*>(__shfl_sync(all_lanes, own_row, first + i));
      if (row != nullptr && 8 * lane < size) octets[i].fetch(row, is_packed, lane);
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (8 * lane < size) write_shared_128(to + (first + i) * pitch_of(size), octets[i].halves(is_packed));
    }
  }
}

// Starts to fill a tile with the rows that the first 16 lanes name, as one group of copies.
__device__ __forceinline__ void gather_tile(uint32_t tile, const Cache& cache, KeyPlace place, int head,
                                            int size) {
  const int lane = threadIdx.x % 32;
  const uint64_t own_row = place.page < 0
                               ? 0
                               : reinterpret_cast<uint64_t>(cache.data) + place.page * cache.page_stride +
                                     place.row * cache.token_stride + head * cache.head_stride;
  const uint32_t to = tile + 16 * lane;
  if (cache.is_aligned) {
#pragma unroll
    for (int i = 0; i < tile_rows; ++i) {
      const auto* row = reinterpret_cast<const char*>(__shfl_sync(all_lanes, own_row, i));
      if (8 * lane < size)
        copy_part_of_16_async(to + i * pitch_of(size), row != nullptr ? row + 16 * lane : cache.data,
                              row != nullptr ? 16 : 0);
    }
  } else if (cache.is_packed) {
    convert_rows<true>(to, own_row, size);
  } else {
    convert_rows<false>(to, own_row, size);
  }
  commit_copies();
}

// The whole block fills tiles that follow each other. row_of(index) is null for a row of zeros.
template <class Locate>
__device__ __forceinline__ void load_queries(uint32_t tiles, int count, const View& q, Locate row_of) {
  const int quads = q.columns / 4;
#pragma unroll 4
  for (int index = threadIdx.x; index < count * tile_rows * quads; index += threads) {
    const char* row = row_of(index / quads);
    const float4 value = row != nullptr ? load_four(q, row, 4 * (index % quads)) : float4{};
    write_shared_64(tiles + index / quads * pitch_of(q.columns) + 8 * (index % quads),
                    {pack_halves(value.x, value.y), pack_halves(value.z, value.w)});
  }
}

// What a lane adds to the address of 16 columns of a tile, for load_matrices.
__device__ __forceinline__ uint32_t matrix_offset(int size) {
  return threadIdx.x % 16 * pitch_of(size) + threadIdx.x % 32 / 16 * 16;
}

// sums[half] += the queries times keys 8 half to 8 half + 7, laid out as mma.cuh says.
__device__ __forceinline__ void multiply_tiles(uint32_t queries, uint32_t keys, int size,
                                               float (&sums)[2][4]) {
#pragma unroll 4
  for (int offset = 0; offset < 2 * size; offset += 32) {
    const uint4 q = load_matrices(queries + matrix_offset(size) + offset);
    const uint4 k = load_matrices(keys + matrix_offset(size) + offset);
    const uint32_t left[4] = {q.x, q.y, q.z, q.w};
    multiply_f16(sums[0], left, k.x, k.z);
    multiply_f16(sums[1], left, k.y, k.w);
  }
}

}  // namespace gatefuse::cuda::sparse
