#include "backends/cuda/launcher.h"

#include <array>
#include <map>
#include <mutex>

namespace gatefuse::cuda {

namespace {

// Once for each kernel and GPU. Kernels that ask for the same split of L1 and shared memory can overlap.
// Returns the kernel's static shared memory.
size_t allow_all_shared_memory(const void* kernel, bool wants_cache) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, size_t> prepared;
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  const std::lock_guard lock(mutex);
  if (const auto found = prepared.find({device, kernel}); found != prepared.end()) return found->second;
  int most = 0;
  cudaFuncAttributes attributes{};
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "query the device");
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most - static_cast<int>(attributes.sharedSizeBytes)),
        "prepare a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             wants_cache ? cudaSharedmemCarveoutDefault : cudaSharedmemCarveoutMaxShared),
        "prepare a kernel");
  return prepared[{device, kernel}] = attributes.sharedSizeBytes;
}

}  // namespace

void Launcher::launch_untyped(const void* kernel, const Grid& grid, const void* arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  uint64_t* clock = nullptr;
  if (timeline_ != nullptr) {
    if (launches_) clock = timeline_->clocks + timeline_->stages.size();
    timeline_->stages.push_back(stage_);
  }
  if (!launches_) return;
  // This holds the general kernels to a consumer GPU's limit wherever they are tested.
  if (allow_all_shared_memory(kernel, grid.wants_cache) + grid.shared_bytes > gpu_.shared_bytes) {
    fail(Status::internal, "cuda: ", stage_, " needs more than ", gpu_.shared_bytes,
         " bytes of shared memory");
  }

  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads, grid.teams);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_;
  config.attrs = &overlap;
  config.numAttrs = gpu_.dependent_launch ? 1 : 0;
  // NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion): CUDA takes their addresses
  std::array<void*, 2> parameters{const_cast<void*>(arguments), &clock};
  check(cudaLaunchKernelExC(&config, kernel, parameters.data()), "launch a kernel");
}

}  // namespace gatefuse::cuda
