// Notices accidents, and is no defence against a forgery. Saved states hold its values, so it never changes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace gatefuse::state {

inline uint64_t checksum(std::span<const std::byte> bytes, uint64_t sum = 0) {
  const auto add = [&](uint64_t word) {
    sum = (sum ^ word) * 0x9E3779B97F4A7C15ULL;
    sum ^= sum >> 32;
  };
  add(bytes.size());
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(uint64_t)) {
    uint64_t word = 0;
    if (offset + sizeof(word) <= bytes.size()) {
      std::memcpy(&word, &bytes[offset], sizeof(word));
    } else {
      std::memcpy(&word, &bytes[offset], bytes.size() - offset);
    }
    add(word);
  }
  return sum;
}

}  // namespace gatefuse::state
