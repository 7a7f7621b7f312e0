// The interface between weight formats and kernels.
//
// A quantized block is a series of groups of 16 values, and
//
//   value = scale * multiplier * (code - zero) - minimum * minimum_multiplier.
//
// A format says where a group's codes and scales lie. It reads through a `Block`, which each back end
// supplies over its own registers, so one decoder becomes scalar, SIMD or GPU code:
//
//   block.byte(offset), block.half(offset)   one field, as uint32_t and as float, or as vectors of them
//   block.bytes(offset)                      16 bytes, as the back end's Codes
//   block.bits(offset, to)                   16 bits, one to a byte, at bit `to`
//   codes.field(from, width, to)             in each byte, `width` bits moved from bit `from` to bit `to`
//   codes | codes
//   codes.flip_sign()                        signed bytes to bytes offset by 128
//   codes.look_up(table)                     4-bit codes replaced by entries of a CodeTable
//
// Codes that do not lie a byte apart are put together a word of four at a time; see Wordwise. For that:
//
//   block.pair(offset), block.word(offset)   16 and 32 bits at an even offset
//   Block::widen(bits)                       the f16 in the low 16 bits
//   Block::ternary_digits(word, place)       of each byte, read as a fraction of 256
//   Block::join(four words)                  the back end's Codes
//
// Formats with a codebook look their codes up; see Entrywise. An entry has the form that suits the back end:
//
//   Block::entry<Format>(block, group, index)                the one that starts at that word of the group
//   Block::levels<Format>(entry, part)                       of its first or second four values, as bytes
//   Block::signed_levels<Format>(entry, part, signs, byte)   zero plus or minus those, by 4 bits of that byte
#pragma once

#include <initializer_list>
#include <type_traits>

#include "base/half.h"
#include "base/portable.h"
#include "base/type.h"

namespace gatefuse::formats {

inline constexpr int group_values = 16;

// Of one group. `Real` is float, or a vector of floats with a lane for each row.
template <class Real>
struct ScalesOf {
  using Integer = decltype(+(Real{} < Real{}));

  Real scale{};  // the same in the whole block, unless the format has float_scales
  Integer multiplier = Integer{} + 1;
  Real minimum{};  // the same in the whole block
  Integer minimum_multiplier = Integer{} + 1;
};
using Scales = ScalesOf<float>;

// Multipliers come as unsigned words, in which a negative one has wrapped around.
template <class Real, class Word = typename ScalesOf<Real>::Integer>
GATEFUSE_INLINE ScalesOf<Real> make_scales(Real scale, Word multiplier = Word{} + 1, Real minimum = Real{},
                                           Word minimum_multiplier = Word{} + 1) {
  using Integer = typename ScalesOf<Real>::Integer;
  return {scale, bit_cast<Integer>(multiplier), minimum, bit_cast<Integer>(minimum_multiplier)};
}

// 16 bytes, the first in the lowest bits of `low`.
struct CodeTable {
  uint64_t low;
  uint64_t high;
};

// Defaults of a quantized format. It adds `type`, `block_values`, `block_bytes`, `largest_code`, `zero`,
// `codes(block, group)` and `scales(block, group)`.
struct Quantized {
  static constexpr bool quantized = true;
  static constexpr bool has_minimum = false;
  static constexpr int scale_values = 32;  // neighbours that share their Scales
  // Whether values can be too small for f16 to hold them, as with a scale that is not an f16 itself.
  static constexpr bool wide_range = false;
  static constexpr bool float_scales = false;  // whether `scale` varies within a block
  // The scale is an f16 divided by 2^fraction_bits. A kernel that works in f16 divides the codes instead.
  static constexpr int fraction_bits = 0;
  using Codebook = void;
};

// For a format that has `word(block, group, index)`, codes 4 index to 4 index + 3, in the place of `codes`.
template <class Format>
struct Wordwise : Quantized {  // NOLINT(bugprone-crtp-constructor-accessibility): it has no data
  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    return Block::join(Format::word(block, group, 0), Format::word(block, group, 1),
                       Format::word(block, group, 2), Format::word(block, group, 3));
  }
};

// For a format that has a `Codebook`, `number(block, group, index)` of the entry that starts at word `index`,
// and `word(block, group, index, entry)`.
template <class Format>
struct Entrywise : Quantized {  // NOLINT(bugprone-crtp-constructor-accessibility): it has no data
  template <class Block>
  GATEFUSE_INLINE static auto codes(const Block& block, int group) {
    constexpr bool has_halves = Format::Codebook::entry_values == 8;
    const auto first = Block::template entry<Format>(block, group, 0);
    const auto second = has_halves ? first : Block::template entry<Format>(block, group, 1);
    const auto third = Block::template entry<Format>(block, group, 2);
    const auto fourth = has_halves ? third : Block::template entry<Format>(block, group, 3);
    return Block::join(Format::word(block, group, 0, first), Format::word(block, group, 1, second),
                       Format::word(block, group, 2, third), Format::word(block, group, 3, fourth));
  }
};

template <class Format>
inline constexpr bool has_codebook = !std::is_void_v<typename Format::Codebook>;

consteval uint64_t level_bytes(std::initializer_list<uint8_t> levels) {
  uint64_t bytes = 0;
  int shift = 0;
  for (const uint64_t level : levels) {
    bytes |= level << shift;
    shift += 8;
  }
  return bytes;
}

// A float format adds `type`, `block_bytes`, `wide_range`, its `Bits` and `to_float(bits)`.
struct Floating {
  static constexpr bool quantized = false;
  static constexpr int block_values = 1;
  using Codebook = void;
};

}  // namespace gatefuse::formats
