// The layers of a model for one token, in one launch.
//
// Each multiprocessor has one block, which takes part in every stage. A stage ends with no barrier across
// the grid: the next one waits for the very values that it reads. Meanwhile the block's copiers fill its ring
// with the weights of later stages. Blocks wait for each other, so the launch must be cooperative.

#include "backends/cuda/layers/mail.cuh"
#include "backends/cuda/layers/stages.h"
#include "backends/cuda/matmul/row_decoder.cuh"  // whose codebooks the host has to know too
#include "backends/cuda/ptx/dependency.cuh"
#include "formats/list.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backends/cuda/layers/attention.cuh"
#include "backends/cuda/layers/copier.cuh"
#include "backends/cuda/layers/delta.cuh"
#include "backends/cuda/layers/product.cuh"
#endif

namespace gatefuse::cuda::layers {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ Token read_token(const TokenArrays& arrays) {
  const auto read = [](const int* array, int otherwise) { return array != nullptr ? *array : otherwise; };
  const int state_slot = read(arrays.state_slot, -1);
  return {.keys = read(arrays.start, 0) <= 0 ? read(arrays.length, 0) : 0,
          .slot = read(arrays.slot, -1),
          .position = read(arrays.position, -1),
          .written_slot = read(arrays.written_slot, -1),
          .state_slot = state_slot < arrays.state_slots ? state_slot : -1,
          .fresh = read(arrays.state_length, 2) <= 1};
}

__device__ __forceinline__ void prepare_memory(const Arguments& arguments, Memory& memory, int warp) {
  if (warp < 4) fetch_stage(arguments, warp % 2, memory.stages[warp / 2]);
  if (threadIdx.x == Block::threads - 1) memory.token = read_token(arguments.token);
  if (threadIdx.x < Block::bays) {
    initialize_barrier(full_barrier(memory, threadIdx.x), 1);
    memory.labels[threadIdx.x] = 0;
    initialize_barrier(empty_barrier(memory, threadIdx.x), empty_arrivals);
    publish_barriers();
  }
  auto* sums = reinterpret_cast<float4*>(block_sums());
#pragma unroll 1
  for (int i = threadIdx.x; i < (arguments.scratch_offset - sizeof(Memory)) / sizeof(float4);
       i += Block::threads)
    sums[i] = {};
  await_copies<0>();
  __syncthreads();
}

__device__ __forceinline__ void work(const Arguments& arguments, Memory& memory, int warp, uint64_t* clocks) {
  Units units(warp);
#pragma unroll 1
  for (Worker worker{arguments, memory, warp}; worker.stage < arguments.stage_count; ++worker.stage) {
    // Every stage has a barrier, after which all workers see the next one.
    if (warp == Block::workers / 2 - 1) {
      fetch_stage(arguments, worker.stage + 2, memory.stages[0]);
      await_copies<1>();
    }
    // The last block has a part in every mixer.
    if (clocks != nullptr && threadIdx.x == 0 && blockIdx.x == gridDim.x - 1)
      clocks[worker.stage] = nanoseconds();
    __syncwarp();
    const Stage& stage = memory.stages[0][worker.stage % queued_stages];
    if (stage.kind == Kind::product) {
      run_product(worker, stage.product, units);
    } else if (stage.kind == Kind::attention) {
      run_attention(worker, stage.attention);
    } else {
      run_delta(worker, stage.delta);
    }
  }
}

#endif

// `clocks` is optional, and has one for each stage.
__global__ __launch_bounds__(Block::threads,
                             1) void layers_kernel(const __grid_constant__ Arguments arguments,
                                                   uint64_t* clocks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Memory& memory = block_memory();
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  prepare_memory(arguments, memory, warp);
  if (warp < Block::workers) {
    work(arguments, memory, warp, clocks);
  } else {
    Copier(arguments, memory, warp - Block::workers).run();
  }
#endif
}

__global__ void open_mail_kernel(Opening opening, uint64_t* clock) {
  await_previous_kernel(clock);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; 4 * i < opening.words; i += gridDim.x * blockDim.x) {
    reinterpret_cast<float4*>(opening.mail)[i] =
        4 * i < opening.columns ? as_mail(reinterpret_cast<const float4*>(opening.x)[i]) : missing_four();
  }
}

}  // namespace

Kernel kernel() { return layers_kernel; }
OpeningKernel opening_kernel() { return open_mail_kernel; }

}  // namespace gatefuse::cuda::layers
