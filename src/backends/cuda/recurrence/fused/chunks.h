// The delta rule in chunks of tokens, on the matrix units (Yang et al., "Gated Delta Networks"). With S the
// state before a chunk, and K, Q and V a row for each of its tokens:
//   U = corrections (V - from_start K S)
//   out = from_start Q S + readings U
//   S = from_start[last] S + K^T to_end U
// The tables need no state, so one launch makes them for all chunks at once. The next runs through the
// chunks, and a third applies the norm and the gate.
#pragma once

#include "backends/cuda/recurrence/fused/arguments.h"

namespace gatefuse::cuda::delta {

inline constexpr int chunk_tokens = 32;
inline constexpr float key_scale = 0x1p14F;  // puts normalized values where f16 has all its precision

// A lower triangle in squares of 8 x 8, each of which is one operand of the matrix instruction.
struct Triangle {
  static constexpr int side = chunk_tokens / 8;
  float squares[side * (side + 1) / 2][8][8];

  GATEFUSE_INLINE static int square(int row, int column) { return row * (row + 1) / 2 + column; }
};

// Of one head in one chunk.
struct alignas(16) Tables {
  Triangle corrections;
  Triangle readings;
  float from_start[chunk_tokens];  // the decay up to and with each token
  float to_end[chunk_tokens];      // and after it
};

// Of one key head in one chunk: the rows of K and then of Q, times key_scale and padded with zeros to `size`.
// Each value is the sum of two f16 numbers, which keeps about 22 bits.
template <int size>
struct alignas(16) KeyTile {
  struct Row {
    uint16_t high[size];
    uint16_t low[size];
    uint16_t gap[8];  // spreads a column over the banks of shared memory
  };
  Row rows[2 * chunk_tokens];
};

struct ChunkArguments : Arguments {
  void* tiles;     // KeyTile [chunks, key_heads]
  Tables* tables;  // [chunks, heads]

  // Each sequence's chunks have a place that follows from its start alone. Some places stay empty.
  GATEFUSE_INLINE int first_chunk(int sequence) const { return start(sequence) / chunk_tokens + sequence; }
  GATEFUSE_INLINE int chunks() const { return stretches.tokens / chunk_tokens + stretches.sequences; }
};

// It also convolves V into `out`, where the others work in place.
void launch_tables(Launcher& launcher, const ChunkArguments& arguments);
void launch_scan(Launcher& launcher, const ChunkArguments& arguments);
void launch_gated_norm(Launcher& launcher, const Arguments& arguments);

}  // namespace gatefuse::cuda::delta
