// Recognizes what people open by mistake.
#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace gatefuse::gguf {

// What a file that is not GGUF seems to be, such as "an HTML page", with advice where there is any.
std::string describe_foreign_file(std::span<const std::byte> file);

}  // namespace gatefuse::gguf
