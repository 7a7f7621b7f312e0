#include "backends/vulkan/probes.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t threads = 128;

struct Multiplier {
  Kernel kernel;
  double round_operations;  // of a workgroup
};

Multiplier multiplier_of(KernelSet set, const MatrixShape& shape) {
  if (set == KernelSet::baseline) return {make_kernel("probe_float", threads), 2.0 * probe_round * threads};
  if (set == KernelSet::dot) return {make_kernel("probe_dot", threads), 8.0 * probe_round * threads};
  Kernel kernel = make_kernel("probe_matrix", threads, {0, shape.m, shape.n, shape.k});
  kernel.subgroup = shape.subgroup;
  return {kernel, 2.0 * probe_products * shape.m * shape.n * shape.k * threads / shape.subgroup};
}

bool confirms(std::string_view shader, const MatrixShape& shape, Device& device,
              const Capabilities& capabilities, const Recorder& record) {
  Kernel kernel = make_kernel(shader, shape.subgroup, {0, shape.m, shape.n, shape.k});
  kernel.subgroup = shape.subgroup;
  uint32_t agrees = 0;
  const Handle memory = device.allocate(sizeof(agrees));
  device.upload(memory.get(), &agrees, sizeof(agrees), nullptr);
  Launcher launcher(capabilities, KernelSet::matrix, {});
  launcher.launch(kernel, ProbeArguments{address_of(memory.get())}, 1, 0);
  record(launcher.launches)();
  device.download(&agrees, memory.get(), sizeof(agrees), nullptr);
  return agrees == 1;
}

}  // namespace

void probe_layouts(Device& device, Capabilities& capabilities, const Recorder& record) {
  if (capabilities.direct.m == 0) return;
  const MatrixShape& shape = capabilities.matrix;
  capabilities.sums_lie_as_left =
      shape.n == shape.k && confirms("probe_sum_matrix", shape, device, capabilities, record);
  if (!capabilities.software &&
      !confirms("probe_direct_matrix", capabilities.direct, device, capabilities, record))
    capabilities.direct = {};
}

Limits measure_limits(Device& device, const Capabilities& capabilities, KernelSet set,
                      const Recorder& record) {
  const size_t bytes = std::bit_floor(
      std::min(size_t{1} << (capabilities.software ? 24 : 30), device.info().memory_bytes / 8));
  const Handle memory = device.allocate(bytes);
  const auto seconds_of = [&](const Kernel& kernel, uint32_t count, int64_t groups, double group_work) {
    constexpr int repeats = 4;
    Launcher launcher(capabilities, set, {});
    for (int i = 0; i < repeats; ++i)
      launcher.launch(kernel, ProbeArguments{address_of(memory.get()), count}, groups, group_work);
    const Replay replay = record(launcher.launches);
    double least = INFINITY;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const auto start = std::chrono::steady_clock::now();
      replay();
      device.synchronize(nullptr);
      least =
          std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return least / repeats;
  };
  const uint32_t quads = bytes / 16;
  const auto bytes_per_second = [&](uint32_t action, uint32_t offset) {
    constexpr uint32_t group_quads = threads * probe_loads;
    return static_cast<double>(bytes) / seconds_of(make_kernel("probe_memory", threads, {action}), offset,
                                                   (quads - offset) / group_quads,
                                                   4 * value_work * group_quads);
  };
  // A GPU that has been idle may run at a sixth of its speed for most of a second.
  const auto awake = std::chrono::steady_clock::now() + std::chrono::seconds(capabilities.software ? 0 : 1);
  do {
    bytes_per_second(probe_fill, 0);
  } while (std::chrono::steady_clock::now() < awake);
  Limits limits;
  limits.read_bytes_per_second = bytes_per_second(probe_read, 0);
  limits.copy_bytes_per_second = bytes_per_second(probe_copy, quads / 2);

  // GPUs differ a thousandfold, so the grid grows until its time is far more than a submission's.
  constexpr uint32_t rounds = 256;
  constexpr double long_enough = 1e-3;
  const Multiplier multiplier = multiplier_of(set, capabilities.matrix);
  const double group_operations = multiplier.round_operations * rounds;
  double seconds = 0;
  for (int groups = 4; seconds < long_enough && groups <= 1 << 20; groups *= 4) {
    seconds =
        seconds_of(multiplier.kernel, rounds, groups, group_operations / (set == KernelSet::matrix ? 8 : 1));
    limits.operations_per_second = groups * group_operations / seconds;
  }
  return limits;
}

}  // namespace gatefuse::vulkan
