// Host memory between two pages that may not be touched, so that a stray access faults at once.
#pragma once

#include <cstddef>
#include <memory>

namespace gatefuse {

// Memory has page granularity, so only one end of a buffer can touch its guard.
enum class GuardedEnd { front, back };

// Pages take up memory only once they are written.
std::shared_ptr<std::byte> allocate_guarded(size_t bytes, GuardedEnd end);

}  // namespace gatefuse
