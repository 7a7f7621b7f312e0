// Kernels that look at the GPU and the build, and do none of the user's work.
#pragma once

#include "backends/cuda/launcher.h"

namespace gatefuse::cuda {

// What the code that the driver picked for the current GPU was compiled with.
struct LoadedCode {
  bool dependent_launch;
  bool warpgroups;
};
LoadedCode loaded_code();

// Does nothing but mark the end of a timeline.
void launch_end_mark(Launcher& launcher);

Limits measure_gpu_limits(Device& device, const Gpu& gpu);

}  // namespace gatefuse::cuda
