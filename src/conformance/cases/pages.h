// What the cases of paged and Q8_0 caches share.
#pragma once

#include <algorithm>
#include <numeric>

#include "conformance/cases/setting.h"

namespace gatefuse::conformance {

void add_cache_writes(Cases& cases);  // by kv_append, and by the fused qk_norm_rope

inline constexpr std::array<int64_t, 3> page_sizes{16, 64, 128};

// The part of a case's name that says how its cache lies. No page size stands for no page table.
inline std::string cache_text(int64_t page_tokens, Type type) {
  return join_text(page_tokens != 0 ? join_text("paged-", page_tokens) : "slots",
                   type == Type::q8_0 ? ",q8_0" : "");
}

// The numbers from `first` to before `end`.
inline std::vector<int32_t> shuffled(int64_t first, int64_t end, synthetic::Random& random) {
  std::vector<int32_t> numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), static_cast<int32_t>(first));
  for (int64_t i = std::ssize(numbers) - 1; i > 0; --i) std::swap(numbers[i], numbers[random.below(i + 1)]);
  return numbers;
}

// An index that is not one of the first `count`.
inline int32_t outside_of(int64_t count, synthetic::Random& random) {
  const std::array<int32_t, 5> indices{-1, -1, static_cast<int32_t>(count), INT32_MIN, INT32_MAX};
  return turn(indices, random.below(indices.size()));
}

}  // namespace gatefuse::conformance
