// Queues kernels on a stream. Without a stream it only plans: it counts the workspace and launches nothing.
#pragma once

#include <vector>

#include "backends/cuda/runtime.h"
#include "device/arena.h"
#include "device/device.h"

namespace gatefuse::cuda {

// A matmul kernel that is taken wherever it can serve.
enum class Preference { none, token, stream };

// What the kernel set in use may assume of the GPU.
struct Gpu {
  int multiprocessors = 0;
  size_t shared_bytes = 0;        // the most for one block
  double bytes_a_nanosecond = 0;  // the memory's nominal rate
  bool dependent_launch = false;
  bool warpgroups = false;     // Hopper's wgmma
  bool byte_products = false;  // the general tile kernel rounds activations to 8 bits in `fast` precision
  Preference preference = Preference::none;

  static constexpr int reserved_bytes = 1024;  // of shared memory, by the system for each block
  int multiprocessor_bytes() const { return static_cast<int>(shared_bytes) + reserved_bytes; }
};

// Where the kernels of a timed run note their start.
struct Timeline {
  uint64_t* clocks = nullptr;  // on the device, one for each launch; null while the launches are only counted
  std::vector<const char*> stages;
};

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  bool wants_cache = false;  // a large L1 over shared memory; the same in all launches of a kernel
  int teams = 1;             // a block has this many times `threads`, along its second axis
};

inline dim3 blocks_of(int64_t x, int64_t y = 1) {
  if (x > INT32_MAX || y > UINT16_MAX)
    fail(Status::unsupported, "cuda: the tensors are too large for one call");
  return {static_cast<unsigned>(x), static_cast<unsigned>(y), 1};
}

class Launcher {
 public:
  explicit Launcher(const Gpu& gpu, Timeline* timeline = nullptr) : gpu_(gpu), timeline_(timeline) {}
  Launcher(const Gpu& gpu, const Execution& execution, Timeline* timeline)
      : gpu_(gpu),
        arena_(execution.workspace),
        stream_(static_cast<cudaStream_t>(execution.stream)),
        launches_(true),
        timeline_(timeline) {}

  const Gpu& gpu() const { return gpu_; }
  Arena& arena() { return arena_; }
  bool launches() const { return launches_; }  // false while planning

  // Names the launches that follow, for timing.
  void begin_stage(const char* name) { stage_ = name; }

  // A kernel takes its arguments and a clock, which it passes to await_previous_kernel.
  template <class Arguments>
  void launch(void (*kernel)(Arguments, uint64_t*), const Grid& grid, const Arguments& arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

 private:
  void launch_untyped(const void* kernel, const Grid& grid, const void* arguments);

  const Gpu& gpu_;
  Arena arena_;
  cudaStream_t stream_ = nullptr;
  bool launches_ = false;
  Timeline* timeline_;
  const char* stage_ = "";
};

}  // namespace gatefuse::cuda
