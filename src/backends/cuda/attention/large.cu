#include "backends/cuda/attention/large_kernel.cuh"

namespace gatefuse::cuda::attention {

template void launch_large<false>(Launcher&, const LargePass&, LargeForm, int64_t);
template void launch_large<true>(Launcher&, const LargePass&, LargeForm, int64_t);

}  // namespace gatefuse::cuda::attention
