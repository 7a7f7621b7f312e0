// For tests that need a GPU. Without one they are skipped, unless a variable demands it.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "backends/devices.h"

namespace gatefuse {

// Empty if the back end has a device.
inline std::string why_absent(const std::string& name) {
  for (const auto& [backend, census] : survey_backends()) {
    if (backend == name) return census.devices == 0 ? "no " + name + " device: " + census.reason : "";
  }
  return "there is no back end " + name;
}

inline bool is_demanded(const std::string& name) {
  if (name != "cuda" && name != "vulkan") return true;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it meanwhile
  return std::getenv(name == "cuda" ? "GATEFUSE_TEST_CUDA" : "GATEFUSE_TEST_VULKAN") != nullptr;
}

}  // namespace gatefuse

#define NEEDS_DEVICE(name)                                                      \
  if (const std::string reason = gatefuse::why_absent(name); !reason.empty()) { \
    if (gatefuse::is_demanded(name)) FAIL() << reason;                          \
    GTEST_SKIP() << reason;                                                     \
  }
