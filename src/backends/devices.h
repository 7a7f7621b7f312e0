// Finds and opens devices by name, across the back ends of this build.
#pragma once

#include <string_view>

#include "backends/vulkan/vulkan_backend.h"
#include "device/backend.h"

namespace gatefuse {

struct BackendCensus {
  std::string backend;
  Census census;
};

// Every back end, best first, including those that have no device here or were not built.
std::vector<BackendCensus> survey_backends();

// `name` is a back end with an optional index: "cpu", "cuda", "cuda:1", "vulkan" or "reference".
// "auto" or an empty name opens the best device that can be opened, which is never a GPU in software.
// A list of GPUs, such as "cuda:0,cuda:1", opens the first with the others as its companions.
std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options = {});

// Whether open_device() chooses by itself.
inline bool is_automatic(std::string_view name) { return name.empty() || name == "auto"; }
// The other GPUs of that device's back end that open, and have memory of their own.
std::vector<std::shared_ptr<Device>> open_further_gpus(const Device& first);

// The first device that opens, with DeviceInfo::passed_over set. The last back end is the last resort, and
// only its failure is thrown.
std::unique_ptr<Device> open_best_device(std::span<const Backend> candidates, DeviceOptions options = {});

std::unique_ptr<Device> adopt_vulkan_device(const vulkan::EngineHandles& handles,
                                            const DeviceOptions& options);

}  // namespace gatefuse
