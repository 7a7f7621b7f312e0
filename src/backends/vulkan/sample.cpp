#include "backends/vulkan/operators.h"

namespace gatefuse::vulkan {

const char* queue(Launcher& /*launcher*/, const Sample& /*call*/) {
  fail(Status::unsupported, "vulkan cannot sample");
}

}  // namespace gatefuse::vulkan
