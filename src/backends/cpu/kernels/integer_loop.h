// The main loop on 8-bit activations. For each section of a block,
//
//   sum += input scale * (scale * sum over runs of (multiplier * sum of (code - zero) * input)
//                         - minimum * sum over spans of (minimum multiplier * sum of input)).
//
// A step multiplies four codes of every row by four inputs of a token, which are broadcast.
#pragma once

#include "backends/cpu/kernels/rounded_block.h"
#include "backends/cpu/kernels/tiles.h"

namespace gatefuse::cpu::GATEFUSE_SET {

template <class Format>
struct IntegerLoop {
  using Tile = CodeTile<Format>;
  using Input = RoundedBlock<Format>;
  static constexpr const char* name = "int8 panels";
  static constexpr Encoding rounded{Input::values, sizeof(Input), Input::encode};
  static constexpr const Encoding* encoding = &rounded;

  template <int tokens>
  GATEFUSE_INLINE static void multiply(const Tile& tile, int64_t block, const std::byte* const* rows,
                                       typename Tile::Share upcoming, Floats* __restrict sums) {
    const Input* inputs[tokens];
#pragma GCC unroll 16
    for (int token = 0; token < tokens; ++token)
      inputs[token] = reinterpret_cast<const Input*>(rows[token]) + block;
#pragma GCC unroll 1
    for (int64_t section = 0; section < Input::sections; ++section) {
      Words totals[tokens * panel_vectors] = {};
#pragma GCC unroll 1
      for (int64_t run = section * section_runs; run < (section + 1) * section_runs; ++run) {
        upcoming.template part<Input::runs>(run).prefetch();
        if constexpr (Input::short_sums) {
          add_run_in_shorts<tokens>(tile, inputs, run, totals);
        } else {
          add_run_in_words<tokens>(tile, inputs, run, totals);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) {
        const Input& input = *inputs[i / panel_vectors];
        sums[i] = multiply_add(scaled(totals[i], tile.scales[i % panel_vectors], input, section),
                               broadcast(input.scales[section]), sums[i]);
      }
    }
  }

 private:
  static constexpr int steps = Input::run_values / 4;
  static constexpr int section_runs = Input::runs / Input::sections;
  static constexpr int section_pairs = Input::span_pairs / Input::sections;

  GATEFUSE_INLINE static Words multiplier(const Tile& tile, int64_t run, int vector) {
    return tile.scales[vector].multipliers[run / (Format::scale_values / Input::run_values)];
  }

  template <int tokens>
  GATEFUSE_INLINE static void add_run_in_shorts(const Tile& tile, const Input* const* inputs, int64_t run,
                                                Words* totals) {
    Words partial[tokens * panel_vectors];
#pragma GCC unroll 16
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) {
        const Input& input = *inputs[i / panel_vectors];
        const Words products = multiply_bytes(tile.codes[run * steps + step][i % panel_vectors],
                                              broadcast(input.codes[run * steps + step]));
        if (step > 0) {
          partial[i] = add_shorts(partial[i], products);
        } else {
          partial[i] = Input::has_starts ? add_shorts(broadcast(input.starts[run]), products) : products;
        }
        pin(partial[i]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < tokens * panel_vectors; ++i) {
      totals[i] += multiply_shorts(partial[i], multiplier(tile, run, i % panel_vectors));
    }
  }

  // For codes so large that one step fills a short.
  template <int tokens>
  GATEFUSE_INLINE static void add_run_in_words(const Tile& tile, const Input* const* inputs, int64_t run,
                                               Words* totals) {
    static_assert(Format::zero <= 128 && Format::largest_code - Format::zero <= 127);
#pragma GCC unroll 2
    for (int64_t step = run * steps; step < (run + 1) * steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < tokens * panel_vectors; ++i) {
        const Bytes codes =
            reinterpret_cast<Bytes>(tile.codes[step][i % panel_vectors]) - uint8_t{Format::zero};
        const Words products = multiply_signed_bytes(reinterpret_cast<Words>(codes),
                                                     broadcast(inputs[i / panel_vectors]->codes[step]));
        totals[i] += multiply_shorts(products, multiplier(tile, run, i % panel_vectors));
        pin(totals[i]);
      }
    }
  }

  GATEFUSE_INLINE static Floats scaled(Words total, const LaneScales<Format>& scales, const Input& input,
                                       int64_t section) {
    if constexpr (Format::has_minimum) {
      Words minimums{};
#pragma GCC unroll 16
      for (int i = 0; i < section_pairs; ++i) {
        const int64_t pair = section * section_pairs + i;
        minimums += multiply_shorts(scales.minimum_multipliers[pair], broadcast(input.span_sums[pair]));
      }
      return multiply_add(to_floats(total), scales.scale, -(to_floats(minimums) * scales.minimum));
    } else {
      return to_floats(total) * scales.scale;
    }
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
