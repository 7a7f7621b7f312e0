// A codebook in the forms that decoders look entries up in, each with a word for an entry.
#pragma once

#include <cstdint>

namespace gatefuse::formats {

enum class TableForm {
  // Nibble i is the number of value i's level, which is how a GPU's byte permute selects.
  selectors,
  // Byte i belongs to value i, and to value i + 4 if there is one. With four values it is the level, and with
  // eight it holds the numbers of both levels, the first in the low nibble.
  bytes,
};

template <class Codebook>
struct CodebookTable {
  uint32_t words[Codebook::entries];
};

template <class Codebook>
constexpr CodebookTable<Codebook> make_table(TableForm form) {
  constexpr int bits = 16 / Codebook::entry_values;
  CodebookTable<Codebook> table{};
  const char* digit = Codebook::digits;
  for (uint32_t& word : table.words) {
    uint32_t entry = 0;
    for (int i = 0; i < 4; ++i, ++digit)
      entry = 16 * entry + (*digit <= '9' ? *digit - '0' : *digit - 'A' + 10);
    ++digit;
    for (int i = 0; i < Codebook::entry_values; ++i, entry >>= bits) {
      const uint32_t number = entry & ((1U << bits) - 1);
      if (form == TableForm::selectors) {
        word |= number << 4 * i;
      } else if (Codebook::entry_values == 8) {
        word |= number << (i % 4 * 8 + i / 4 * 4);
      } else {
        word |= static_cast<uint32_t>(Codebook::levels >> 8 * number & 255) << 8 * i;
      }
    }
  }
  return table;
}

template <class Codebook, TableForm form>
inline constexpr CodebookTable<Codebook> host_table = make_table<Codebook>(form);

#ifdef __CUDACC__
template <class Codebook>
alignas(128) static const __device__ CodebookTable<Codebook> device_table =
    make_table<Codebook>(TableForm::selectors);
#endif

}  // namespace gatefuse::formats
