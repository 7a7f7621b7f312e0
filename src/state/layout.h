// What the blocks of a model remember from step to step.
#pragma once

#include <vector>

#include "base/tensor.h"

namespace gatefuse::state {

// The angles of RoPE.
struct Rotation {
  std::vector<double> frequencies;  // radians per position, of each pair
  double magnitude = 1;

  bool operator==(const Rotation&) const = default;
};

// State is kept in pools of equal items. An item is a page of tokens in each layer with the same window, or
// the whole recurrent state of a sequence.
struct PoolKind {
  bool is_recurrent = false;
  int64_t window = 0;  // how many tokens a query sees; 0 for all

  bool operator==(const PoolKind&) const = default;
};

// One tensor's share of each item of a pool.
struct Part {
  size_t pool = 0;
  std::vector<int64_t> shape;  // of one token, or of the recurrent state
};

struct PartId {
  size_t index = 0;
};

struct RotationId {
  size_t index = 0;
};

struct Layout {
  std::vector<PoolKind> pools;
  std::vector<Part> parts;  // in the order in which a saved state has them
  std::vector<Rotation> rotations;
  int64_t counters = 0;  // the i32 zeros that a kernel needs for each sequence
  int dense_tokens = 0;  // up to this length, sparse attention sees every key

  PartId add_paged(int64_t window, int64_t heads, int64_t size) {
    return add({false, window}, {heads, size});
  }
  PartId add_recurrent(std::vector<int64_t> shape) { return add({true}, std::move(shape)); }
  RotationId add(Rotation rotation);

  bool is_recurrent() const;

 private:
  PartId add(PoolKind kind, std::vector<int64_t> shape);
};

struct Sizes {
  int context = 0;
  int sequences = 0;
  int page_tokens = 0;
  Type kv_type = Type::f16;
  std::vector<int64_t> items;  // of each pool
};

// A part with no memory: [items, page_tokens, heads, size], or F32 [items, ...] if it is recurrent.
Tensor shape_of(const Layout& layout, const Part& part, const Sizes& sizes);

}  // namespace gatefuse::state
