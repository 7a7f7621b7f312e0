// The decoder interface over `lanes` rows at once: a lane holds four neighbouring codes of its own row.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// A group of 16 codes from each row.
struct LaneCodes {
  Words words[4];

  template <class Function>
  GATEFUSE_INLINE LaneCodes map(Function function) const {
    return {{function(words[0]), function(words[1]), function(words[2]), function(words[3])}};
  }

  GATEFUSE_INLINE LaneCodes field(int from, int width, int to = 0) const {
    const uint32_t mask = (((1U << width) - 1) << to) * 0x01010101U;
    return map([=](Words word) { return (from >= to ? word >> (from - to) : word << (to - from)) & mask; });
  }

  GATEFUSE_INLINE LaneCodes operator|(const LaneCodes& other) const {
    return {{words[0] | other.words[0], words[1] | other.words[1], words[2] | other.words[2],
             words[3] | other.words[3]}};
  }

  GATEFUSE_INLINE LaneCodes flip_sign() const {
    return map([](Words word) { return word ^ 0x80808080U; });
  }

  GATEFUSE_INLINE LaneCodes look_up(formats::CodeTable table) const {
    // Entries that use the top bit are looked up flipped, so that a kernel's own flip cancels the one here.
    constexpr uint64_t top_bits = 0x8080808080808080U;
    const bool flips = ((table.low | table.high) & top_bits) != 0;
    if (flips) table = {table.low ^ top_bits, table.high ^ top_bits};
    const LaneCodes entries = map([=](Words word) { return look_up_bytes(word, table); });
    return flips ? entries.flip_sign() : entries;
  }
};

// Each byte keeps one of the low or high 4 bits of a byte, in its place.
GATEFUSE_INLINE Bytes own_bits(Words bits, int byte, int part) {
  return reinterpret_cast<Bytes>(byte_four_times(bits, byte) & (0x08040201U << (4 * part)));
}

// Offsets are constants once a decoder is inlined, so the compiler transposes each 16 bytes only once.
template <class Format>
struct LaneBlock {
  static_assert(Format::block_bytes >= 16);

  const uint8_t* const* rows;
  int64_t start;  // of the block in each row

  GATEFUSE_INLINE LaneCodes bytes(int offset) const {
    LaneCodes codes;
    load_transposed(rows, start + offset, codes.words);
    return codes;
  }

  GATEFUSE_INLINE Words byte(int offset) const { return byte_of(word_with(offset), place(offset) % 4); }
  GATEFUSE_INLINE Floats half(int offset) const { return widen_low_halves(field(offset)); }

  GATEFUSE_INLINE Words word(int offset) const {
    return place(offset) % 4 == 0 ? word_with(offset) : field(offset) | (field(offset + 2) << 16);
  }

  GATEFUSE_INLINE static LaneCodes join(Words first, Words second, Words third, Words fourth) {
    return {{first, second, third, fourth}};
  }

  // Multiplying by 3 drops a digit, and the first one is the count of the thirds that a byte passes.
  GATEFUSE_INLINE static Words ternary_digits(Words word, int place) {
    using Signed = int8_t __attribute__((vector_size(sizeof(Words))));
    auto bytes = reinterpret_cast<Bytes>(word ^ 0x80808080U);
#pragma GCC unroll 4
    for (int i = 0; i < place; ++i) {
      Bytes twice = bytes + bytes;
      pin(twice);  // or the compiler would multiply, which no instruction does to bytes
      bytes += twice;
    }
    const auto fractions = reinterpret_cast<Signed>(bytes);
    return reinterpret_cast<Words>(-(fractions > int8_t{85 - 128}) - (fractions > int8_t{170 - 128}));
  }

  GATEFUSE_INLINE LaneCodes bits(int offset, int to) const {
    const Words all = field(offset);
    const auto spread = [=](int byte, int part) {
      return ~reinterpret_cast<Words>(own_bits(all, byte, part) == 0) & (0x01010101U << to);
    };
    return {{spread(0, 0), spread(0, 1), spread(1, 0), spread(1, 1)}};
  }

  // Where a byte lies among the 16 that are read with it, which are all inside the block.
  GATEFUSE_INLINE static int place(int offset) {
    return offset - lesser(offset / 16 * 16, Format::block_bytes - 16);
  }
  GATEFUSE_INLINE Words word_with(int offset) const {
    return bytes(offset - place(offset)).words[place(offset) / 4];
  }
  // In the low bits, under whatever follows it.
  GATEFUSE_INLINE Words field(int offset) const { return word_with(offset) >> (place(offset) % 4 * 8); }
};

}  // namespace gatefuse::cpu::GATEFUSE_SET
