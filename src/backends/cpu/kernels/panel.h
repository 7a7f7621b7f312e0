// How kernels go through a panel: they unpack a stretch of it into the first-level cache, pass all tokens
// over that, a few at a time, and move on along the rows. One token or many, each gets the same arithmetic.
#pragma once

#include "backends/cpu/kernels/tiles.h"
#include "backends/cpu/pacer.h"

namespace gatefuse::cpu::GATEFUSE_SET {

struct PanelRows {
  const uint8_t* starts[panel_rows];

  // Lanes without a row repeat the last one.
  GATEFUSE_INLINE explicit PanelRows(const Panel& panel) {
    for (int row = 0; row < panel_rows; ++row) {
      starts[row] = reinterpret_cast<const uint8_t*>(panel.rows.data) +
                    lesser(row, panel.row_count - 1) * panel.rows.stride;
    }
  }
};

// What to prefetch during a stretch, as {address, stride}. Short rows that adjoin are one run of memory, best
// read in order, a panel ahead. Otherwise each row is a run of its own, which goes on in the upcoming panel.
template <class Ahead>
GATEFUSE_INLINE Ahead look_ahead(const Panel& panel, int64_t index, int64_t stretches, int stretch_bytes) {
  constexpr int longest_short_row = 2048;
  constexpr int bytes_ahead = 400;
  const auto at = [](Rows rows, int64_t offset, int64_t stride) {
    return Ahead{reinterpret_cast<uintptr_t>(rows.data) + offset, static_cast<uintptr_t>(stride)};
  };
  const int64_t stride = panel.rows.stride;
  if (stride == panel.upcoming.stride && stride > 0 &&
      stride <= lesser<int64_t>(stretches * stretch_bytes, longest_short_row)) {
    return at(panel.upcoming, index * panel_rows * stretch_bytes, stretch_bytes);
  }
  const int64_t target = index + lesser<int64_t>(divide_up(bytes_ahead, stretch_bytes), stretches);
  return target < stretches ? at(panel.rows, target * stretch_bytes, stride)
                            : at(panel.upcoming, (target - stretches) * stretch_bytes, panel.upcoming.stride);
}

template <class Tile>
struct Stretch {
  Tile tile;
  int64_t first;
  int count;  // of columns: whole steps
  Pacer pacer;
};

// Calls body(stretch) for each. The body is to advance the pacer by `cost` for each column.
template <class Tile, class Body>
GATEFUSE_INLINE void for_stretches(const Panel& panel, int cost, const Body& body) {
  const PanelRows rows(panel);
  const Unpacker& unpacker = *panel.unpacker;
  const int bytes = Tile::values / unpacker.block_values * unpacker.block_bytes;
  const int64_t stretches = divide_up(panel.columns, Tile::values);
  Stretch<Tile> stretch;
  for (int64_t index = 0; index < stretches; ++index) {
    stretch.first = index * Tile::values;
    const auto count = static_cast<int>(lesser<int64_t>(Tile::values, panel.columns - stretch.first));
    stretch.count = round_up(count, step_values);
    stretch.pacer = look_ahead<Pacer>(panel, index, stretches, bytes);
    stretch.pacer.row_bytes = bytes;
    stretch.pacer.row_work = stretch.count / panel.row_count * (Pacer::unpacking_cost + cost);
    unpacker.unpack(rows.starts, stretch.first, count, stretch.pacer, &stretch.tile);
    body(stretch);
  }
}

template <int value>
struct Count {};

// Calls body(Count<count>{}), for a count from 1 to `most`.
template <int most, class Body>
GATEFUSE_INLINE void with_constant(int count, const Body& body) {
  if (count == most) return body(Count<most>{});
  if constexpr (most > 1) with_constant<most - 1>(count, body);
}

// Calls body(first token, Count<tokens>{}) for each pass.
template <int most, class Body>
GATEFUSE_INLINE void for_passes(int tokens, const Body& body) {
  for (int token = 0; token < tokens;) {
    // A pass of one token is the least efficient, so none is left over.
    const int left = tokens - token;
    const int size = left == most + 1 ? most - 1 : lesser(left, most);
    with_constant<most>(size, [&](auto count) { body(token, count); });
    token += size;
  }
}

// The passes of a loop whose inputs are rounded in sections.
template <class Loop>
struct SectionPasses {
  using Tile = CodeTile;
  using Section = typename Loop::Section;
  static constexpr int section_values = Loop::section_values;

  // Vectors of sums are [token, vector of rows].
  template <int tokens>
  __attribute__((noinline)) static void pass(Stretch<Tile>& stretch, const std::byte* const* rows,
                                             Floats* __restrict sums) {
    const Section* inputs[tokens];
#pragma GCC unroll 8
    for (int token = 0; token < tokens; ++token)
      inputs[token] = reinterpret_cast<const Section*>(rows[token]) + stretch.first / section_values;
    Floats totals[tokens * panel_vectors];
    memcpy(totals, sums, sizeof(totals));
    Pacer pacer = stretch.pacer;
#pragma GCC unroll 1
    for (int64_t section = 0; section < stretch.count / section_values; ++section) {
      pacer.advance(section_values * tokens);
      Loop::add_section(stretch.tile, inputs, section, totals);
    }
    stretch.pacer = pacer;
    memcpy(sums, totals, sizeof(totals));
  }
};

// A Matmul's function. Each Loop::pass<tokens> is a function of its own, and so has all the registers.
template <class Loop>
void multiply_in_passes(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
  constexpr int most_tokens = registers / 8 + 2;  // whose partial sums fit
  memset(sums, 0, sizeof(float) * panel_rows * tokens);
  for_stretches<typename Loop::Tile>(panel, tokens, [&](auto& stretch) {
    for_passes<most_tokens>(tokens, [&]<int count>(int token, Count<count>) {
      Loop::template pass<count>(stretch, inputs + token,
                                 reinterpret_cast<Floats*>(sums) + token * panel_vectors);
    });
  });
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
