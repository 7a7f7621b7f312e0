// One line on standard error that says what is going on. It shows only on a terminal.
#pragma once

#include <cstddef>
#include <string_view>

namespace gatefuse::cli {

// Replaces the line. A total of 0 draws no bar.
void show_progress(std::string_view activity, size_t done = 0, size_t total = 0);
// The functions of text.h do this before they print.
void clear_progress();

}  // namespace gatefuse::cli
