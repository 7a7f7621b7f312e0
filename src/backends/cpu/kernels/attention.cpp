// Attention with a running softmax, over tiles of keys at fixed positions.
#include "backends/cpu/kernels/attention_panel.h"
#include "backends/cpu/kernels/attention_singly.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

// The parts of a tile's scratch memory. Queries and results lie as [panel][size][rows of the panel].
struct Scratch {
  float* keys;
  float* values;
  float* queries;
  float* results;
};

// One of several panels, which share a tile that is already widened.
template <int vectors>
void attend_panel(AttentionTile& tile, const Scratch& scratch, int first_row, int first_key) {
  RowPanel<vectors> panel(tile, first_row, first_key);
  if (panel.begin >= panel.end) return;
  const bool is_last = first_row + panel.width >= tile.rows;
  const int stride = tile.stride;
  if (is_last) panel.upcoming = next_tile(tile, tile.k, first_key);
  panel.score(scratch.queries + first_row * round_up(tile.size, run), scratch.keys + panel.begin * stride,
              {panel.begin, panel.end});
  panel.hide(first_key);
  panel.weigh();
  if (is_last) panel.upcoming = next_tile(tile, tile.v, first_key);
  panel.mix(scratch.values + panel.begin * stride, stride, tile.value_size,
            scratch.results + first_row * round_up(tile.value_size, run));
}

// The only panel widens a strip at a time, which stays in the first-level cache. The bits are the same.
template <int vectors>
void attend_alone(AttentionTile& tile, const Scratch& scratch, int first_key) {
  constexpr int strip = 32;
  RowPanel<vectors> panel(tile, 0, first_key);
  panel.upcoming = next_tile(tile, tile.k, first_key);
  for (int key = panel.begin; key < panel.end; key += run) {
    widen(tile, tile.k, {first_key + key, first_key + key + run}, {0, tile.size}, scratch.keys, tile.stride);
    panel.score(scratch.queries, scratch.keys, {key, key + run});
  }
  panel.hide(first_key);
  panel.weigh();
  panel.upcoming = next_tile(tile, tile.v, first_key);
  for (int column = 0; column < tile.value_size; column += strip) {
    const int count = lesser(strip, tile.value_size - column);
    widen(tile, tile.v, {first_key + panel.begin, first_key + panel.end}, {column, column + count},
          scratch.keys, strip);
    panel.mix(scratch.keys, strip, count, scratch.results + column * panel.width);
  }
}

// Calls visit(place in the row-major values, place in the panels) for each value.
template <class Visit>
GATEFUSE_INLINE void for_transposed(const AttentionTile& tile, int padded_rows, int size,
                                    const Visit& visit) {
  constexpr int whole = widest_panel * lanes;
  const int stride = tile.stride;
  for (int row = 0; row < tile.rows; ++row) {
    const int first = row / whole * whole;
    const int width = lesser(whole, padded_rows - first);
    for (int i = 0; i < size; ++i)
      visit(row * stride + i, first * round_up(size, run) + i * width + row - first);
  }
}

void attend(AttentionTile& tile) {
  constexpr int whole = widest_panel * lanes;
  static_assert(most_tile_rows % whole == 0);
  const int rows = round_up(tile.rows, lanes);
  const int stride = tile.stride;
  float* const panels = tile.scratch + 2 * tile_keys * stride;
  const bool shares_values = values_lie_in_keys(tile);
  const Scratch scratch{tile.scratch, tile.scratch + (shares_values ? 0 : tile_keys * stride), panels,
                        panels + rows * round_up(tile.size, run)};
  memset(panels, 0, sizeof(float) * rows * (round_up(tile.size, run) + round_up(tile.value_size, run)));
  for_transposed(tile, rows, tile.size, [&](int plain, int turned) GATEFUSE_LAMBDA {
    scratch.queries[turned] = tile.values[plain];
  });
  for (int row = 0; row < rows; ++row) {
    tile.begins[row] = tile.begins[lesser(row, tile.rows - 1)];
    tile.ends[row] = tile.ends[lesser(row, tile.rows - 1)];
    tile.peaks[row] = no_peak;
    tile.totals[row] = 0;
  }

  for (int key = tile.begins[0] / tile_keys * tile_keys; key < tile.ends[rows - 1]; key += tile_keys) {
    if (rows <= 2 * lanes) {
      (rows == lanes ? attend_alone<1> : attend_alone<2>)(tile, scratch, key);
      continue;
    }
    const Range keys{key, lesser(key + tile_keys, round_up(tile.ends[rows - 1], run))};
    widen(tile, tile.k, keys, {0, tile.size}, scratch.keys, stride);
    if (!shares_values) widen(tile, tile.v, keys, {0, tile.value_size}, scratch.values, stride);
    for (int row = 0; row < rows; row += whole) {
      const int vectors = (rows - row) / lanes;
      const auto kernel = vectors == 1 ? attend_panel<1> : vectors == 2 ? attend_panel<2> : attend_panel<3>;
      kernel(tile, scratch, row, key);
    }
  }
  for_transposed(tile, rows, tile.value_size, [&](int plain, int turned) GATEFUSE_LAMBDA {
    tile.values[plain] = scratch.results[turned];
  });
}

}  // namespace

extern const AttentionKernels attention_kernels{attend, attend_singly, lanes / 2 - 1};

}  // namespace gatefuse::cpu::GATEFUSE_SET
