// The transposed matmul on mma.sync. All warps decode a stage, and then each multiplies one of its panels
// with half of the tokens.

#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/transposed/weights.cuh"

namespace gatefuse::cuda {

namespace {

template <bool has_floats>
__global__ __launch_bounds__(TransposedTile::threads,
                             1) void transposed_kernel(const __grid_constant__ TransposedArguments arguments,
                                                       uint64_t* clock) {
  extern __shared__ __align__(16) float dynamic_memory[];
  await_previous_kernel(clock);
  if (blockIdx.x >= TransposedItem::count(arguments)) return;
  const TransposedItem item = TransposedItem::at(arguments, blockIdx.x);
  const ItemTokens tokens(arguments, item);
  const WeightSpan<has_floats> weights(arguments, item);
  const TransposedBuffers<false> buffers{round_up(shared_address(dynamic_memory), 1024), arguments.pitch};
  const auto fetch = [&](int stage) {
    weights.copy(stage, buffers.packed(stage));
    tokens.copy(stage, buffers.activations(stage));
    commit_copies();
  };
  const int panel = threadIdx.x / 32 % 4;
  const int first_token = threadIdx.x / 128 * 64;
  float sums[4][32] = {};
  fetch(item.first_stage);
#pragma unroll 1
  for (int stage = item.first_stage; stage < item.end_stage; ++stage) {
    await_copies<0>();
    __syncthreads();
    weights.decode(stage, buffers.packed(stage), buffers.start);
    __syncthreads();
    if (stage + 1 < item.end_stage) fetch(stage + 1);
    if (first_token >= item.tile.count) continue;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint4 right[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        right[pair] = load_transposed_matrices(
            square_at(buffers.start + panel * TransposedTile::panel_bytes, 16 * step, pair));
      }
#pragma unroll
      for (int patch = 0; patch < 4; ++patch) {
        const uint4 loaded =
            load_matrices(square_at(buffers.activations(stage), first_token + 16 * patch, step));
        const uint32_t left[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          multiply_f16(sums[patch] + 8 * pair, left, right[pair].x, right[pair].y);
          multiply_f16(sums[patch] + 8 * pair + 4, left, right[pair].z, right[pair].w);
        }
      }
    }
  }
#pragma unroll
  for (int patch = 0; patch < 4; ++patch)
    tokens.store<1>(sums[patch], first_token + 16 * patch, panel, weights.unit());
}

}  // namespace

TransposedKernel general_transposed_kernel(bool has_floats) {
  return has_floats ? transposed_kernel<true> : transposed_kernel<false>;
}

}  // namespace gatefuse::cuda
