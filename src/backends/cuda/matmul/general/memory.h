// How the general tile kernel divides its shared memory: two stages of tokens, the notes, and each warp's
// rows.
#pragma once

#include "backends/cuda/matmul/layout.h"

namespace gatefuse::cuda {

struct GeneralMemory {
  // Of the current item and the next one, and of the last one, which slow warps may still be finishing.
  static constexpr int notes = 3;

  // `chunk_pitch` and `span_bytes` are the format's.
  static constexpr GeneralMemory of(bool in_bytes, bool quantized, int chunk_pitch, int span_bytes) {
    // Formats of about 4 bits leave the shared memory and the registers for long tiles.
    constexpr int longest_short_row = 160;
    const int row_pitch = quantized ? chunk_pitch : span_bytes / 2 + 16;
    return {!in_bytes && row_pitch <= longest_short_row ? GeneralTile::long_tokens : GeneralTile::most_tokens,
            in_bytes ? static_cast<int>(sizeof(ByteSpan)) / 2 + 16 : 2 * quarter_bytes, row_pitch};
  }
  template <class Format>
  static constexpr GeneralMemory of(bool in_bytes) {
    using Shape = Chunk<Format>;
    return of(in_bytes, Format::quantized, Shape::pitch, Shape::per_span * Shape::bytes);
  }

  constexpr int stage_bytes() const { return tokens * token_pitch; }
  constexpr int note_bytes() const { return 16 * tokens + 16; }
  constexpr int weights_offset() const { return 2 * stage_bytes() + notes * note_bytes(); }
  constexpr int warp_bytes() const { return 2 * GeneralTile::pairs * row_pitch; }
  // A decoder may read a word past the last row.
  constexpr int bytes(int warps) const { return weights_offset() + warps * warp_bytes() + 16; }

  int tokens;       // the most in a tile
  int token_pitch;  // of half a span; that of bytes spreads 8 tokens over the banks
  int row_pitch;    // of a span of codes, or half a span of floats
};

}  // namespace gatefuse::cuda
