#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace gatefuse::vulkan {

// The SPIR-V of shaders/NAME.comp. It is empty if this build's compiler could not make it.
std::span<const uint32_t> shader_code(std::string_view name);

}  // namespace gatefuse::vulkan
