// The transposed matmul on wgmma. Two warpgroups decode stages into a ring, and two multiply them with 64
// tokens each. Every warp copies only what it reads itself, so the ring is all that ties them together, and
// the next item is decoded while this one is stored.

#include "backends/cuda/attention/products.cuh"
#include "backends/cuda/matmul/ring.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/transposed/weights.cuh"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using Buffers = TransposedBuffers<true>;

// The units of the stages' weights follow their barriers.
__device__ __forceinline__ float& unit_of(const Ring& ring) {
  return shared_object<float>(ring.full() + 16 * Buffers::counts.decoded);
}

__device__ __forceinline__ void decode_item(const TransposedArguments& arguments, const TransposedItem& item,
                                            Buffers buffers, Ring& ring) {
  constexpr int depth = Buffers::counts.packed;
  const WeightSpan<false> weights(arguments, item);
#pragma unroll 1
  for (int stage = item.first_stage - depth; stage < item.end_stage; ++stage) {
    if (stage >= item.first_stage) {
      await_copies<depth - 1>();
      __syncwarp();
      ring.await_empty();
      weights.decode(stage, buffers.packed(stage), ring.stage());
      if (threadIdx.x == 0) unit_of(ring) = weights.unit();
      fence_for_wgmma();
      __syncwarp();
      arrive_if(threadIdx.x % 32 == 0, ring.full());
      ring.advance();
    }
    if (stage + depth < item.end_stage) weights.copy(stage + depth, buffers.packed(stage + depth));
    commit_copies();
  }
}

__device__ __forceinline__ void multiply_item(const TransposedArguments& arguments,
                                              const TransposedItem& item, Buffers buffers, Ring& ring) {
  using namespace attention;  // whose second product this is
  constexpr int depth = Buffers::counts.activations;
  const ItemTokens tokens(arguments, item);
  const auto fetch = [&](int stage) {
    if (stage < item.end_stage) tokens.copy(stage, buffers.activations(stage));
    commit_copies();
  };
#pragma unroll 1
  for (int stage = item.first_stage; stage < item.first_stage + depth; ++stage) fetch(stage);

  float sums[2][64] =
      {};  // of two panels each, since an instruction cannot name more than the launch's registers
  float unit = 0;
  uint32_t last_barrier = 0;
  int stage = item.first_stage;
#pragma unroll 1
  do {
    await_copies<depth - 1>();
    __syncwarp();
    // Half a stage stays under way while the other half's tokens are read.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t left[8];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 loaded = load_matrices(
            square_at(buffers.activations(stage), ItemTokens::first_of_warp(), 2 * half + step));
        memcpy(left + 4 * step, &loaded, sizeof(loaded));
      }
      if (half == 0) ring.await_full();
      pin(left);
      open_products();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          constexpr int panel_bytes = TransposedTile::panel_bytes;
          const int pieces = (2 * half + step) * quarter_bytes + side * 2 * panel_bytes / 16;
          mix_step<Type::f16>(sums[side], left + 4 * step, describe_tile(ring.stage(), pieces, panel_bytes));
        }
      }
      close_products();
      if (half == 1) fetch(stage + depth);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (half == 0) arrive_if(threadIdx.x % 32 == 0 && stage != item.first_stage, last_barrier);
    }
    unit = unit_of(ring);
    __syncwarp();
    last_barrier = ring.full() + 8;
    ring.advance();
  } while (++stage < item.end_stage);
  await_products<0>(sums[0]);
  pin(sums[1]);
  arrive_if(threadIdx.x % 32 == 0, last_barrier);
#pragma unroll
  for (int side = 0; side < 2; ++side)
    tokens.store<2>(sums[side], ItemTokens::first_of_warp(), 2 * side, unit);
}

#endif

__global__ __launch_bounds__(2 * TransposedTile::threads, 1) void transposed_hopper_kernel(
    const __grid_constant__ TransposedArguments arguments, uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int warps = TransposedTile::threads / 32;
  constexpr int stages = Buffers::counts.decoded;
  extern __shared__ __align__(16) float dynamic_memory[];
  __shared__ uint64_t barriers[2 * stages][2];
  const Buffers buffers{round_up(shared_address(dynamic_memory), 1024), arguments.pitch};
  Ring ring(shared_address(barriers), buffers.start, stages, TransposedTile::decoded_bytes);
  if (threadIdx.x < stages) ring.initialize(threadIdx.x, warps, warps);
  touch_arguments(arguments);
  __syncthreads();
  await_previous_kernel(clock);

  // The shuffles tell the compiler that all lanes agree.
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const uint32_t items = __shfl_sync(all_lanes, TransposedItem::count(arguments), 0);
  if (warp < warps) {
    give_up_registers<80>();
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < items; index += gridDim.x)
      decode_item(arguments, TransposedItem::at(arguments, index), buffers, ring);
  } else {
    claim_registers<176>();
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < items; index += gridDim.x) {
      const TransposedItem item = TransposedItem::at(arguments, index);
      if ((warp - warps) / 4 * 64 < __shfl_sync(all_lanes, item.tile.count, 0)) {
        multiply_item(arguments, item, buffers, ring);
        continue;
      }
#pragma unroll 1
      for (int stage = item.first_stage; stage < item.end_stage; ++stage) {
        ring.await_full();
        ring.release();
      }
    }
  }
#endif
}

}  // namespace

TransposedKernel hopper_transposed_kernel() { return transposed_hopper_kernel; }

}  // namespace gatefuse::cuda
