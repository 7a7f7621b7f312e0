// What the system tells a process about itself.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gatefuse {

// Grows in the child of each fork that follows the first call. Threads and locks from before are lost there.
uint32_t forks_so_far();

// For main() to call first. Gives the arguments in UTF-8, and lets the console show that.
std::vector<std::string> begin_program(int count, char** arguments);

}  // namespace gatefuse
