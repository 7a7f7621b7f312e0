#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace gatefuse::vulkan {

// The SPIR-V of shaders/NAME.comp. It is empty if this build's compiler could not make it.
std::span<const uint32_t> shader_code(std::string_view name);

// The same shader, asking the driver to keep f16 subnormals. GLSL cannot ask for that on only some devices.
std::vector<uint32_t> keeping_subnormals(std::span<const uint32_t> code);

// The same shader, less the other cases of each switch on a specialization constant. Each case must be free
// of branches. A driver would inline all their calls before it drops them, which can be most of its
// compiling.
std::vector<uint32_t> with_one_case(std::span<const uint32_t> code, uint32_t constant, uint32_t value);

}  // namespace gatefuse::vulkan
