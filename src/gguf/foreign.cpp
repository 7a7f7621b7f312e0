#include "gguf/foreign.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/text.h"

namespace gatefuse::gguf {
namespace {

struct Signature {
  std::string_view start;
  const char* description;
};

constexpr const char* old_ggml =
    "a file in one of the GGML formats that came before GGUF; convert the model again";
constexpr auto signatures = std::to_array<Signature>({
    {"version https://git-lfs", "a Git LFS pointer; fetch the file itself with `git lfs pull`"},
    {"/annex/objects/", "a git-annex pointer; fetch the file itself with `git annex get`"},
    {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"},
    {"\x1f\x8b", "a gzip archive; unpack it first"},
    {"\x28\xb5\x2f\xfd", "a zstd archive; unpack it first"},
    {"\x93NUMPY", "a NumPy array"},
    {"lmgg", old_ggml},
    {"fmgg", old_ggml},
    {"tjgg", old_ggml},
});

std::string lower_case_text(std::string_view start) {
  if (start.starts_with("\xef\xbb\xbf")) start.remove_prefix(3);
  std::string text(start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size())));
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

}  // namespace

std::string describe_foreign_file(std::span<const std::byte> file) {
  if (file.empty()) return "an empty file";
  const std::string_view start(reinterpret_cast<const char*>(file.data()),
                               std::min<size_t>(file.size(), 512));
  // It opens with the 64-bit length of its JSON header.
  if (start.size() > 8 && start[8] == '{' && start.substr(4, 4) == std::string(4, '\0')) {
    return "a safetensors file; convert the model to GGUF first";
  }
  for (const Signature& signature : signatures) {
    if (start.starts_with(signature.start)) return signature.description;
  }
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return "a file that starts with zeros; is it an unfinished download?";
  }
  const std::string text = lower_case_text(start);
  if (text.starts_with('<') && text.find("html") != std::string::npos) {
    return "an HTML page; download the file that the page links to";
  }
  const std::string kind = text.starts_with('{') ? "JSON" : text.starts_with("<?xml") ? "XML" : "a file";
  return kind + " that starts with '" + printable(start, 40) + "'";
}

}  // namespace gatefuse::gguf
