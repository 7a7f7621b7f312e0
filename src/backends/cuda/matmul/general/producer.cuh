// The general tile kernel's pipeline of activations, from its producer warps to its consumer warps.
//
// A stage holds one, two or four quarters of a tile's tokens, as many as fit, each as swizzled rows of 128
// bytes. After an item's last span comes one stage with what the epilogue needs to know of each token.
#pragma once

#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/matmul/schedule.cuh"
#include "backends/cuda/matmul/tile_epilogue.cuh"

namespace gatefuse::cuda {

// One less than the quarters in a stage.
__device__ __forceinline__ int quarter_mask(int octets) {
  return stage_quarters(8 * octets, GeneralTile::most_tokens) - 1;
}

// Thread (r, p) = (thread / 8, thread % 8) copies piece p of tokens r, r + 16 and so on, and looks up
// token r + 16p for its seven neighbours.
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
    const int octets = divide_up(count, 8);
    const int mask = quarter_mask(octets);
    const int source = schedule.activation_row(slot);
    const float scale = x.scales[source];
    tile = schedule.item(index += gridDim.x).tile;
    const uint16_t* rows[GeneralTile::most_tokens / 16];
#pragma unroll
    for (int pass = 0; pass < GeneralTile::most_tokens / 16; ++pass)
      rows[pass] = x.values + int64_t{__shfl_sync(all_lanes, source, pass, 8)} * x.row_values + piece * 8;

    for (int quarter = 0; quarter < 4 * arguments.weights.spans; ++quarter) {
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
