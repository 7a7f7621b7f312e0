// What the two attention kernels share.
#pragma once

#include "backends/cpu/attention_kernels.h"
#include "backends/cpu/kernels/stored.h"
#include "formats/q8_0.h"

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

// Reads `columns` values of a key or a value, from a column that is a multiple of that.
template <Type type>
struct CacheBlock {
  static constexpr int columns = 32;
  const std::byte* data;

  GATEFUSE_INLINE static CacheBlock at(const std::byte* row, int first) {
    return {row + first * Stored<type>::bytes};
  }
  GATEFUSE_INLINE Floats read(int64_t column, int count) const {
    return Stored<type>::read(data, column, count);
  }
};

template <>
struct CacheBlock<Type::q8_0> {
  static constexpr int columns = formats::Q8_0::block_values;
  const int8_t* codes;
  Floats scale;

  GATEFUSE_INLINE static CacheBlock at(const std::byte* row, unsigned first) {
    const std::byte* block = row + first / columns * formats::Q8_0::block_bytes;
    return {reinterpret_cast<const int8_t*>(block + sizeof(uint16_t)), broadcast_half(load<uint16_t>(block))};
  }
  GATEFUSE_INLINE Floats read(int64_t column, int /*count*/) const {
    return load_signed_bytes(codes + column) * scale;
  }
};

template <class Body>
GATEFUSE_INLINE void with_cache_block(Type type, const Body& body) {
  if (type == Type::f16) {
    body(CacheBlock<Type::f16>{});
  } else if (type == Type::q8_0) {
    body(CacheBlock<Type::q8_0>{});
  } else if (type == Type::f32) {
    body(CacheBlock<Type::f32>{});
  } else {
    body(CacheBlock<Type::bf16>{});
  }
}

// Asks for rows a little at a time. They lie too far apart for the hardware to foresee.
struct Prefetcher {
  const CacheRows* rows = nullptr;
  const std::byte* row = nullptr;
  int key = 0;
  int end = 0;
  int row_bytes = 0;
  int step_bytes = 0;  // of 64 values: a tile's rows then take as many steps as its product has
  int offset = 0;

  GATEFUSE_INLINE void step() {
    if (key >= end) return;
    prefetch_bytes(row, offset, step_bytes);
    offset += step_bytes;
    if (offset < row_bytes) return;
    offset = 0;
    if (++key < end) row = rows->after(row, key);
  }
};

// As a latent does.
GATEFUSE_INLINE bool values_lie_in_keys(const AttentionTile& tile) {
  return tile.v.data == tile.k.data && tile.v.stride == tile.k.stride &&
         tile.v.page_stride == tile.k.page_stride && tile.value_size <= tile.size;
}

GATEFUSE_INLINE Prefetcher next_tile(const AttentionTile& tile, const CacheRows& rows, int first_key) {
  const int key = first_key + tile_keys;
  const int end = lesser(key + tile_keys, tile.ends[tile.rows - 1]);
  if (key >= end || (&rows == &tile.v && values_lie_in_keys(tile))) return {};
  const Type type = tile.key_type;
  const int step_bytes = type == Type::q8_0 ? 2 * formats::Q8_0::block_bytes : type == Type::f32 ? 256 : 128;
  const int size = &rows == &tile.k ? tile.size : tile.value_size;
  return {&rows, rows.at(key), key, end, size * step_bytes / 64, step_bytes};
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
