// Text from files, made safe to show.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gatefuse {

// Valid UTF-8 with no control characters: those, direction overrides and stray bytes become \n, \t, \r or
// \xNN. Text past `longest` bytes is replaced by "...".
std::string printable(std::string_view text, size_t longest = std::string_view::npos);

// 'text', printable and short enough for a message.
std::string in_quotes(std::string_view text);

}  // namespace gatefuse
