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
#pragma once

#include "base/half.h"
#include "base/portable.h"
#include "base/type.h"

namespace gatefuse::formats {

inline constexpr int group_values = 16;

// Of one group. `Real` is float, or a vector of floats with a lane for each row.
template <class Real>
struct ScalesOf {
  using Integer = decltype(+(Real{} < Real{}));

  Real scale{};  // the same in the whole block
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
};

// A float format adds `type`, `block_bytes`, `wide_range`, its `Bits` and `to_float(bits)`.
struct Floating {
  static constexpr bool quantized = false;
  static constexpr int block_values = 1;
};

}  // namespace gatefuse::formats
