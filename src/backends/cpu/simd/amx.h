// AVX-512's vector operations, and AMX's eight tile registers. GCC's intrinsics for those do not tell it what
// memory they read.
#pragma once

#include "backends/cpu/simd/avx512.h"

namespace gatefuse::cpu::amx {

inline constexpr int most_tile_rows = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Also zeroes the tiles.
GATEFUSE_INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

// Spares the system from saving 8 KB whenever it switches threads.
GATEFUSE_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int tile>
GATEFUSE_INLINE void load_tile(const void* data, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(data), "r"(stride), "i"(tile) : "memory");
}

template <int tile>
GATEFUSE_INLINE void store_tile(void* data, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(data), "r"(stride), "i"(tile) : "memory");
}

// sums[row][lane] += the sum over i of the dot product of the BF16 pairs left[row][i] and right[i][lane]
template <int sums, int left, int right>
GATEFUSE_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right));
}

// In each lane, `count` bytes of `target` from byte `to` on are replaced by those of `source` from `from` on.
GATEFUSE_INLINE Words move_bytes(Words target, int to, Words source, int from, int count) {
  const uint64_t mask = (((1U << count) - 1) << to) * 0x1111111111111111ULL;
  const Words selector = lane_starts * 0x01010101U + ((0x03020100U >> (8 * from)) << (8 * to));
  return as_words(_mm512_mask_shuffle_epi8(native(target), mask, native(source), native(selector)));
}

}  // namespace gatefuse::cpu::amx
