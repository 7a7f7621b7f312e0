// For more data than the caches hold.
#pragma once

#include <span>

namespace gatefuse {

// Writes past the caches where the CPU can, since an ordinary store first reads its line from memory.
void copy_far(std::span<const float> from, float* to);

}  // namespace gatefuse
