// A sequence's state as bytes. docs/models-in-c.md defines the formats, which later releases must still read.
#pragma once

#include "gguf/file.h"
#include "state/sequences.h"

namespace gatefuse::state {

// What tells the states of different models apart, by the rule of each version of the format.
struct Fingerprints {
  explicit Fingerprints(const gguf::File& file);

  uint64_t first_version = 0;
  uint64_t current = 0;
};

// A part's memory, and the stream that orders its use.
struct PlacedPart {
  Tensor memory;
  Device* device;
  void* stream;
};

// All that it is given must outlive it. The sequences keep all their pages.
struct SavedStates {
  const Layout& layout;
  const Sizes& sizes;
  std::vector<PlacedPart> parts;
  Sequences& sequences;
  Fingerprints fingerprints;

  size_t bytes(int slot) const;
  void save(int slot, std::span<std::byte> bytes) const;
  // A state that is refused changes nothing.
  void restore(int slot, std::span<const std::byte> bytes);
};

}  // namespace gatefuse::state
