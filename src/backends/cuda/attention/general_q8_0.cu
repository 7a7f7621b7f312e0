#include "backends/cuda/attention/general_kernel.cuh"

namespace gatefuse::cuda::attention {

template void launch_general<Type::q8_0>(Launcher&, const Pass&, Form, int64_t);

}  // namespace gatefuse::cuda::attention
