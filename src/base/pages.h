// Host memory straight from the system.
#pragma once

#include <cstddef>

namespace gatefuse {

// Page-aligned, and on huge pages where the system offers them. Null for 0 bytes.
void* allocate_pages(size_t bytes);
// Small pages that count against no limit until they are written, for memory of which little may be used.
void* reserve_pages(size_t bytes);
void free_pages(void* memory, size_t bytes);
// Asks the same for memory from elsewhere that has not been touched yet.
void prefer_huge_pages(void* memory, size_t bytes);

}  // namespace gatefuse
