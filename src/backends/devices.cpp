#include "backends/devices.h"

#include <algorithm>
#include <charconv>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"
#include "device/shared_memory.h"

namespace gatefuse {
namespace {

// How to build again with a back end.
#ifdef GATEFUSE_BUILT_BY_PIP
#define REBUILD(BACKEND)                                                      \
  "run in gatefuse's source folder: pip install --force-reinstall --no-deps " \
  "--config-settings=cmake.define.GATEFUSE_" #BACKEND "=ON ."
#else
#define REBUILD(BACKEND) "build with `make " #BACKEND "=ON` or -DGATEFUSE_" #BACKEND "=ON"
#endif

[[maybe_unused]] constexpr const char* without_cuda =
    "this build has no CUDA back end; with nvcc " GATEFUSE_OLDEST_NVCC " or newer, " REBUILD(CUDA);
[[maybe_unused]] constexpr const char* without_vulkan =
    "this build has no Vulkan back end; with glslc and the Vulkan headers installed, " REBUILD(VULKAN);

std::array<Backend, 4> backends() {
#ifdef GATEFUSE_WITH_CUDA
  const Backend gpu = cuda::backend();
#else
  const Backend gpu{"cuda", [] { return Census{0, without_cuda}; }, nullptr};
#endif
#ifdef GATEFUSE_WITH_VULKAN
  const Backend any_gpu = vulkan::backend();
#else
  const Backend any_gpu{"vulkan", [] { return Census{0, without_vulkan}; }, nullptr};
#endif
  return {gpu, any_gpu, cpu::backend(), reference::backend()};
}

int device_index(std::string_view name) {
  const size_t colon = name.find(':');
  if (colon == std::string_view::npos) return 0;
  int index = -1;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + colon + 1, end, index).ptr != end || index < 0) {
    fail(Status::invalid_argument, "device: expected a number after the colon, got '", name, "'");
  }
  return index;
}

std::unique_ptr<Device> open_several(std::string_view names, const DeviceOptions& options) {
  std::unique_ptr<Device> first;
  for (size_t start = 0, end = 0; start <= names.size(); start = end + 1) {
    end = std::min(names.find(',', start), names.size());
    const std::string_view name = names.substr(start, end - start);
    std::unique_ptr<Device> device = is_automatic(name) ? nullptr : open_device(name, options);
    if (!device || device->info().host_memory)
      fail(Status::invalid_argument, "device: expected a list of GPUs, such as cuda:0,cuda:1, got '", names,
           "'");
    (first ? first->companions.emplace_back() : first) = std::move(device);
  }
  return first;
}

}  // namespace

std::vector<BackendCensus> survey_backends() {
  std::vector<BackendCensus> survey;
  for (const Backend& backend : backends()) survey.push_back({backend.name, backend.census()});
  std::ranges::stable_partition(survey, [](const BackendCensus& found) {
    return found.census.emulated == 0 || found.census.emulated < found.census.devices;
  });
  return survey;
}

std::unique_ptr<Device> open_best_device(std::span<const Backend> candidates, DeviceOptions options) {
  const auto pass_over = [&](std::string_view name, std::string_view reason) {
    options.passed_over +=
        join_text(options.passed_over.empty() ? "" : "; ", name, " is not used (", reason, ")");
  };
  for (const Backend& backend : candidates.first(candidates.size() - 1)) {
    const Census census = backend.census();
    for (int index = 0; index < census.devices - census.emulated; ++index) {
      // A wrong kernel set is the caller's mistake, and must not lead to another device.
      DeviceOptions plain = options;
      plain.kernel_set.clear();
      std::unique_ptr<Device> device;
      try {
        device = backend.open(index, plain);
      } catch (const Error& error) {
        pass_over(join_text(backend.name, ":", index), error.what());
        continue;
      }
      return options.kernel_set.empty() ? std::move(device) : backend.open(index, options);
    }
    if (!census.unusable.empty()) pass_over(backend.name, census.unusable);
  }
  return candidates.back().open(0, options);
}

std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options) {
  if (name.find(',') != std::string_view::npos) return open_several(name, options);
  const auto all = backends();
  // The reference is last, and only for checking.
  if (is_automatic(name)) return open_best_device(std::span(all).first(all.size() - 1), options);
  std::string known = "auto";
  for (const Backend& backend : all) {
    known += join_text(", ", backend.name);
    if (name.substr(0, name.find(':')) != backend.name) continue;
    const int index = device_index(name);
    const Census census = backend.census();
    if (census.devices == 0) fail(Status::unsupported, "device '", name, "': ", census.reason);
    if (index >= census.devices) {
      fail(Status::invalid_argument, "device '", name, "': expected an index below ", census.devices);
    }
    return backend.open(index, options);
  }
  fail(Status::invalid_argument, "device: expected one of ", known, ", got '", name, "'");
}

std::vector<std::shared_ptr<Device>> open_further_gpus(const Device& first) {
  const DeviceInfo& info = first.info();
  std::vector<std::shared_ptr<Device>> gpus;
  if (info.host_memory || shares_memory(first)) return gpus;
  for (const Backend& backend : backends()) {
    if (!info.name.starts_with(join_text(backend.name, ":"))) continue;
    const Census census = backend.census();
    for (int index = 0; index < census.devices - census.emulated; ++index) {
      if (index == device_index(info.name)) continue;
      try {
        if (std::shared_ptr<Device> gpu = backend.open(index, {}); !shares_memory(*gpu))
          gpus.push_back(std::move(gpu));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): one that is too old or full leaves the model
                                // to the others
      }
    }
  }
  return gpus;
}

std::unique_ptr<Device> adopt_vulkan_device([[maybe_unused]] const vulkan::EngineHandles& handles,
                                            [[maybe_unused]] const DeviceOptions& options) {
#ifdef GATEFUSE_WITH_VULKAN
  return vulkan::adopt_device(handles, options);
#else
  fail(Status::unsupported, without_vulkan);
#endif
}

}  // namespace gatefuse
