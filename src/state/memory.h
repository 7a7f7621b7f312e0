// A layout's state on a device.
#pragma once

#include <set>

#include "program/uploads.h"
#include "state/layout.h"

namespace gatefuse::state {

// What the host has decided, and the device must learn before the next step.
struct Changes {
  struct ItemCopy {
    size_t pool;
    int32_t to;
    int32_t from;
  };
  struct TableEntries {
    size_t pool;
    int slot;
    int first;
    std::vector<int32_t> pages;
  };

  std::vector<ItemCopy> copies;  // in their order
  std::vector<TableEntries> tables;
  int longest = 0;  // no sequence has more tokens
};

class Memory {
 public:
  using Allocate = std::function<void*(size_t bytes)>;
  // The layout must outlive it. Other devices have the parts in `elsewhere`.
  Memory(const Layout& layout, const Sizes& sizes, const Allocate& allocate, std::set<size_t> elsewhere = {});

  bool holds(PartId id) const { return !elsewhere_.contains(id.index); }
  const Tensor& operator[](PartId id) const {
    if (asked != nullptr) asked->insert(id.index);
    return parts_[id.index];
  }
  Tensor page_table(PartId id, int tokens) const;  // as much of each row as these need
  const Tensor& operator[](RotationId id) const {
    return angles_[id.index];
  }  // [context, 2, pairs]: cos, sin
  const Tensor& counters() const { return counters_; }

  // Queues the changes. The caller flushes the uploads.
  void apply(const Changes& changes, Device& device, void* stream, program::Uploads& uploads);

  std::set<size_t>* asked = nullptr;  // if given, it gets the parts that are asked for

 private:
  void extend_angles(int length, program::Uploads& uploads);

  const Layout& layout_;
  int context_;
  std::set<size_t> elsewhere_;
  std::vector<Tensor> parts_;
  std::vector<Tensor> tables_;  // of each pool
  std::vector<Tensor> angles_;
  Tensor counters_;
  int known_angles_ = 0;  // a whole context's would take a second to compute, and most are never used
};

}  // namespace gatefuse::state
