// Fast precision for a few tokens an expert, on AVX-512: a vector holds 64 codes of one row, so that nothing
// is transposed and memory is read in order. It rounds inputs as dot_loop.h does, but sums in another order.
#include "backends/cpu/kernels/along_rows/codebooks.h"
#include "backends/cpu/kernels/along_rows/k_blocks.h"
#include "backends/cpu/kernels/along_rows/low_bits.h"
#include "backends/cpu/kernels/along_rows/small_blocks.h"
#include "backends/cpu/kernels/upcoming.h"
#include "formats/mxfp4.h"
#include "formats/q4_0.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q8_0.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {
namespace {

GATEFUSE_INLINE uintptr_t address_of(Rows rows, int64_t row) {
  return reinterpret_cast<uintptr_t>(rows.data) + row * rows.stride;
}

template <class Format>
struct RowProducts {
  using Step = along_rows::Step<Format>;
  using Section = SectionOf<Format>;
  static constexpr int step_bytes = step_columns / Format::block_values * Format::block_bytes;
  static constexpr bool has_short_ends = Format::block_values < step_columns;
  static constexpr int runs = step_vectors / Step::run_vectors;

  struct Encoded : StepInputs {
    // The input sums that go with the minimums, or what each run's sum starts from to take the zero out.
    Words terms[Format::has_minimum ? 1 : runs];
  };

  // Where a row's end is short, its last step starts early enough to be whole, and has inputs of zero for the
  // sections that it repeats.
  static void encode(const float* values, int count, std::byte* step) {
    Section sections[step_sections]{};
    Section* first = sections + (step_sections - count / section_values);
    DotLoopOf<Format>::template encode<Format::zero>(values, count, reinterpret_cast<std::byte*>(first));
    Encoded encoded{Step::arrange(sections), {}};
    if constexpr (Format::has_minimum) {
      encoded.terms[0] = Step::input_sums(sections);
    } else {
      const Words zeros = broadcast(Format::zero * 0x01010101U);
      for (int vector = 0; vector < step_vectors; ++vector)
        encoded.terms[vector / Step::run_vectors] -= add_products(Words{}, zeros, encoded.codes[vector]);
    }
    save(encoded, step);
  }

  // A scale of wide range, times that of the inputs, could overflow where all the weights are zero.
  GATEFUSE_INLINE static Floats add_scaled(Floats total, Floats sums, Floats scales, Floats factors,
                                           Words places) {
    if constexpr (Format::wide_range)
      return multiply_add(sums * pick(scales, places), pick(factors, places), total);
    return multiply_add(sums, pick(scales * factors, places), total);
  }

  // Totals are [token, 2].
  template <int tokens>
  GATEFUSE_INLINE static void add_step(const uint8_t* bytes, const std::byte* const* rows, int64_t step,
                                       Floats* totals) {
    const Floats scales = Step::scales(bytes);
    Words codes[step_vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < step_vectors; ++vector) codes[vector] = Step::codes(bytes, vector);
#pragma GCC unroll 4
    for (int token = 0; token < tokens; ++token, totals += 2) {
      const Encoded& inputs = reinterpret_cast<const Encoded*>(rows[token])[step];
      if constexpr (Format::has_minimum)
        totals[1] = multiply_add(Step::minimums(bytes) * inputs.factors,
                                 -reinterpret_cast<Floats>(inputs.terms[0]), totals[1]);
#pragma GCC unroll 4
      for (int run = 0; run < runs; ++run) {
        const int first = run * Step::run_vectors;
        Words products = Format::has_minimum ? Words{} : inputs.terms[run];
#pragma GCC unroll 4
        for (int vector = first; vector < first + Step::run_vectors; ++vector)
          products = add_products(products, codes[vector], inputs.codes[vector]);
        totals[run % 2] = add_scaled(totals[run % 2], to_floats(products), scales, inputs.factors,
                                     Step::scale_places(first));
      }
    }
  }

  template <int tokens>
  __attribute__((noinline)) static void pass(const Panel& panel, const std::byte* const* inputs,
                                             float* __restrict sums) {
    constexpr int64_t bytes_ahead = 4096;
    const int64_t steps = divide_up(panel.columns, int64_t{step_columns});
    const int64_t last = (panel.columns - step_columns) / Format::block_values * Format::block_bytes;
    const auto rows_ahead = lesser<int64_t>(divide_up(bytes_ahead, steps * step_bytes), panel.row_count);
    for (int64_t row = 0; row < panel.row_count; ++row) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(panel.rows.data + row * panel.rows.stride);
      const int64_t later = row + rows_ahead;
      const uintptr_t ahead = later < panel.row_count ? address_of(panel.rows, later)
                                                      : address_of(panel.upcoming, later - panel.row_count);
      Floats totals[2 * tokens] = {};
      for (int64_t step = 0; step < steps; ++step) {
        const int64_t offset = step * step_bytes;
        Upcoming<1, step_bytes>{ahead + offset, 0}.template prefetch<Cache::second>();
        add_step<tokens>(bytes + (has_short_ends ? lesser(offset, last) : offset), inputs, step, totals);
      }
#pragma GCC unroll 4
      for (int64_t token = 0; token < tokens; ++token)
        sums[token * panel_rows + row] = _mm512_reduce_add_ps(totals[2 * token] + totals[2 * token + 1]);
    }
  }

  static void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
    constexpr int most_tokens = 4;
    memset(sums, 0, sizeof(float) * panel_rows * tokens);
    for_passes<most_tokens>(tokens, [&]<int count>(int token, Count<count>) {
      pass<count>(panel, inputs + token, sums + token * panel_rows);
    });
  }

  static constexpr Encoding encoding{step_columns, sizeof(Encoded), encode};
  static constexpr Matmul matmul{"int8 rows", &encoding, multiply, RowOrder::neighbours};
};

template <class... Formats>
const Matmul* find_among(Type type) {
  const Matmul* found = nullptr;
  ((found = type == Formats::type ? &RowProducts<Formats>::matmul : found), ...);
  return found;
}

}  // namespace

const Matmul* find_matmul(Type type, int64_t columns) {
  using namespace formats;
  if (columns < step_columns) return nullptr;
  return find_among<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, MXFP4, NVFP4, IQ4_NL, IQ4_XS,
                    IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, Q2_0, Q1_0, TQ2_0>(type);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
