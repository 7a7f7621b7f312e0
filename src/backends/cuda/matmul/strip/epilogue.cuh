// Adds up an item's sums and stores them.
#pragma once

#include "backends/cuda/matmul/stream/results.cuh"
#include "backends/cuda/matmul/strip/items.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace gatefuse::cuda::strip {

// By a whole warp, when it takes up a tile. `slot` is that of token lane / 4.
__device__ __forceinline__ void note_out_rows(const Arguments& arguments, Slot slot, char** out_rows) {
  __syncwarp();
  if (threadIdx.x % 4 == 0) {
    out_rows[threadIdx.x % 32 / 4] =
        slot.token >= 0 ? arguments.epilogue.out.row(slot.token, slot.choice) : nullptr;
  }
  __syncwarp();
}

// By one warp, from the sums that the team's members left. A lane has two rows for tokens 2j and 2j + 1.
__device__ __forceinline__ void finish_strip(const Arguments& arguments, const Items& items, uint32_t tile,
                                             int first_row, uint32_t partials, char* const* out_rows) {
  const Epilogue& epilogue = arguments.epilogue;
  const View& out = epilogue.out;
  const int lane = threadIdx.x % 32;
  const int rows[2] = {first_row + lane / 4, first_row + lane / 4 + (epilogue.gated ? 0 : warp_pairs)};
  char* const targets[2] = {out_rows[lane % 4 * 2], out_rows[lane % 4 * 2 + 1]};
  float4 total{};
#pragma unroll 1
  for (int first = 0; first < arguments.spans; first += 4) {
#pragma unroll
    for (int member = first; member < first + 4; ++member) {
      if (member >= arguments.spans) continue;
      const uint4 part = read_shared_128(partials + member * Limits::sum_bytes + 16 * lane);
      total = add_scaled(total, bit_cast<float4>(part), 1.0F);
    }
  }
  float sums[4] = {total.x, total.y, total.z, total.w};
  if (arguments.has_extras) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float factor = epilogue.scales.of(side, items.expert(tile));
      sums[2 * side] *= factor;
      sums[2 * side + 1] *= factor;
      const View& bias = epilogue.biases[side];
      if (bias.data == nullptr || rows[side] >= out.columns) continue;
      const float value = load(bias.row(items.expert(tile)), bias.type, rows[side]);
      sums[2 * side] += value;
      sums[2 * side + 1] += value;
    }
  }
  store_results(epilogue, sums, rows, targets);
}

}  // namespace gatefuse::cuda::strip
