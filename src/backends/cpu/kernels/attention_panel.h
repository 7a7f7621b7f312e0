// A lane belongs to one row, so the softmax never sums across a vector, and both products are the same loop:
// a panel of rows times single numbers of the keys, or of the values, which need no transposing.
#pragma once

#include "backends/cpu/kernels/attention_parts.h"

namespace gatefuse::cpu::GATEFUSE_SET {

inline constexpr int widest_panel =
    3;                         // in vectors: with four columns, 12 sums and 4 operands fill 16 registers
inline constexpr int run = 8;  // keys and heads are padded with zeros to whole runs

struct Range {
  int begin;
  int end;
};

// Some columns of some keys or values, as F32. Keys that no row sees are not read, and become zeros.
inline void widen(const AttentionTile& tile, const CacheRows& rows, Range keys, Range columns, float* to,
                  int stride) {
  const int begin = greater(tile.begins[0], keys.begin);
  const int end = tile.ends[tile.rows - 1];
  const int width = columns.end - columns.begin;
  with_cache_block(tile.key_type, [&]<class Block>(Block) GATEFUSE_LAMBDA {
    const std::byte* row = nullptr;
    for (int key = keys.begin; key < keys.end; ++key, to += stride) {
      if (key < begin || key >= end) {
        memset(to, 0, round_up(width, run) * sizeof(float));
        continue;
      }
      if (width % run != 0) memset(to + width / run * run, 0, run * sizeof(float));
      row = key == begin ? rows.at(key) : rows.after(row, key);
      for_steps<Block::columns>(0, width, [&](int64_t first, int values) GATEFUSE_LAMBDA {
        const Block block = Block::at(row, columns.begin + first);
        for_steps<lanes>(0, values, [&](int64_t i, int count) GATEFUSE_LAMBDA {
          save(block.read(i, count), to + first + i);
        });
      });
    }
  });
}

// Up to `widest_panel` vectors of rows, transposed, against the keys [begin, end) of a tile.
template <int vectors>
struct RowPanel {
  static constexpr int width = vectors * lanes;
  static constexpr int columns = vectors == 1 ? 8 : 4;
  using Sums = Floats[columns][vectors];

  AttentionTile& tile;
  int first_row;
  int begin;
  int end;
  Prefetcher upcoming;
  alignas(Floats) float weights[tile_keys * width];
  Floats factors[vectors];  // by which this tile changes the weights before it

  GATEFUSE_INLINE RowPanel(AttentionTile& whole, int row, int first_key)
      : tile(whole),
        first_row(row),
        begin(greater(tile.begins[row] - first_key, 0) / run * run),
        end(round_up(lesser(greater(tile.ends[row + width - 1] - first_key, 0), tile_keys), run)) {}

  // sums[c] += the sum over i of panel[i] * singles[i * step + c * column_step].
  GATEFUSE_INLINE static void multiply(const float* panel, const float* singles, int64_t step,
                                       int64_t column_step, int count, Prefetcher& ahead, Sums& sums) {
    for (int first = 0; first < count; first += run) {
      ahead.step();
#pragma GCC unroll 8
      for (int i = 0; i < run; ++i, panel += width, singles += step) {
        Floats rows[vectors];
#pragma GCC unroll 3
        for (int v = 0; v < vectors; ++v) {
          rows[v] = load<Floats>(panel + v * lanes);
          pin(rows[v]);
        }
#pragma GCC unroll 8
        for (int c = 0; c < columns; ++c) {
          const Floats single = broadcast(singles[c * column_step]);
#pragma GCC unroll 3
          for (int v = 0; v < vectors; ++v) {
            sums[c][v] = multiply_add(rows[v], single, sums[c][v]);
            pin(sums[c][v]);
          }
        }
      }
    }
  }

  template <class Visit>
  GATEFUSE_INLINE static void for_sums(const Visit& visit) {
#pragma GCC unroll 8
    for (int c = 0; c < columns; ++c) {
#pragma GCC unroll 3
      for (int v = 0; v < vectors; ++v) visit(c, v, c * width + v * lanes);
    }
  }

  // `keys` starts at the first of the range.
  __attribute__((noinline)) void score(const float* queries, const float* keys, Range range) {
    const int size = round_up(tile.size, run);
    const int stride = tile.stride;
    Prefetcher ahead = upcoming;
    for (int key = range.begin; key < range.end; key += columns, keys += columns * stride) {
      Sums sums;
      for_sums([&](int c, int v, int) GATEFUSE_LAMBDA { sums[c][v] = Floats{}; });
      multiply(queries, keys, 1, stride, size, ahead, sums);
      for_sums([&](int c, int v, int place)
                   GATEFUSE_LAMBDA { save(sums[c][v], weights + key * width + place); });
    }
    upcoming = ahead;
  }

  void hide(int first_key) {
    if (tile.begins[first_row + width - 1] <= first_key + begin && tile.ends[first_row] >= first_key + end)
      return;
    for (int v = 0; v < vectors; ++v) {
      const Integers begins = load<Integers>(tile.begins + first_row + v * lanes) - first_key;
      const Integers ends = load<Integers>(tile.ends + first_row + v * lanes) - first_key;
      for (int key = begin; key < end; ++key) {
        float* score = weights + key * width + v * lanes;
        save((begins <= key) & (ends > key) ? load<Floats>(score) : broadcast(hidden), score);
      }
    }
  }

  // Turns the scores into weights. A key that a row does not see leaves the row's bits as they are.
  __attribute__((noinline)) void weigh() {
    const float scale = tile.scale;
    float* const first = weights + begin * width;
    float* const last = weights + end * width;
    Floats peaks[vectors];
    Floats totals[vectors];
    for (int v = 0; v < vectors; ++v) peaks[v] = load<Floats>(tile.peaks + first_row + v * lanes);
    for (const float* scores = first; scores < last; scores += width) {
      for (int v = 0; v < vectors; ++v) peaks[v] = greater(peaks[v], load<Floats>(scores + v * lanes));
    }
    for (int v = 0; v < vectors; ++v) {
      factors[v] = power_of_two((load<Floats>(tile.peaks + first_row + v * lanes) - peaks[v]) * scale);
      save(peaks[v], tile.peaks + first_row + v * lanes);
      totals[v] = Floats{};
    }
    for (float* scores = first; scores < last; scores += width) {
#pragma GCC unroll 3
      for (int v = 0; v < vectors; ++v) {
        const Floats weight = power_of_two((load<Floats>(scores + v * lanes) - peaks[v]) * scale);
        save(weight, scores + v * lanes);
        totals[v] += weight;
      }
    }
    for (int v = 0; v < vectors; ++v) {
      float* total = tile.totals + first_row + v * lanes;
      save(multiply_add(load<Floats>(total), factors[v], totals[v]), total);
    }
  }

  // `values` starts at key `begin`, and both it and `results` at the first of `count` columns.
  __attribute__((noinline)) void mix(const float* values, int stride, int count, float* results) {
    Prefetcher ahead = upcoming;
    for (int column = 0; column < count; column += columns, results += columns * width) {
      Sums sums;
      for_sums([&](int c, int v, int) GATEFUSE_LAMBDA { sums[c][v] = Floats{}; });
      multiply(weights + begin * width, values + column, stride, 1, end - begin, ahead, sums);
      for_sums([&](int c, int v, int place) GATEFUSE_LAMBDA {
        save(multiply_add(load<Floats>(results + place), factors[v], sums[c][v]), results + place);
      });
    }
    upcoming = ahead;
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
