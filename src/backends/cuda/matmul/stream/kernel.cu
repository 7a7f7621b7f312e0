// The stream kernel for one matmul.

#include "backends/cuda/matmul/stream/block.cuh"
#include "formats/formats.h"

namespace gatefuse::cuda {

namespace {

template <class Format>
__global__ __launch_bounds__(32 * StreamTile::most_warps,
                             1) void stream_kernel(const __grid_constant__ StreamArguments arguments,
                                                   uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  stream_block<Format>(arguments, blockIdx.y, clock);
#endif
}

}  // namespace

StreamKernel stream_kernel_of(Type format) {
  return formats::visit(format, [](auto known) -> StreamKernel {
    if constexpr (decltype(known)::quantized) return stream_kernel<decltype(known)>;
    return nullptr;
  });
}

}  // namespace gatefuse::cuda
