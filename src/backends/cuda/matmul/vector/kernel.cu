// The matmul for one token, over several matrices in any formats: the projections of one input, or the routed
// experts and the shared one.
//
// Each multiprocessor gets one block, with an equal share of each matrix. Four warps copy its weights through
// a ring, and twelve multiply them with the activations, which they have rounded into shared memory. A block
// takes half of a multiprocessor, so the next kernel fills its own ring while this one drains.

#include "backends/cuda/matmul/vector/epilogue.cuh"
#include "backends/cuda/matmul/vector/multiplier.cuh"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Like touch_arguments. A warp waits for each of its misses in turn, so all warps share them.
__device__ __forceinline__ void touch_share_of(const VectorArguments& arguments, int warp) {
  constexpr int words = sizeof(arguments) / 4;
  constexpr int share = divide_up(words, VectorBlock::threads / 32);
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < share; i += 16)
    mixed += reinterpret_cast<const uint32_t*>(&arguments)[min(warp * share + i, words - 1)];
  if (mixed == 0x9E3779B9U) __nanosleep(0);
}

#endif

__global__ __launch_bounds__(VectorBlock::threads,
                             2) void vector_matmul_kernel(const __grid_constant__ VectorArguments arguments,
                                                          uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) char vector_memory[];
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  touch_share_of(arguments, warp);
  auto& memory = *reinterpret_cast<VectorMemory*>(vector_memory);
  auto* staged = reinterpret_cast<StagedSpan*>(vector_memory + sizeof(memory) +
                                               arguments.stages * arguments.stage_bytes);
  auto* sums = reinterpret_cast<float*>(staged + arguments.input_spans);
  auto* outputs = reinterpret_cast<VectorOutput*>(sums + arguments.strips * VectorBlock::strip_sums);
  const int places = arguments.strips * 2 * warp_pairs;
  // Every `step`th stage from `first` on.
  const auto ring = [&](int first, int step) {
    return Ring(shared_address(memory.barriers + first),
                shared_address(&memory + 1) + first * arguments.stage_bytes, arguments.stages,
                arguments.stage_bytes, step);
  };
  static_assert(VectorBlock::most_stages == VectorBlock::threads / 32);
  if (threadIdx.x % 32 == 0) {
    ring(0, 1).initialize(warp, VectorBlock::copiers, arguments.team_warps);
    publish_barriers();
  }
#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < arguments.strips * VectorBlock::strip_sums; i += 4 * VectorBlock::threads)
    *reinterpret_cast<float4*>(sums + i) = {};
  __syncthreads();

  const bool copies = warp < VectorBlock::copiers;
  if (copies) {
    const auto locate = [&] {
#pragma unroll 1
      for (int place = threadIdx.x; place < places; place += copier_threads)
        outputs[place] = locate_output(arguments, place);
    };
    copy_parcels(arguments, warp, ring(0, 1), memory, locate, [&] {
      await_and_release_if(arguments.releases_at_once());
#pragma unroll 1
      for (int place = threadIdx.x; place < places; place += copier_threads)
        load_addends(arguments, memory.chosen, place, outputs[place]);
      __syncwarp();
      if (arguments.has_floats) multiply_float_rows(arguments, sums);
    });
    if (arguments.routing.logits.data != nullptr && arguments.combines && blockIdx.x == 0 && warp == 0)
      write_choices(arguments.routing.ids, arguments.routing.weights, 0, memory.chosen);
  } else {
    const int own = warp - VectorBlock::copiers;
    // The last warp has the least of the activations to round.
    if (own == VectorBlock::multipliers - 1) {
      if (arguments.slots.ids.data != nullptr) choose_slots(arguments, memory);
      if (arguments.has_floats) prefetch_float_rows(arguments);
    }
    const int parcels = unforeseen(count_parcels(arguments));
    const int team = unforeseen(own / arguments.team_warps);
    if (arguments.norm_weight.data != nullptr) {
      const float squares = warp_sum(stage_inputs<2, true>(arguments, own, staged, clock));
      if (threadIdx.x % 32 == 0) memory.squares[own] = squares;
    } else {
      stage_inputs<4, false>(arguments, own, staged, clock);
    }
    synchronize_some(1, 32 * VectorBlock::multipliers);
    multiply_parcels(arguments, own - team * arguments.team_warps, parcels - team,
                     ring(team, arguments.teams), staged, sums + own * 2 * warp_pairs);
  }

  static_assert(VectorBlock::most_strips * 2 * warp_pairs <= VectorBlock::threads);
#pragma unroll 1
  for (int pass = copies ? 0 : 1; pass < 2; ++pass) {
    const bool is_live = unforeseen(pass) == 1;
    if (is_live) __syncthreads();
    if (threadIdx.x < places) finish_output(arguments, outputs[threadIdx.x], sums, memory, is_live);
  }
#endif
}

}  // namespace

VectorKernel vector_kernel() { return vector_matmul_kernel; }

}  // namespace gatefuse::cuda
