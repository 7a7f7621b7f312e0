// Fast precision on a CPU that sums four products of bytes into 32 bits. For each section of the inputs,
//
//   sum += input scale * sum over spans of (scale * sum of (code - zero) * input - minimum * sum of input).
//
// A step multiplies four codes of every row by four inputs of a token, which are broadcast.
#pragma once

#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/rounding.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <int span_values, bool has_minimum>
struct DotLoop {
  static constexpr int section_values = 32;
  static constexpr int spans = section_values / span_values;
  static constexpr int steps = span_values / 4;
  static constexpr bool has_starts = !has_minimum || code_bias != 0;

  struct Section {
    uint32_t codes[spans * steps];
    float scale;
    // What a span's sum starts from, which takes the zero out of its codes; then the sums of its inputs.
    uint32_t terms[int{has_starts} + int{has_minimum}][spans];
  };

  template <int zero>
  static void encode(const float* inputs, int count, std::byte* blocks) {
    static_assert(has_starts || zero == 0);
    for (int i = 0; i < count / section_values; ++i) {
      auto& section = reinterpret_cast<Section*>(blocks)[i];
      section.scale = round_section<section_values>(inputs + i * section_values, section.codes);
      for (int span = 0; span < spans; ++span) {
        const int sum = sum_of_codes(section.codes + span * steps, span_values);
        if constexpr (has_starts) section.terms[0][span] = static_cast<uint32_t>((code_bias - zero) * sum);
        if constexpr (has_minimum)
          section.terms[int{has_starts}][span] = bit_cast<uint32_t>(static_cast<float>(sum));
      }
    }
  }

  template <int zero>
  static constexpr Encoding encoding{section_values, sizeof(Section), encode<zero>};

  template <int tokens>
  GATEFUSE_INLINE static void add_section(const CodeTile& tile, const Section* (&inputs)[tokens],
                                          int64_t section, Floats* totals) {
#pragma GCC unroll 2
    for (int64_t span = 0; span < spans; ++span) add_span(tile, inputs, section, span, totals);
  }

  template <int tokens>
  GATEFUSE_INLINE static void add_span(const CodeTile& tile, const Section* (&inputs)[tokens],
                                       int64_t section, int64_t span, Floats* totals) {
    const int64_t place = section * spans + span;
    Words partial[tokens * panel_vectors];
#pragma GCC unroll 16
    for (int i = 0; i < tokens * panel_vectors; ++i)
      partial[i] = start(inputs[i / panel_vectors][section], span);
#pragma GCC unroll 8
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) {
        const Section& input = inputs[i / panel_vectors][section];
        partial[i] = add_products(partial[i], tile.codes[place * steps + step][i % panel_vectors],
                                  broadcast(input.codes[span * steps + step]));
        pin(partial[i]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < tokens * panel_vectors; ++i) {
      totals[i] =
          add_scaled(totals[i], partial[i], tile.scales[place][i % panel_vectors],
                     tile.minimums[place][i % panel_vectors], inputs[i / panel_vectors][section], span);
    }
  }

  GATEFUSE_INLINE static Words start(const Section& input, int64_t span) {
    return has_starts ? broadcast(input.terms[0][span]) : Words{};
  }

  GATEFUSE_INLINE static Floats add_scaled(Floats total, Words partial, Floats scale, const Floats& minimum,
                                           const Section& input, int64_t span) {
    Floats sum = to_floats(partial) * scale;
    if constexpr (has_minimum)
      sum = multiply_add(-minimum, broadcast(load<float>(&input.terms[int{has_starts}][span])), sum);
    return multiply_add(sum, broadcast(input.scale), total);
  }
};

template <class Format>
using DotLoopOf = DotLoop<Format::scale_values, Format::has_minimum>;

}  // namespace gatefuse::cpu::GATEFUSE_SET
