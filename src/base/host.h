// Facts about the machine. Where the system does not tell, sizes are 0.
#pragma once

#include <cstddef>
#include <string>

namespace gatefuse {

std::string host_processor_name();
size_t host_memory_bytes(const std::string& root = "");  // or the cgroup's limit, read below `root`
size_t host_available_bytes();                           // what could be taken now, without swapping
size_t host_cache_bytes();                               // the last level, as one core sees it

}  // namespace gatefuse
