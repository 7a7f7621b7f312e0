// A tile is a stretch of a panel's columns, unpacked so that a lane is a row. All quantized formats have one
// kind and all float formats another, so no main loop is compiled for a format.
//
// `group(index, vector)` gives a function from 0..15 to that column's weights.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

struct CodeTile {
  static constexpr int values = piece_values;
  static constexpr int groups = values / formats::group_values;

  // weight = scale * (code - zero) - minimum, with the scale and minimum of the weight's span
  Words codes[values / 4][panel_vectors];
  Floats scales[groups][panel_vectors];
  Floats minimums[groups][panel_vectors];  // not set for a format without them
  float zero;
  int span_shift;  // from the number of a group to that of its span
  bool has_minimum;
  bool wide_codes;  // above 127
  bool wide_range;

  struct Group {
    const Words* codes;
    Floats scale;
    Floats offset;

    GATEFUSE_INLINE Floats operator()(int column) const {
      return multiply_add(to_floats(byte_of(codes[column / 4 * panel_vectors], column % 4)), scale, offset);
    }
  };

  GATEFUSE_INLINE Group group(int index, int vector) const {
    const int span = index >> span_shift;
    const Floats scale = scales[span][vector];
    return {&codes[0][0] + (index * 4 * panel_vectors + vector), scale,
            has_minimum ? multiply_add(scale, broadcast(-zero), -minimums[span][vector]) : scale * -zero};
  }
};

// Zeros follow the end of a row, up to a multiple of `step_values`.
struct FloatTile {
  static constexpr int values = 128;

  Floats weights[values][panel_vectors];

  struct Group {
    const Floats* weights;

    GATEFUSE_INLINE Floats operator()(int column) const { return weights[column * panel_vectors]; }
  };

  GATEFUSE_INLINE Group group(int index, int vector) const {
    return {&weights[0][0] + (index * formats::group_values * panel_vectors + vector)};
  }
};

inline constexpr int step_values = 32;

}  // namespace gatefuse::cpu::GATEFUSE_SET
