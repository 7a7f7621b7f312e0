#include "devices/devices.h"

#include <charconv>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"

namespace gatefuse {
namespace {

std::array<Backend, 3> backends() {
#ifdef GATEFUSE_WITH_CUDA
  const Backend gpu = cuda::backend();
#else
  const auto not_built = [] {
    return Census{0, "this build has no CUDA back end; build with `make CUDA=ON` or -DGATEFUSE_CUDA=ON"};
  };
  const Backend gpu{"cuda", not_built, nullptr};
#endif
  return {gpu, cpu::backend(), reference::backend()};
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

}  // namespace

std::vector<BackendCensus> survey_backends() {
  std::vector<BackendCensus> survey;
  for (const Backend& backend : backends()) survey.push_back({backend.name, backend.census()});
  return survey;
}

std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options) {
  const bool automatic = name.empty() || name == "auto";
  std::string known = "auto";
  for (const Backend& backend : backends()) {
    known += join_text(", ", backend.name);
    if (automatic ? backend.census().devices == 0 : name.substr(0, name.find(':')) != backend.name) continue;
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

}  // namespace gatefuse
