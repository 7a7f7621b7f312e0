#include "backends/cuda/operators.h"
#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda {
namespace {

constexpr int threads = 32;

__global__ __launch_bounds__(threads) void accept_kernel(const __grid_constant__ Acceptance acceptance,
                                                         uint64_t* clock) {
  touch_arguments(acceptance);
  await_previous_kernel(clock);
  const int sequence = blockIdx.x * threads + threadIdx.x;
  if (sequence < acceptance.sequences()) acceptance.settle(sequence);
}

}  // namespace

const char* queue(Launcher& launcher, const AcceptDrafts& operation) {
  const Acceptance acceptance(operation);
  launcher.launch(accept_kernel, {blocks_of(divide_up(acceptance.sequences(), threads)), threads},
                  acceptance);
  return "accept";
}

}  // namespace gatefuse::cuda
