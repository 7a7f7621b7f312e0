// The steps of formats that have one or two bits a value, and no multipliers.
#pragma once

#include "backends/cpu/kernels/along_rows/k_blocks.h"
#include "formats/q1_0.h"
#include "formats/q2_0.h"
#include "formats/tq2_0.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {

// For codes that lie side by side in a byte. A lane belongs to a group, and vector n has value n of each 4.
template <class Format>
struct EveryFourthValue {
  static constexpr int run_vectors = step_vectors;

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<Format>* sections) {
    StepInputs inputs = arrange_groups(sections);
    const Words transposed = lane_numbers % 4 * 0x01010101U + 0x0C080400U;
    for (Words& codes : inputs.codes)
      codes = as_words(_mm512_shuffle_epi8(native(codes), native(transposed)));
    return pick_inputs(inputs, [](int vector) { return lane_numbers * 4 + static_cast<uint32_t>(vector); });
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* bytes) {
    constexpr uint32_t block_groups = Format::block_values / formats::group_values;
    constexpr uint32_t block_shorts = Format::block_bytes / 2;
    // A step may be shorter than a vector, so the load ends with the last scale.
    constexpr uint32_t needed = (lanes / block_groups - 1) * block_shorts + 1;
    const __m512i shorts = _mm512_maskz_loadu_epi16((1U << needed) - 1, bytes);
    return widen_low_halves(
        as_words(_mm512_permutexvar_epi16(native(lane_numbers / block_groups * block_shorts), shorts)));
  }
  GATEFUSE_INLINE static Words scale_places(int /*vector*/) { return lane_numbers; }
};

template <>
struct Step<formats::Q2_0> : EveryFourthValue<formats::Q2_0> {
  GATEFUSE_INLINE static Words codes(const uint8_t* bytes, int vector) {
    return (join_quarters(bytes + 2, formats::Q2_0::block_bytes) >> (2 * vector)) & 0x03030303U;
  }
};

template <>
struct Step<formats::Q1_0> : EveryFourthValue<formats::Q1_0> {
  GATEFUSE_INLINE static Words codes(const uint8_t* bytes, int vector) {
    // Each byte gets four bits in its low nibble.
    const Words spread = as_words(_mm512_cvtepu8_epi16(
        _mm256_set_m128i(load<__m128i>(bytes + formats::Q1_0::block_bytes + 2), load<__m128i>(bytes + 2))));
    return move_bits(spread | (spread << 4), broadcast(static_cast<uint32_t>(vector)), 1, 1);
  }
};

template <>
struct Step<formats::TQ2_0> : GroupsInOrder<formats::TQ2_0> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) { return bit_pairs(block, vector, 0); }
  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    return broadcast_half(load<uint16_t>(block + 64));
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
