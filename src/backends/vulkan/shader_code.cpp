#include "backends/vulkan/shader_code.h"

namespace gatefuse::vulkan {

std::span<const uint32_t> shader_code(std::string_view name) {
// CMake writes an entry for each shader that it compiles.
#include "shader_list.inc"
  return {};
}

std::vector<uint32_t> keeping_subnormals(std::span<const uint32_t> code) {
  // An instruction starts with its length in words and its opcode.
  constexpr uint32_t op_entry_point = 15;
  constexpr uint32_t op_execution_mode = 16;
  constexpr uint32_t op_capability = 17;
  constexpr uint32_t denorm_preserve_mode = 4459;
  constexpr uint32_t denorm_preserve_capability = 4464;
  constexpr int header_words = 5;

  // Capabilities come first in a module, and execution modes follow its one entry point.
  std::vector<uint32_t> result(code.begin(), code.end());
  auto entry = result.begin() + header_words;
  while ((*entry & 0xFFFF) != op_entry_point) entry += *entry >> 16;
  result.insert(entry + (*entry >> 16), {4 << 16 | op_execution_mode, entry[2], denorm_preserve_mode, 16});
  result.insert(result.begin() + header_words, {2 << 16 | op_capability, denorm_preserve_capability});
  return result;
}

}  // namespace gatefuse::vulkan
