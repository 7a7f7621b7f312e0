// The steps of IQ2 and IQ3. Their codebooks are searched by permutes, 32 entries at a time, since gathers are
// slow. IQ1's would take 32 permutes a step, so it stays with the panels.
//
// A short belongs to 8 values, and so a lane to a group. Vector n has values 2n and 2n + 1 of each 8.
#pragma once

#include "backends/cpu/kernels/along_rows/step.h"
#include "formats/codebook_tables.h"
#include "formats/iq2_s.h"
#include "formats/iq3_s.h"
#include "formats/iq3_xxs.h"

namespace gatefuse::cpu::GATEFUSE_SET::along_rows {

inline constexpr Shorts short_numbers{0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                      16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

GATEFUSE_INLINE Shorts as_shorts(__m512i value) { return reinterpret_cast<Shorts>(value); }
GATEFUSE_INLINE __m512i of_shorts(Shorts shorts) { return reinterpret_cast<__m512i>(shorts); }
GATEFUSE_INLINE Words to_words(Shorts shorts) { return reinterpret_cast<Words>(shorts); }

GATEFUSE_INLINE Shorts bytes_as_shorts(const uint8_t* bytes) {
  return as_shorts(_mm512_cvtepu8_epi16(load<__m256i>(bytes)));
}

// Four bytes of each eight, from `first` on.
GATEFUSE_INLINE Shorts spread_bytes(Words words, uint16_t first) {
  const Shorts places = short_numbers % 8 / 4 * 8 + short_numbers % 4 + static_cast<uint16_t>(0x8000 + first);
  return as_shorts(_mm512_shuffle_epi8(native(words), of_shorts(places)));
}

// Of the fields that fill eight bytes, each short gets the one of its `places`.
template <uint16_t bits>
GATEFUSE_INLINE Shorts fields(uint64_t all, Shorts places) {
  constexpr uint16_t in_short = 16 / bits;
  const Shorts holders = as_shorts(_mm512_shuffle_epi8(_mm512_set1_epi64(static_cast<int64_t>(all)),
                                                       of_shorts(places / in_short * 0x0202 + 0x0100)));
  return (holders >> (places % in_short * bits)) & uint16_t{(1 << bits) - 1};
}

// An entry has the levels' numbers of its even values in its low byte, and the others in its high one.
template <class Codebook>
struct ShortTable {
  static constexpr int value_bits = 16 / Codebook::entry_values;

  alignas(vector_alignment) uint16_t entries[Codebook::entries]{};

  consteval ShortTable() {
    for (int i = 0; i < Codebook::entries; ++i) {
      const uint32_t entry = formats::entry_bits<Codebook>(i);
      for (int value = 0; value < Codebook::entry_values; ++value) {
        const uint32_t number = (entry >> (value * value_bits)) & ((1U << value_bits) - 1);
        entries[i] |= number << (value % 2 * 8 + value / 2 * value_bits);
      }
    }
  }
};

template <class Codebook>
inline constexpr ShortTable<Codebook> short_table;

// Ignores the bits of the numbers from `count` up.
template <uint16_t count>
GATEFUSE_INLINE Shorts look_up(const uint16_t* entries, Shorts numbers) {
  if constexpr (count == 64) {
    return as_shorts(
        _mm512_permutex2var_epi16(load<__m512i>(entries), of_shorts(numbers), load<__m512i>(entries + 32)));
  } else {
    constexpr uint16_t half = count / 2;
    const __mmask32 upper = _mm512_test_epi16_mask(of_shorts(numbers), _mm512_set1_epi16(half));
    return as_shorts(_mm512_mask_blend_epi16(upper, of_shorts(look_up<half>(entries, numbers)),
                                             of_shorts(look_up<half>(entries + half, numbers))));
  }
}

// Its Step adds numbers(block, half), of the entries that hold that half of each 8 values; signs(block), as a
// byte in each short; and multipliers(block).
template <class Format>
struct CodebookStep {
  using Codebook = typename Format::Codebook;
  static constexpr int run_vectors = step_vectors;

  GATEFUSE_INLINE static StepInputs arrange(const SectionOf<Format>* sections) {
    const StepInputs in_order = arrange_groups(sections);
    StepInputs inputs = in_order;
#pragma GCC unroll 4
    for (int vector = 0; vector < step_vectors; ++vector) {
      inputs.codes[vector] = to_words(look_up<128>(reinterpret_cast<const uint16_t*>(in_order.codes),
                                                   short_numbers * 4 + static_cast<uint16_t>(vector)));
    }
    return inputs;
  }

  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    constexpr int bits = ShortTable<Codebook>::value_bits;
    constexpr uint64_t zeros = Format::zero * 0x0101010101010101U;
    const Words entries = to_words(
        look_up<Codebook::entries>(short_table<Codebook>.entries, Step<Format>::numbers(block, vector / 2)));
    const Words numbers = (entries >> (vector * bits % 8)) & (((1U << bits) - 1) * 0x01010101U);
    // The shift puts an odd value's sign in the high byte, where its neighbour's is in the low one.
    const Words signs = to_words(Step<Format>::signs(block));
    const Words own_signs = move_bits(signs | (signs << 7), broadcast(2U * vector), 1, 3);
    return look_up_bytes(numbers | own_signs, {zeros + Codebook::levels, zeros - Codebook::levels});
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    constexpr float fraction = 1.0F / (1 << Format::fraction_bits);
    return to_floats(Step<Format>::multipliers(block)) * (broadcast_half(load<uint16_t>(block)) * fraction);
  }
  GATEFUSE_INLINE static Words scale_places(int /*vector*/) { return lane_numbers; }

  // From the nibbles of its spans.
  GATEFUSE_INLINE static Words odd_multipliers(uint64_t all) {
    return (to_words(fields<4>(all, short_numbers / (Format::scale_values / 8))) & 15U) * 2 + 1;
  }

  // Where an entry has four values, two numbers lie in each short.
  GATEFUSE_INLINE static Shorts alternate_bytes(const uint8_t* bytes, int half) {
    return (load<Shorts>(bytes) >> (8 * half)) & 0xFF;
  }
};

template <>
struct Step<formats::IQ2_XXS> : CodebookStep<formats::IQ2_XXS> {
  GATEFUSE_INLINE static Shorts numbers(const uint8_t* block, int /*half*/) {
    return spread_bytes(load<Words>(block + 2), 0);
  }
  GATEFUSE_INLINE static Shorts signs(const uint8_t* block) {
    return spread_bytes(formats::IQ2_XXS::signs(load<Words>(block + 2)), 4);
  }
  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) {
    return (pick(load<Words>(block + 2), lane_numbers | 1U) >> 27) | 1U;
  }
};

