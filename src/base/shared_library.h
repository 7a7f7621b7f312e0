// Libraries that are opened at run time, so that a program also starts where they are missing.
#pragma once

#include <initializer_list>

namespace gatefuse {

// The symbol in the first of these libraries that has it, or null. That library stays loaded.
void* find_library_symbol(std::initializer_list<const char*> libraries, const char* symbol);

// vkGetInstanceProcAddr, from wherever this system keeps it, or null.
void* find_vulkan_entry();

}  // namespace gatefuse
