// How the matmul kernels cut up their operands.
//
// A warp multiplies 8 pairs of weight rows: a gate row and its up row, or else two neighbours. Lane
// (g, j) = (lane / 4, lane % 4) decodes pair g. The inner dimension goes in spans of 256 values, a span in
// four quarters, and in each quarter a lane decodes one group of 16 values, for four products of depth 16.
// Which group that is suits the format, and the activations are put in the same order.
#pragma once

#include "base/portable.h"
#include "formats/decoder.h"

namespace gatefuse::cuda {

inline constexpr int warp_pairs = 8;
inline constexpr int span_values = 256;
inline constexpr int quarter_bytes = 128;  // of one token's activations

enum class Order {
  // A lane's four groups are those that share their bytes in the K formats.
  interleaved,
  // A quarter is 64 neighbours, so that a float format can be staged a quarter at a time.
  sequential,
  // Activations alone: not halves, but a ByteSpan for each span.
  bytes,
};

// A span of activations in 8 bits.
struct alignas(16) ByteSpan {
  int8_t codes[span_values];
  float scales[span_values / 32];
  // Of each group's values before rounding, as halves: [j][quarter] in the interleaved order.
  uint16_t sums[span_values / formats::group_values];
};

GATEFUSE_INLINE constexpr int group_of(Order order, int quarter, int j) {
  return order == Order::interleaved ? (j & 2) << 2 | quarter << 1 | (j & 1) : quarter << 2 | j;
}

// What is staged of one row at a time, in pieces of 16 bytes.
template <class Format>
struct Chunk {
  static constexpr Order order = Format::quantized ? Order::interleaved : Order::sequential;
  static constexpr int quarters = Format::quantized ? 4 : 1;
  static constexpr int per_span = 4 / quarters;
  static constexpr int values = quarters * 64;
  static constexpr int bytes = values / Format::block_values * Format::block_bytes;
  // If not, a chunk keeps in shared memory the offset from a multiple of 16 that it has in the bank.
  static constexpr bool aligned = !Format::quantized || Format::block_bytes % 16 == 0;
  static constexpr int largest_shift = aligned ? 0 : 14 + Format::block_bytes % 2;
  static constexpr int pieces = divide_up(bytes + largest_shift, 16);

  // The padding and the two arrangements spread a warp's reads over the banks.
  // The copy engine takes rows whose bytes are no multiple of 4 only with an even number of pieces.
  static constexpr int even_pieces = bytes % 4 == 0 ? pieces : round_up(pieces, 2);
  static constexpr int pitch = (even_pieces + (!Format::quantized                         ? 1
                                               : even_pieces % 8 == 0 || even_pieces == 4 ? 2
                                                                                          : 0)) *
                               16;
  static constexpr bool pairs_are_adjacent = Format::quantized && aligned;
  static constexpr int pair_stride = pairs_are_adjacent ? 2 * pitch : pitch;
  static constexpr int side_stride = pairs_are_adjacent ? pitch : warp_pairs * pitch;
  static constexpr int stage_bytes = 2 * warp_pairs * pitch;
};

// Of 8 staged rows. It holds all that a decoder reads and ignores: a shift, the rest of a span in which the
// last row ends, and one more word. Otherwise those reads would race with the copy to the next panel.
constexpr int panel_bytes_of(int pitch, int bytes_of_spans) {
  return round_up((warp_pairs - 1) * pitch + (pitch > bytes_of_spans ? pitch : bytes_of_spans) + 15 + 4, 16);
}

// The quarters of a tile's activations that fit a stage made for one quarter of the largest tile.
GATEFUSE_INLINE constexpr int stage_quarters(int tokens, int most_tokens) {
  return 4 * tokens <= most_tokens ? 4 : 2 * tokens <= most_tokens ? 2 : 1;
}

struct GeneralTile {
  static constexpr int most_tokens = 64;
  static constexpr int long_tokens = 96;  // the most where there is room
  static constexpr int most_warps = 8;
  static constexpr int strips = 2;  // of a warp
  static constexpr int pairs = strips * warp_pairs;
};

}  // namespace gatefuse::cuda