template <>
struct Step<formats::IQ2_XS> : CodebookStep<formats::IQ2_XS> {
  GATEFUSE_INLINE static Shorts numbers(const uint8_t* block, int /*half*/) {
    return load<Shorts>(block + 2);
  }
  GATEFUSE_INLINE static Shorts signs(const uint8_t* block) {
    return as_shorts(native(formats::IQ2_XXS::with_parities(to_words(load<Shorts>(block + 2) >> 9))));
  }
  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) {
    return odd_multipliers(load<uint64_t>(block + 66));
  }
};

template <>
struct Step<formats::IQ2_S> : CodebookStep<formats::IQ2_S> {
  GATEFUSE_INLINE static Shorts numbers(const uint8_t* block, int /*half*/) {
    return bytes_as_shorts(block + 2) | (fields<2>(load<uint64_t>(block + 66), short_numbers) << 8);
  }
  GATEFUSE_INLINE static Shorts signs(const uint8_t* block) { return bytes_as_shorts(block + 34); }
  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) {
    return odd_multipliers(load<uint64_t>(block + 74));
  }
};

template <>
struct Step<formats::IQ3_XXS> : CodebookStep<formats::IQ3_XXS> {
  GATEFUSE_INLINE static Words section_words(const uint8_t* block) {
    return pick(both_halves(block + 66), lane_numbers / 2);
  }

  GATEFUSE_INLINE static Shorts numbers(const uint8_t* block, int half) {
    return alternate_bytes(block + 2, half);
  }
  GATEFUSE_INLINE static Shorts signs(const uint8_t* block) {
    return spread_bytes(formats::IQ2_XXS::signs(section_words(block)), 0);
  }
  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) { return (section_words(block) >> 27) | 1U; }
};

template <>
struct Step<formats::IQ3_S> : CodebookStep<formats::IQ3_S> {
  GATEFUSE_INLINE static Shorts numbers(const uint8_t* block, int half) {
    const Shorts ninth_bits = fields<2>(load<uint64_t>(block + 66), short_numbers);
    return alternate_bytes(block + 2, half) | ((ninth_bits << (8 - half)) & 0x100);
  }
  GATEFUSE_INLINE static Shorts signs(const uint8_t* block) { return bytes_as_shorts(block + 74); }
  GATEFUSE_INLINE static Words multipliers(const uint8_t* block) {
    return odd_multipliers(load<uint32_t>(block + 106));
  }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET::along_rows
