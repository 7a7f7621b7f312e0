// What the two attention kernels share.
#pragma once

#include "backends/cpu/attention_kernels.h"
#include "backends/cpu/kernels/stored.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr float hidden = -__builtin_inff();

// For x up to 0. Weights too small to matter are 0, since subnormal products would be slow.
GATEFUSE_INLINE Floats power_of_two(Floats x) {
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  constexpr float coefficients[] = {9.6181291e-3F, 5.5504109e-2F, 0.24022651F, 0.69314718F, 1.0F};
  Floats series = broadcast(1.3333558e-3F);
  for (const float coefficient : coefficients)
    series = multiply_add(series, fraction, broadcast(coefficient));
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127U) << 23);
  return x < -64.0F ? Floats{} : series * power;
}

// Asks for rows a little at a time. They lie too far apart for the hardware to foresee.
struct Prefetcher {
  Rows rows{};
  int64_t row = 0;
  int64_t end = 0;
  int row_bytes = 0;
  int step_bytes = 0;  // of 64 values: a tile's rows then take as many steps as its product has
  int offset = 0;

  GATEFUSE_INLINE void step() {
    if (row >= end) return;
    prefetch_bytes(rows.data, row * rows.stride + offset, step_bytes);
    offset += step_bytes;
    if (offset < row_bytes) return;
    offset = 0;
    ++row;
  }
};

GATEFUSE_INLINE Prefetcher next_tile(const AttentionTile& tile, Rows rows, int first_key) {
  const int end = lesser(first_key + 2 * tile_keys, tile.ends[tile.rows - 1]);
  const int bytes = tile.key_type == Type::f32 ? 4 : 2;
  return {rows, first_key + tile_keys, end, tile.size * bytes, 64 * bytes};
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
