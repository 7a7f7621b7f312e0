// The general tile kernel's pipeline of activations, from its producer warps to its consumer warps.
//
// A stage of halves holds one, two or four quarters of a tile's tokens, as many as fit, each as swizzled rows
// of 128 bytes. A stage of bytes holds a span of 16 tokens. After an item's last span comes one stage with
// what the epilogue needs to know of each token.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/schedule.cuh"
#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

// One less than the quarters in a stage.
__device__ __forceinline__ int quarter_mask(int octets) {
  return stage_quarters(8 * octets, GeneralTile::most_tokens) - 1;
}

// Thread (r, p) = (thread / 8, thread % 8) copies every eighth piece from p on, of tokens r, r + 16 and so
// on.
using TokenRows = const uint16_t * [GeneralTile::most_tokens / 16];

__device__ __forceinline__ void copy_halves(Ring& ring, const TokenRows& rows, int count, int spans) {
  const int row = threadIdx.x / 8;
  const int piece = threadIdx.x % 8;
  const int octets = divide_up(count, 8);
  const int mask = quarter_mask(octets);
  for (int quarter = 0; quarter < 4 * spans; ++quarter) {
    if ((quarter & mask) == 0) ring.await_empty();
    const uint32_t to =
        ring.stage() + ((quarter & mask) * 8 * octets + row) * quarter_bytes + (piece ^ row % 8) * 16;
#pragma unroll
    for (int pass = 0; pass < GeneralTile::most_tokens / 16; ++pass) {
      if (row + 16 * pass < count) copy_16_async(to + 16 * pass * quarter_bytes, rows[pass] + quarter * 64);
    }
    if ((quarter & mask) == mask) {
      arrive_after_copies(ring.full());
      ring.advance();
    }
  }
}

__device__ __forceinline__ void copy_bytes(Ring& ring, const TokenRows& rows, int count, int spans) {
  const int row = threadIdx.x / 8;
  const int piece = threadIdx.x % 8;
  for (int span = 0; span < spans; ++span) {
#pragma unroll
    for (int pass = 0; pass < GeneralTile::most_tokens / 16; ++pass) {
      if (16 * pass >= count) break;
      const auto* from = reinterpret_cast<const char*>(rows[pass]) + span * sizeof(ByteSpan);
      const uint32_t to = ring.stage() + row * ByteTile::pitch + piece * 16;
      ring.await_empty();
#pragma unroll
      for (int offset = 0; offset < sizeof(ByteSpan); offset += 8 * 16) {
        if (row + 16 * pass < count && offset + piece * 16 < sizeof(ByteSpan))
          copy_16_async(to + offset, from + offset);
      }
      arrive_after_copies(ring.full());
      ring.advance();
    }
  }
}

// Thread (r, p) looks up token r + 16p for its seven neighbours.
template <bool in_bytes>
__device__ __forceinline__ void produce_activations(const TileArguments& arguments, Ring ring) {
  const Schedule schedule(arguments);
  const Activations& x = arguments.x;
  const int row = threadIdx.x / 8;
  const int piece = threadIdx.x % 8;
  const int own = row + 16 * piece;

  uint32_t index = blockIdx.x;
  Tile tile = schedule.item(index).tile;
  Slot slot = schedule.slot(tile, own);
  while (tile.count != 0) {
    const int count = tile.count;
    const int source = schedule.activation_row(slot);
    const float scale = x.scales[source];
    tile = schedule.item(index += gridDim.x).tile;
    TokenRows rows;
#pragma unroll
    for (int pass = 0; pass < GeneralTile::most_tokens / 16; ++pass)
      rows[pass] = x.values + int64_t{__shfl_sync(all_lanes, source, pass, 8)} * x.row_values + piece * 8;

    if constexpr (in_bytes) {
      copy_bytes(ring, rows, count, arguments.weights.spans);
    } else {
      copy_halves(ring, rows, count, arguments.weights.spans);
    }

    const int64_t offset = schedule.output_offset(slot);
    slot = schedule.slot(tile, own);
    ring.await_empty();
    if (own < GeneralTile::most_tokens) {
      auto& notes = shared_object<TokenNotes<GeneralTile>>(ring.stage());
      notes.offsets[own] = offset;
      notes.scales[own] = scale;
    }
    arrive(ring.full());
    ring.advance();
  }
  commit_copies();
  await_copies<0>();
}

}  // namespace gatefuse::cuda
