// Attention for too few rows to fill a vector. The lanes run along the head, over the keys as they are
// stored.
#pragma once

#include "backends/cpu/kernels/attention_parts.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// Where the keys, or the values, of a tile lie.
struct TileRows {
  int first;
  const std::byte* rows[tile_keys];

  GATEFUSE_INLINE TileRows(const CacheRows& cache, int begin, int end) : first(begin) {
    rows[0] = cache.at(begin);
    for (int i = 1; i < end - begin; ++i) rows[i] = cache.after(rows[i - 1], begin + i);
  }
  GATEFUSE_INLINE const std::byte* at(int key) const { return rows[key - first]; }
};

// One row against the keys [begin, end) of a tile.
template <class Block>
struct SingleRow {
  static constexpr int together = 4;  // keys

  AttentionTile& tile;
  int row;
  int begin;
  int end;

  // Calls visit(vectors, column, count) with each vector of `together` keys. The last key stands in for
  // missing ones.
  template <class Visit>
  GATEFUSE_INLINE void along_keys(const TileRows& rows, int size, int key, Prefetcher& upcoming,
                                  const Visit& visit) const {
    const std::byte* keys[together];
    for (int i = 0; i < together; ++i) keys[i] = rows.at(lesser(key + i, end - 1));
    for_steps<Block::columns>(0, size, [&](int64_t first, int columns) GATEFUSE_LAMBDA {
      for (int values = 0; values < together * columns; values += 64) upcoming.step();
      Block blocks[together];
#pragma GCC unroll 4
      for (int i = 0; i < together; ++i) blocks[i] = Block::at(keys[i], first);
      for_steps<lanes>(0, columns, [&](int64_t column, int count) GATEFUSE_LAMBDA {
        Floats vectors[together];
#pragma GCC unroll 4
        for (int i = 0; i < together; ++i) vectors[i] = blocks[i].read(column, count);
        visit(vectors, first + column, count);
      });
    });
  }

  void score(const TileRows& keys, float* scores, Prefetcher upcoming) const {
    const float* query = tile.values + row * tile.stride;
    for (int key = begin; key < end; key += together) {
      Floats sums[together] = {};
      along_keys(keys, tile.size, key, upcoming,
                 [&](const Floats* vectors, int64_t column, int count) GATEFUSE_LAMBDA {
                   const Floats part =
                       Stored<Type::f32>::read(reinterpret_cast<const std::byte*>(query), column, count);
#pragma GCC unroll 4
                   for (int i = 0; i < together; ++i) sums[i] = multiply_add(part, vectors[i], sums[i]);
                 });
#pragma GCC unroll 4
      for (int i = 0; i < together; ++i) scores[key - begin + i] = sum_of_lanes(sums[i]);
    }
    for (int i = end - begin; i < tile_keys; ++i) scores[i] = hidden;
  }

  // Turns the scores into weights, and gives the factor by which they change the earlier ones.
  Floats weigh(float* scores) const {
    Floats peaks = broadcast(tile.peaks[row]);
    for (int i = 0; i < tile_keys; i += lanes) peaks = greater(peaks, load<Floats>(scores + i));
    float peak = peaks[0];
    for (int lane = 1; lane < lanes; ++lane) peak = greater(peak, peaks[lane]);
    Floats totals{};
    for (int i = 0; i < tile_keys; i += lanes) {
      const Floats weights = power_of_two((load<Floats>(scores + i) - peak) * tile.scale);
      save(weights, scores + i);
      totals += weights;
    }
    const Floats factor = power_of_two(broadcast((tile.peaks[row] - peak) * tile.scale));
    tile.peaks[row] = peak;
    tile.totals[row] = tile.totals[row] * factor[0] + sum_of_lanes(totals);
    return factor;
  }

  void mix(const TileRows& values, const float* weights, Floats factor, float* result,
           Prefetcher upcoming) const {
    for (int i = 0; i < tile.value_size; i += lanes) save(load<Floats>(result + i) * factor, result + i);
    for (int key = begin; key < end; key += together) {
      Floats own[together];
      for (int i = 0; i < together; ++i) own[i] = broadcast(weights[key - begin + i]);
      along_keys(values, tile.value_size, key, upcoming,
                 [&](const Floats* vectors, int64_t column, int /*count*/) GATEFUSE_LAMBDA {
                   Floats sum = load<Floats>(result + column);
#pragma GCC unroll 4
                   for (int i = 0; i < together; ++i) sum = multiply_add(own[i], vectors[i], sum);
                   save(sum, result + column);
                 });
    }
  }
};

inline void attend_singly(AttentionTile& tile) {
  const int stride = tile.stride;
  const size_t bytes = sizeof(float) * tile.rows * stride;
  memset(tile.scratch, 0, bytes);
  for (int row = 0; row < tile.rows; ++row) {
    tile.peaks[row] = no_peak;
    tile.totals[row] = 0;
  }
  const int end = tile.ends[tile.rows - 1];
  with_cache_block(tile.key_type, [&]<class Block>(Block) GATEFUSE_LAMBDA {
    for (int key = tile.begins[0]; key < end; key += tile_keys) {
      const TileRows keys(tile.k, key, lesser(key + tile_keys, end));
      const TileRows values(tile.v, key, lesser(key + tile_keys, end));
      for (int row = 0; row < tile.rows; ++row) {
        const SingleRow<Block> single{tile, row, greater(key, tile.begins[row]),
                                      lesser(key + tile_keys, tile.ends[row])};
        if (single.begin >= single.end) continue;
        float scores[tile_keys];
        single.score(keys, scores, row == 0 ? next_tile(tile, tile.k, key) : Prefetcher{});
        const Floats factor = single.weigh(scores);
        single.mix(values, scores, factor, tile.scratch + row * stride,
                   row == 0 ? next_tile(tile, tile.v, key) : Prefetcher{});
      }
    }
  });
  memcpy(tile.values, tile.scratch, bytes);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
