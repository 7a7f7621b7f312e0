// Fills tiles from the rows of a panel.
#pragma once

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/lane_fields.h"
#include "backends/cpu/kernels/tiles.h"
#include "backends/cpu/pacer.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
void unpack_codes(const uint8_t* const* __restrict rows, int64_t first, int count, Pacer& shared_pacer,
                  void* __restrict target) {
  constexpr int groups = Format::block_values / formats::group_values;
  constexpr int span_groups = Format::scale_values / formats::group_values;
  constexpr int paced_groups = lesser(groups, 4);
  static_assert(span_groups <= 2 && CodeTile::values % Format::block_values == 0);
  using Block = std::conditional_t<formats::has_codebook<Format>, LaneFields<Format>, LaneBlock<Format>>;
  auto& tile = *static_cast<CodeTile*>(target);
  tile.zero = Format::zero;
  tile.span_shift = span_groups - 1;
  tile.has_minimum = Format::has_minimum;
  tile.wide_codes = Format::largest_code > 127;
  tile.wide_range = Format::wide_range;
  Pacer pacer = shared_pacer;
#pragma GCC unroll 1
  for (int64_t part = 0; part < count / Format::block_values * panel_vectors; ++part) {
    const int64_t index = part / panel_vectors;
    const int64_t vector = part % panel_vectors;
    const Block block{rows + vector * lanes, (first / Format::block_values + index) * Format::block_bytes};
    // Computed here, since the compiler would do it for every store.
    Floats* const own_scales = &tile.scales[0][0] + (index * groups / span_groups * panel_vectors + vector);
    Words* const own_codes = &tile.codes[0][0] + (index * groups * 4 * panel_vectors + vector);
#pragma GCC unroll 16
    for (int group = 0; group < groups; group += span_groups) {
      auto scales = Format::scales(block, group);
      if constexpr (Format::wide_range)
        scales.scale = Format::magnitudes(block.bytes(1)) != 0 ? scales.scale : Floats{};
      own_scales[group / span_groups * panel_vectors] =
          scales.scale * __builtin_convertvector(scales.multiplier, Floats);
      if constexpr (Format::has_minimum)
        tile.minimums[(index * groups + group) / span_groups][vector] =
            scales.minimum * __builtin_convertvector(scales.minimum_multiplier, Floats);
    }
#pragma GCC unroll 16
    for (int group = 0; group < groups; ++group) {
      if (group % paced_groups == 0)
        pacer.advance(paced_groups * formats::group_values * Pacer::unpacking_cost / panel_vectors);
      const LaneCodes codes = Format::codes(block, group);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) own_codes[(group * 4 + i) * panel_vectors] = codes.words[i];
    }
  }
  shared_pacer = pacer;
}

// One step of f32 columns.
inline void transpose_floats(const uint8_t* const* rows, int64_t start, Pacer& pacer,
                             Floats (*__restrict weights)[panel_vectors]) {
  for (int vector = 0; vector < panel_vectors; ++vector) {
    pacer.advance(step_values * Pacer::unpacking_cost / panel_vectors);
    for (int column = 0; column < step_values; column += 4) {
      Words words[4];
      load_transposed(rows + vector * lanes, start + column * int64_t{sizeof(float)}, words);
      for (int i = 0; i < 4; ++i) weights[column + i][vector] = reinterpret_cast<Floats>(words[i]);
    }
  }
}

template <class Format>
void unpack_floats(const uint8_t* const* rows, int64_t first, int count, Pacer& pacer, void* target) {
  auto& tile = *static_cast<FloatTile*>(target);
  for (int done = 0; done < count; done += step_values) {
    const bool whole = done + step_values <= count;
    if (Format::type == Type::f32 && whole) {
      transpose_floats(rows, (first + done) * Format::block_bytes, pacer, tile.weights + done);
      continue;
    }
    alignas(Floats) float decoded[panel_rows][step_values];
    const uint8_t* decoded_rows[panel_rows];
    for (int row = 0; row < panel_rows; ++row) {
      const auto* source = reinterpret_cast<const std::byte*>(rows[row]);
      if (whole) {
        decode<Format>(source, first + done, step_values, decoded[row]);
      } else {
        memset(decoded[row], 0, sizeof(decoded[row]));
        decode<Format>(source, first + done, count - done, decoded[row]);
      }
      decoded_rows[row] = reinterpret_cast<const uint8_t*>(decoded[row]);
    }
    transpose_floats(decoded_rows, 0, pacer, tile.weights + done);
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
