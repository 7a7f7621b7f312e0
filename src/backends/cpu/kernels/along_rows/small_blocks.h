// The steps of formats whose codes come in short runs, with the first half of a run apart from the second.
#pragma once

#include "backends/cpu/kernels/along_rows/step.h"
#include "backends/cpu/kernels/lane_block.h"
#include "formats/iq4_xs.h"
#include "formats/nvfp4.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {

// A pair of vectors has the first and the second halves of four sections. The upper eight scales are not
// used.
template <class Format>
struct HalvedSections {
  static_assert(Format::scale_values == section_values);
  static constexpr int run_vectors = 2;

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<Format>* sections) {
    StepInputs inputs{};
    for (int64_t vector = 0; vector < step_vectors; ++vector)
      inputs.codes[vector] =
          join_quarters(sections[vector / 2 * 4].codes + vector % 2 * 4, sizeof(*sections));
#pragma GCC unroll 8
    for (int i = 0; i < step_sections; ++i) inputs.factors[i] = sections[i].scale;
    return inputs;
  }

  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 4 + static_cast<uint32_t>(vector / 2 * 4);
  }
};

// The decoder interface over eight neighbouring blocks. Its codes fill two vectors, with four blocks in each.
template <class Format>
struct EightBlocks {
  static constexpr uint32_t stride = Format::block_bytes;
  static_assert(Format::block_values == section_values && stride > 16 && stride < 42);

  const uint8_t* first;

  GATEFUSE_INLINE LaneCodes bytes(int offset) const {
    return {
        {join_quarters(first + offset, stride), join_quarters(first + 4 * size_t{stride} + offset, stride)}};
  }

  GATEFUSE_INLINE LaneCodes bits(int offset, int to) const {
    const Words places = (lane_numbers / 2 % 2 + static_cast<uint32_t>(offset)) * 0x01010101U;
    return bytes(0).map([=](Words starts) {
      const Words own = as_words(_mm512_shuffle_epi8(native(starts), native(places))) &
                        (0x08040201U << (lane_numbers % 2 * 4));
      return ~reinterpret_cast<Words>(reinterpret_cast<Bytes>(own) == 0) & (0x01010101U << to);
    });
  }

  GATEFUSE_INLINE Words byte(int offset) const {
    return (shorts(offset) >> (places(offset) % 2 * 8)) & 0xFFU;
  }
  GATEFUSE_INLINE Floats half(int offset) const { return widen_low_halves(shorts(offset)); }

 private:
  GATEFUSE_INLINE static Words places(int offset) {
    return lane_numbers % 8 * stride + static_cast<uint32_t>(offset);
  }

  // Each lane gets the short that holds this byte of its block. A permute reaches 128 bytes.
  GATEFUSE_INLINE Words shorts(int offset) const {
    constexpr uint32_t fifth = 4 * stride;
    constexpr uint32_t second_window = lesser(fifth, 8 * stride - 128);
    const auto within = [&](uint32_t window) {
      return as_words(_mm512_permutex2var_epi16(load<__m512i>(first + window),
                                                native((places(offset) - window) / 2),
                                                load<__m512i>(first + window + sizeof(Words))));
    };
    if (7 * stride + offset < 128) return within(0);
    return places(offset) < fifth ? within(0) : within(second_window);
  }
};

template <class Format>
requires(Format::block_values == section_values) struct Step<Format> : HalvedSections<Format> {
  GATEFUSE_INLINE static Words codes(const uint8_t* bytes, int vector) {
    return Format::codes(EightBlocks<Format>{bytes}, vector % 2).words[vector / 2];
  }
  GATEFUSE_INLINE static Floats scales(const uint8_t* bytes) {
    return Format::scales(EightBlocks<Format>{bytes}, 0).scale;
  }

  GATEFUSE_INLINE static Floats minimums(const uint8_t* bytes) {
    return Format::scales(EightBlocks<Format>{bytes}, 0).minimum;
  }
  GATEFUSE_INLINE static Words input_sums(const SectionOf<Format>* sections) {
    Words sums{};
#pragma GCC unroll 8
    for (int i = 0; i < step_sections; ++i) sums[i] = sections[i].terms[0][0];
    return sums;
  }
};

template <>
struct Step<formats::IQ4_XS> : HalvedSections<formats::IQ4_XS> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    return formats::IQ4_NL::levels(LaneCodes{{nibbles(block + 8, vector)}}).words[0];
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    const Words low = broadcast(load<uint32_t>(block + 4)) >> (lane_numbers % 8 * 4);
    const Words high = broadcast(load<uint32_t>(block)) >> (lane_numbers % 8 * 2 + 12);
    return to_floats(((low & 0x0FU) | (high & 0x30U)) - 32U) * broadcast_half(load<uint16_t>(block));
  }
};

// A pair of vectors has the first and the second halves of eight groups.
template <>
struct Step<formats::NVFP4> {
  static constexpr int run_vectors = 2;
  static constexpr size_t stride = formats::NVFP4::block_bytes;

  // What the decoder needs for its scales, with a lane for each group.
  struct ScaleBytes {
    Words bytes;

    GATEFUSE_INLINE Words byte(int /*group*/) const { return bytes; }
    Floats half(int offset) const;  // for its type alone
  };

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<formats::NVFP4>* sections) {
    return pick_inputs(arrange_groups(sections), [](int vector) {
      return scale_places(vector) * 4 + lane_numbers % 2 + static_cast<uint32_t>(vector % 2 * 2);
    });
  }

  GATEFUSE_INLINE static Words codes(const uint8_t* bytes, int vector) {
    const uint8_t* first = bytes + vector / 2 * 2 * stride + 4;
    const Words own = (join_halves(first, first + stride) >> (vector % 2 * 4)) & 0x0F0F0F0FU;
    return formats::MXFP4::levels(LaneCodes{{own}}).words[0];
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* bytes) {
    const __m512i starts =
        _mm512_permutex2var_epi32(load<__m512i>(bytes), native(lane_numbers / 4 * uint32_t{stride / 4}),
                                  load<__m512i>(bytes + sizeof(Words)));
    return formats::NVFP4::scales(ScaleBytes{(as_words(starts) >> (lane_numbers % 4 * 8)) & 0xFFU}, 0).scale;
  }
  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 2 + static_cast<uint32_t>(vector / 2 * 8);
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
