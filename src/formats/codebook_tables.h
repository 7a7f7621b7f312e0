// A codebook in the forms that decoders look entries up in, each with a word for an entry.
#pragma once

#include <bit>
#include <cstdint>

namespace gatefuse::formats {

// An entry of four values has their levels as bytes, and one of eight their levels' numbers as nibbles.
enum class TableForm {
  words,  // nibbles in order, which is how a GPU's byte permute selects; bytes plus `level_limit`
  bytes,  // the nibbles of values i and i + 4 in byte i, the first in the low one
};

// The power of two above the last of eight levels.
template <class Codebook>
inline constexpr uint32_t level_limit = std::bit_ceil(static_cast<uint32_t>(Codebook::levels >> 56) + 1);

template <class Codebook>
struct CodebookTable {
  uint32_t before[8];  // An entry may be read as any lane of a vector.
  uint32_t words[Codebook::entries];
  uint32_t after[8];
};

// The numbers of an entry's levels, side by side in 16 bits.
template <class Codebook>
constexpr uint32_t entry_bits(int index) {
  uint32_t entry = 0;
  for (int place = 5 * index; place < 5 * index + 4; ++place) {
    const char digit = Codebook::digits[place];
    entry = 16 * entry + (digit <= '9' ? digit - '0' : digit - 'A' + 10);
  }
  return entry;
}

template <class Codebook>
constexpr CodebookTable<Codebook> make_table(TableForm form) {
  constexpr int bits = 16 / Codebook::entry_values;
  CodebookTable<Codebook> table{};
  for (int index = 0; index < Codebook::entries; ++index) {
    uint32_t& word = table.words[index];
    uint32_t entry = entry_bits<Codebook>(index);
    for (int i = 0; i < Codebook::entry_values; ++i, entry >>= bits) {
      const uint32_t number = entry & ((1U << bits) - 1);
      if (Codebook::entry_values == 8) {
        word |= number << (form == TableForm::words ? 4 * i : i % 4 * 8 + i / 4 * 4);
      } else {
        const auto level = static_cast<uint32_t>(Codebook::levels >> 8 * number & 255);
        word |= (form == TableForm::words ? level + level_limit<Codebook> : level) << 8 * i;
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
    make_table<Codebook>(TableForm::words);
#endif

}  // namespace gatefuse::formats
