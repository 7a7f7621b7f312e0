// The memory that holds a MappedFile's contents.
#pragma once

#include <cstddef>
#include <span>

namespace gatefuse {

bool is_in_mapped_file(const void* address);

// Has the system give up the pages of a range that has been copied and will not be read again. Their contents
// stay what they were. Memory that is no MappedFile is left alone.
void evict_file_pages(std::span<const std::byte> range);

}  // namespace gatefuse
