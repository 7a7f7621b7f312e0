#include "backends/vulkan/shader_code.h"

namespace gatefuse::vulkan {

std::span<const uint32_t> shader_code(std::string_view name) {
// CMake writes an entry for each shader that it compiles.
#include "shader_list.inc"
  return {};
}

}  // namespace gatefuse::vulkan
