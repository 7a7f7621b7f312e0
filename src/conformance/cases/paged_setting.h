// A case of cached_attention or latent_attention. Every row of the cache that no query sees is NaN, and every
// entry of the table that no query needs is garbage.
#pragma once

#include "conformance/cases/attention_setting.h"
#include "conformance/cases/pages.h"

namespace gatefuse::conformance::paged {

struct Sequence {
  int32_t queries;
  int32_t keys;
  // Sequences with the same text have the same queries, keys and values at each position. 0 is one's own.
  int text = 0;
  bool shares = false;    // its pages, with the others of its text that do
  bool poisoned = false;  // all its queries, keys and values are NaN
};
using Batch = std::vector<Sequence>;

enum class Fault {
  none,
  pages,    // some keys that are seen lie outside the pool, and page 0 holds numbers
  indices,  // every second sequence has a slot or a length outside the table
};

struct Paged {
  const char* label;
  Batch sequences;
  Heads heads;
  int64_t page_tokens = 16;  // 0 for no table
  int64_t window = 0;
  bool sinks = false;
  int64_t width = 0;  // of the table; 0 for no more than the longest sequence needs
  Fault fault = Fault::none;
  Layout layout = Layout::dense;
  Property property = Property::none;
  bool gated = false;
  bool small = false;

  int64_t tokens() const {
    int64_t sum = 0;
    for (const Sequence& sequence : sequences) sum += sequence.queries;
    return sum;
  }
  int64_t longest() const { return std::ranges::max(sequences, {}, &Sequence::keys).keys; }
  int64_t text_of(size_t index) const {
    return sequences[index].text != 0 ? -sequences[index].text : static_cast<int64_t>(index);
  }
  int64_t first_seen(const Sequence& sequence) const {
    if (sequence.queries == 0) return sequence.keys;
    return window == 0 ? 0 : std::max<int64_t>(sequence.keys - sequence.queries + 1 - window, 0);
  }
};

inline constexpr int64_t wide_table = 2048;

void add(Cases& cases, const Paged& paged);
void add_cached_attention(Cases& cases);
// What cached_attention on large heads and latent_attention have in common. These reach their kernels.
void add_large_heads(Cases& cases, const Heads& heads);
Batch decoding(int64_t count, int most_keys, synthetic::Random& random);
// Decoding, a few queries, a prompt that starts and ends inside pages, and all of them together.
std::vector<Batch> kernel_batches();

}  // namespace gatefuse::conformance::paged
