#include "backends/vulkan/codebooks.h"

#include <map>
#include <vector>

#include "formats/codebook_tables.h"
#include "formats/formats.h"

namespace gatefuse::vulkan {
namespace {

struct Codebooks {
  Codebooks() {
    for (const Type type : formats::decodable_types) {
      formats::visit(type, [&]<class Format>(Format) {
        if constexpr (formats::has_codebook<Format>) {
          const auto& table = formats::host_table<typename Format::Codebook, formats::TableForm::bytes>;
          offsets[type] = static_cast<uint32_t>(words.size() * sizeof(uint32_t));
          words.insert(words.end(), std::begin(table.words), std::end(table.words));
        }
      });
    }
  }

  std::vector<uint32_t> words;
  std::map<Type, uint32_t> offsets;
};

const Codebooks& codebooks() {
  static const Codebooks all;
  return all;
}

}  // namespace

std::span<const uint32_t> codebook_words() { return codebooks().words; }

std::optional<uint32_t> codebook_offset(Type type) {
  const auto found = codebooks().offsets.find(type);
  return found != codebooks().offsets.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace gatefuse::vulkan
