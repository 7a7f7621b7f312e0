// dot_loop.h's arithmetic on AVX2, for the formats with a codebook. Each group of 16 values is summed in a
// lane's two shorts.
#pragma once

#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/rounding.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <int span_values>
struct CodebookLoop {
  static constexpr int section_values = 32;
  static constexpr int groups = section_values / formats::group_values;
  static constexpr int span_groups = span_values / formats::group_values;
  static constexpr int steps = formats::group_values / 4;

  struct Section {
    uint32_t codes[groups * steps];
    uint32_t starts[groups];
    float scale;
  };

  // A short holds 8 products, which would overflow if all their inputs were near the section's largest. Such
  // a flat section is rounded as if its largest were this, and is still rounded finer than a usual one.
  template <int largest_weight>
  GATEFUSE_INLINE static float least_range(const float* inputs) {
    constexpr int largest_sum = INT16_MAX / largest_weight - 5;  // each input may be rounded up by a half
    constexpr float factor = float{largest_input} / largest_sum;
    float range = 0;
    for (int first = 0; first < section_values; first += formats::group_values) {
      const auto magnitudes = [&](int offset) {
        return reinterpret_cast<Floats>(load<Words>(inputs + (first + offset)) & 0x7FFFFFFFU) * factor;
      };
      const Floats both = magnitudes(0) + magnitudes(lanes);
      const Floats pairs = both + swap_neighbours(both);
      range = greater(range, greater(pairs[0] + pairs[4], pairs[2] + pairs[6]));
    }
    return range;
  }

  // No weight of a codebook lies further from 0 than its zero.
  template <int zero>
  static void encode(const float* inputs, int count, std::byte* blocks) {
    for (int i = 0; i < count / section_values; ++i) {
      auto& section = reinterpret_cast<Section*>(blocks)[i];
      const float* own = inputs + i * section_values;
      section.scale = round_section<section_values>(own, section.codes, least_range<zero>(own));
      for (int group = 0; group < groups; ++group)
        section.starts[group] = short_starts(section.codes + group * steps, formats::group_values, zero);
    }
  }

  template <int zero>
  static constexpr Encoding encoding{section_values, sizeof(Section), encode<zero>};

  template <int tokens>
  GATEFUSE_INLINE static void add_section(const CodeTile& tile, const Section* (&inputs)[tokens],
                                          int64_t section, Floats* totals) {
    Words partial[tokens * panel_vectors];
#pragma GCC unroll 2
    for (int group = 0; group < groups; ++group) {
      const int64_t place = section * groups + group;
      Words shorts[tokens * panel_vectors];
#pragma GCC unroll 4
      for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
        for (int i = 0; i < tokens * panel_vectors; ++i) {
          const Section& input = inputs[i / panel_vectors][section];
          shorts[i] = add_shorts(step == 0 ? broadcast(input.starts[group]) : shorts[i],
                                 multiply_bytes(tile.codes[place * steps + step][i % panel_vectors],
                                                broadcast(input.codes[group * steps + step])));
          pin(shorts[i]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) {
        const Words sum = multiply_shorts(shorts[i], broadcast(0x00010001U));
        partial[i] = group % span_groups == 0 ? sum : partial[i] + sum;
        if ((group + 1) % span_groups != 0) continue;
        totals[i] = multiply_add(to_floats(partial[i]) * tile.scales[place / span_groups][i % panel_vectors],
                                 broadcast(inputs[i / panel_vectors][section].scale), totals[i]);
      }
    }
  }
};

template <class Format>
inline constexpr Matmul codebook_matmul{
    "int8 panels", &CodebookLoop<Format::scale_values>::template encoding<Format::zero>,
    multiply_in_passes<SectionPasses<CodebookLoop<Format::scale_values>>>};

}  // namespace gatefuse::cpu::GATEFUSE_SET
