// The codebooks of all formats, as one piece of device memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/type.h"

namespace gatefuse::vulkan {

std::span<const uint32_t> codebook_words();
// In bytes, if the format has a codebook.
std::optional<uint32_t> codebook_offset(Type type);

}  // namespace gatefuse::vulkan
