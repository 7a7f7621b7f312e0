#include "base/text.h"

#include <array>
#include <cstdint>

namespace gatefuse {
namespace {

bool is_control(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// The length of the first character, or 0 if it is malformed or a control.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return is_control(lead) ? 0 : 1;
  const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<uint32_t, 5> smallest{0, 0, 0x80, 0x800, 0x10000};
  const bool valid = code >= smallest[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return valid && !is_control(code) ? length : 0;
}

std::string escape(uint8_t byte) {
  if (byte == '\n') return "\\n";
  if (byte == '\r') return "\\r";
  if (byte == '\t') return "\\t";
  constexpr std::string_view digits = "0123456789abcdef";
  return {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
}

}  // namespace

std::string printable(std::string_view text, size_t longest) {
  std::string shown;
  for (size_t position = 0; position < text.size();) {
    if (position >= longest) return shown + "...";
    const size_t length = printable_length(text.substr(position));
    if (length == 0) {
      shown += escape(text[position++]);
    } else {
      shown += text.substr(position, length);
      position += length;
    }
  }
  return shown;
}

std::string in_quotes(std::string_view text) { return '\'' + printable(text, 120) + '\''; }

}  // namespace gatefuse
