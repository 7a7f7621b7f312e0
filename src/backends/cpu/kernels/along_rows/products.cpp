// Fast precision for a call of one token, on AVX-512: a vector holds 64 codes of one row, so that nothing is
// transposed and memory is read in order. It has dot_loop.h's inputs, but sums in another order.
#include "backends/cpu/kernels/along_rows/codebooks.h"
#include "backends/cpu/kernels/along_rows/k_blocks.h"
#include "backends/cpu/kernels/along_rows/small_blocks.h"
#include "backends/cpu/kernels/upcoming.h"
#include "formats/mxfp4.h"
#include "formats/q4_0.h"
#include "formats/q5_0.h"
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
  static constexpr int section_bytes = step_bytes / step_sections;
  static constexpr bool has_short_ends = Format::block_values < step_columns;
  // Cutting a row breaks the order of memory, so few are cut. The stack sets the limit.
  static constexpr int64_t stretch_steps = 96;

  // Some columns of each row. Where a row's end is short, its last step starts early enough to be whole, and
  // has inputs of zero for the sections that it repeats.
  struct Stretch {
    StepInputs inputs[stretch_steps];
    int64_t steps;
    int64_t repeated_sections;

    GATEFUSE_INLINE Stretch(const Section* sections, int64_t count)
        : steps(divide_up(count, int64_t{step_sections})),
          repeated_sections(has_short_ends ? steps * step_sections - count : 0) {
      for (int64_t i = 0; i < steps; ++i)
        inputs[i] = Step::arrange(sections + lesser(i * step_sections, count - step_sections));
      const auto repeated = lane_numbers < static_cast<uint32_t>(repeated_sections);
      StepInputs& last = inputs[steps - 1];
      last.factors = repeated ? Floats{} : last.factors;
      last.offsets = repeated ? Floats{} : last.offsets;
    }
  };

  GATEFUSE_INLINE static void add_step(const uint8_t* bytes, const StepInputs& inputs, Floats* totals) {
    const Floats scales = Step::scales(bytes);
    const Floats factors = scales * inputs.factors;
    Floats offset_scales = scales;
    if constexpr (requires { Step::minimums; }) offset_scales = Step::minimums(bytes);
    totals[1] = multiply_add(offset_scales, inputs.offsets, totals[1]);
#pragma GCC unroll 4
    for (int run = 0; run < step_vectors / Step::run_vectors; ++run) {
      const int first = run * Step::run_vectors;
      Words products{};
#pragma GCC unroll 4
      for (int vector = first; vector < first + Step::run_vectors; ++vector)
        products = add_products(products, Step::codes(bytes, vector), inputs.codes[vector]);
      totals[run % 2] =
          multiply_add(to_floats(products), pick(factors, Step::scale_places(first)), totals[run % 2]);
    }
  }

  GATEFUSE_INLINE static float multiply_row(const uint8_t* row, const Stretch& stretch, uintptr_t ahead) {
    const int64_t last = (stretch.steps - 1) * step_bytes - stretch.repeated_sections * section_bytes;
    Floats totals[2] = {};
    for (int64_t i = 0; i < stretch.steps; ++i) {
      Upcoming<1, step_bytes>{ahead + i * step_bytes, 0}.template prefetch<Cache::second>();
      add_step(row + (has_short_ends ? lesser(i * step_bytes, last) : i * step_bytes), stretch.inputs[i],
               totals);
    }
    return _mm512_reduce_add_ps(totals[0] + totals[1]);
  }

  static void multiply_token(const Panel& panel, const std::byte* input, float* sums) {
    constexpr int64_t bytes_ahead = 4096;
    const int64_t sections = panel.columns / section_values;
    memset(sums, 0, sizeof(float) * panel_rows);
    for (int64_t first = 0; first < sections; first += stretch_steps * step_sections) {
      const int64_t count = lesser(stretch_steps * step_sections, sections - first);
      const Stretch stretch(reinterpret_cast<const Section*>(input) + first, count);
      const Rows rows{panel.rows.data + first / step_sections * step_bytes, panel.rows.stride};
      const int64_t bytes = stretch.steps * step_bytes;
      const Rows upcoming = first + count < sections ? Rows{rows.data + bytes, rows.stride} : panel.upcoming;
      const auto rows_ahead = lesser<int64_t>(divide_up(bytes_ahead, bytes), panel.row_count);
      for (int64_t row = 0; row < panel.row_count; ++row) {
        const int64_t later = row + rows_ahead;
        sums[row] += multiply_row(reinterpret_cast<const uint8_t*>(rows.data + row * rows.stride), stretch,
                                  later < panel.row_count ? address_of(rows, later)
                                                          : address_of(upcoming, later - panel.row_count));
      }
    }
  }

  // One token may choose an expert twice.
  static void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
    for (int64_t token = 0; token < tokens; ++token)
      multiply_token(panel, inputs[token], sums + token * panel_rows);
  }

  static constexpr Matmul matmul{"int8 rows", &DotLoopOf<Format>::template encoding<Format::zero>, multiply,
                                 RowOrder::neighbours};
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
  return find_among<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q5_0, Q8_0, MXFP4, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS,
                    IQ2_S, IQ2_XS, IQ2_XXS>(type);
}

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
