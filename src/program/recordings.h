// The recorded programs of the shapes that steps had of late.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

namespace gatefuse::program {

// Recording costs a few steps' worth of the host's time, so a shape is recorded when it comes a second time.
template <class Shape, class Recording>
class Recordings {
 public:
  // Null for a shape that is new. The result is valid until the next call.
  template <class Record>
  const Recording* find(const Shape& shape, const Record& record) {
    const auto [entry, is_new] = entries_.try_emplace(shape);
    entry->second.last_use = ++clock_;
    if (is_new) {
      if (entries_.size() > most_shapes) forget_oldest();
      return nullptr;
    }
    std::optional<Recording>& recording = entry->second.recording;
    if (!recording) recording = record();
    return &*recording;
  }

 private:
  // Each recording holds a megabyte or two of the driver's memory.
  static constexpr size_t most_shapes = 128;

  struct Entry {
    uint64_t last_use = 0;
    std::optional<Recording> recording;
  };

  void forget_oldest() {
    entries_.erase(
        std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }

  std::map<Shape, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace gatefuse::program
