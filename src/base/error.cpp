#include "base/error.h"

#include <array>
#include <cstdio>

namespace gatefuse {

std::string to_text(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", value);
  return text.data();
}

}  // namespace gatefuse
