#include "backends/vulkan/shader_code.h"

#include <set>

namespace gatefuse::vulkan {
namespace {

// An instruction starts with its length in words and its opcode.
constexpr int header_words = 5;
constexpr uint32_t op_entry_point = 15;
constexpr uint32_t op_execution_mode = 16;
constexpr uint32_t op_capability = 17;
constexpr uint32_t op_decorate = 71;
constexpr uint32_t op_label = 248;
constexpr uint32_t op_switch = 251;

}  // namespace

std::span<const uint32_t> shader_code(std::string_view name) {
// CMake writes an entry for each shader that it compiles.
#include "shader_list.inc"
  return {};
}

std::vector<uint32_t> keeping_subnormals(std::span<const uint32_t> code) {
  constexpr uint32_t denorm_preserve_mode = 4459;
  constexpr uint32_t denorm_preserve_capability = 4464;

  // Capabilities come first in a module, and execution modes follow its one entry point.
  std::vector<uint32_t> result(code.begin(), code.end());
  auto entry = result.begin() + header_words;
  while ((*entry & 0xFFFF) != op_entry_point) entry += *entry >> 16;
  result.insert(entry + (*entry >> 16), {4 << 16 | op_execution_mode, entry[2], denorm_preserve_mode, 16});
  result.insert(result.begin() + header_words, {2 << 16 | op_capability, denorm_preserve_capability});
  return result;
}

std::vector<uint32_t> with_one_case(std::span<const uint32_t> code, uint32_t constant, uint32_t value) {
  constexpr uint32_t spec_id_decoration = 1;
  std::vector<uint32_t> result(code.begin(), code.begin() + header_words);
  uint32_t selector = 0;
  std::set<uint32_t> dropped_labels;
  bool is_dropped = false;
  for (size_t at = header_words; at < code.size(); at += code[at] >> 16) {
    const std::span<const uint32_t> words = code.subspan(at, code[at] >> 16);
    const uint32_t opcode = words[0] & 0xFFFF;
    if (opcode == op_decorate && words[2] == spec_id_decoration && words[3] == constant) selector = words[1];
    if (opcode == op_label) is_dropped = dropped_labels.contains(words[1]);
    if (opcode == op_switch && words[1] == selector) {
      // After the default's label come pairs of a value and a label.
      uint32_t taken = words[2];
      for (size_t pair = 3; pair < words.size(); pair += 2) {
        if (words[pair] == value) {
          taken = words[pair + 1];
        } else {
          dropped_labels.insert(words[pair + 1]);
        }
      }
      result.insert(result.end(), {3 << 16 | op_switch, selector, taken});
    } else if (!is_dropped) {
      result.insert(result.end(), words.begin(), words.end());
    }
  }
  return result;
}

}  // namespace gatefuse::vulkan
