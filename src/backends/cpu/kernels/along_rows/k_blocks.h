// The steps of the K formats.
#pragma once

#include "backends/cpu/kernels/along_rows/step.h"
#include "formats/q3_k.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {

// Its scales are those of the eight sections, and then their minimums.
template <>
struct Step<formats::Q4_K> {
  static constexpr int run_vectors = 1;

  GATEFUSE_INLINE static int first_section(int vector) { return vector / 2 * 4 + vector % 2; }

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<formats::Q4_K>* sections) {
    StepInputs inputs{};
    for (int vector = 0; vector < step_vectors; ++vector) {
      const auto* first = sections + first_section(vector);
      inputs.codes[vector] = join_halves(first[0].codes, first[2].codes);
    }
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) inputs.factors[lane] = sections[lane % step_sections].scale;
    return inputs;
  }

  GATEFUSE_INLINE static Words input_sums(const SectionOf<formats::Q4_K>* sections) {
    Words sums{};
#pragma GCC unroll 8
    for (int i = 0; i < step_sections; ++i) sums[step_sections + i] = sections[i].terms[0][0];
    return sums;
  }

  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) { return nibbles(block + 16, vector); }
  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 8 * 2 + static_cast<uint32_t>(first_section(vector));
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    using Quad = uint32_t __attribute__((vector_size(16)));
    const auto head = load<Quad>(block);
    const Quad low = __builtin_shufflevector(head, head, 1, 3, 2, 3) >> Quad{0, 0, 0, 4};
    const Quad high = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2;
    const Quad multipliers = (low & Quad{0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F}) |
                             (high & Quad{0, 0x30303030, 0, 0x30303030});
    const Floats pair = _mm512_castps128_ps512(_mm_cvtph_ps(reinterpret_cast<__m128i>(head)));
    return to_floats(as_words(_mm512_cvtepu8_epi32(reinterpret_cast<__m128i>(multipliers)))) *
           pick(pair, lane_numbers / 8);
  }
  GATEFUSE_INLINE static Floats minimums(const uint8_t* block) { return scales(block); }
};

template <>
struct Step<formats::Q5_K> : Step<formats::Q4_K> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    return nibbles(block + 48, vector) | move_bits(both_halves(block + 16), scale_places(vector), 1, 4);
  }
};

// The codes are in order, and the scales are those of the 16 groups.
template <class Format>
struct GroupsInOrder {
  static constexpr int run_vectors = 1;

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<Format>* sections) {
    return arrange_groups(sections);
  }
  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 4 + static_cast<uint32_t>(4 * vector);
  }

  GATEFUSE_INLINE static Words sections_of(int vector) { return scale_places(vector) / 2; }

  // Each 32 bytes serve four sections.
  GATEFUSE_INLINE static Words bit_pairs(const uint8_t* bytes, int vector, uint32_t to) {
    return move_bits(both_halves(bytes + vector / 2 * sizeof(__m256i)), sections_of(vector) % 4 * 2, 2, to);
  }
};

template <>
struct Step<formats::Q6_K> : GroupsInOrder<formats::Q6_K> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    return nibbles(block, vector) | bit_pairs(block + 128, vector, 4);
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    return load_signed_bytes(reinterpret_cast<const int8_t*>(block + 192)) *
           broadcast_half(load<uint16_t>(block + 208));
  }
};

template <>
struct Step<formats::Q3_K> : GroupsInOrder<formats::Q3_K> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    return bit_pairs(block + 32, vector, 0) | move_bits(both_halves(block), sections_of(vector), 1, 2);
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    const Words bytes = as_words(_mm512_cvtepu8_epi32(_mm_set1_epi64x(load<int64_t>(block + 96))));
    const Words low = bytes >> (lane_numbers / 8 * 4);
    const Words high =
        broadcast(load<uint32_t>(block + 104)) >> (lane_numbers % 4 * 8 + lane_numbers / 4 * 2);
    return to_floats(((low & 15U) | ((high & 3U) << 4)) - 32U) * broadcast_half(load<uint16_t>(block + 108));
  }
};

template <>
struct Step<formats::Q2_K> : GroupsInOrder<formats::Q2_K> {
  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    return bit_pairs(block + 16, vector, 0);
  }

  GATEFUSE_INLINE static Words input_sums(const SectionOf<formats::Q2_K>* sections) {
    Words sums{};
#pragma GCC unroll 16
    for (int group = 0; group < lanes; ++group) sums[group] = sections[group / 2].terms[0][group % 2];
    return sums;
  }

  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) {
    return as_words(_mm512_cvtepu8_epi32(load<__m128i>(block)));
  }
  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    return to_floats(multipliers(block) & 15U) * broadcast_half(load<uint16_t>(block + 80));
  }
  GATEFUSE_INLINE static Floats minimums(const uint8_t* block) {
    return to_floats(multipliers(block) >> 4) * broadcast_half(load<uint16_t>(block + 82));
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
