// The strip kernel for the formats that it serves.

#include "backends/cuda/matmul/strip/block.cuh"
#include "formats/formats.h"

namespace gatefuse::cuda::strip {

namespace {

template <class Format>
__global__ __launch_bounds__(32 * Limits::most_warps,
                             1) void strip_kernel(const __grid_constant__ Arguments arguments,
                                                  uint64_t* clock) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  strip_block<Format>(arguments, blockIdx.y, clock);
#endif
}

}  // namespace

Kernel kernel_of(Type format) {
  return formats::visit(format, [](auto known) -> Kernel {
    constexpr Type type = decltype(known)::type;
    if constexpr (type == Type::q4_k || type == Type::q5_k || type == Type::q6_k)
      return strip_kernel<decltype(known)>;
    return nullptr;
  });
}

}  // namespace gatefuse::cuda::strip
