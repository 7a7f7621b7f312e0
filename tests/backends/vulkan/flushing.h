// Makes a shader behave as it may on a driver that flushes f16 subnormals.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace gatefuse::vulkan {

// Flushes the input of unpackHalf2x16, and the results of packHalf2x16 and packFloat2x16. A shader that asks
// for its subnormals to be kept comes back as it is.
std::vector<uint32_t> flushing_subnormals(std::span<const uint32_t> code);

}  // namespace gatefuse::vulkan
