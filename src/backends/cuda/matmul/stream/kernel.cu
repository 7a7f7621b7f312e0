// One stream kernel serves all formats, since only its products depend on them. So the launches of a layer
// also find most of their code in the caches.

#include "backends/cuda/matmul/stream/block.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int most_threads = 32 * (StreamTile::most_multipliers + StreamTile::most_copiers);

__global__ __launch_bounds__(most_threads,
                             1) void stream_group_kernel(const __grid_constant__ StreamGroup group,
                                                         uint64_t* clock) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < StreamGroup::most_members; ++i) index += group.first_runs[i] <= blockIdx.y ? 1 : 0;
  stream_block(group.members[index], blockIdx.y - group.first_runs[index], clock);
}

}  // namespace

StreamKernel stream_kernel() { return stream_group_kernel; }

}  // namespace gatefuse::cuda
