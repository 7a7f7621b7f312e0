// The stream kernel for a group. It finds its arguments at run time, which makes it slower than the kernel
// for one matmul.

#include "backends/cuda/matmul/stream/block.cuh"
#include "backends/cuda/matmul/stream/group.h"
#include "formats/list.h"

namespace gatefuse::cuda {

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Format>
__device__ __forceinline__ void stream_member(const StreamGroup& group, int index, uint64_t* clock) {
  if constexpr (Format::quantized)
    stream_block<Format>(group.members[index], blockIdx.y - group.first_runs[index], clock);
}

#endif

__global__ __launch_bounds__(32 * StreamTile::most_warps,
                             1) void group_kernel(const __grid_constant__ StreamGroup group,
                                                  uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  int index = -1;
#pragma unroll
  for (const uint32_t first : group.first_runs) index += first <= blockIdx.y ? 1 : 0;
  switch (group.formats[index]) {
#define GATEFUSE_CASE(Format)                            \
  case formats::Format::type:                            \
    stream_member<formats::Format>(group, index, clock); \
    break;
    GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_CASE)
#undef GATEFUSE_CASE
    default:
      __builtin_unreachable();
  }
#endif
}

}  // namespace

StreamGroupKernel stream_group_kernel() { return group_kernel; }

}  // namespace gatefuse::cuda
