#pragma once

#include "ops/checker.h"

namespace gatefuse {

// Copies three ranges of columns, bit for bit. The widths are those of the outputs.
struct SplitQkv {
  static constexpr const char* name = "split_qkv";
  Tensor qkv;  // floats [T, q_width + k_width + v_width]
  Tensor q;    // outputs of qkv's type, [T, width]
  Tensor k;
  Tensor v;

  struct Copy {
    Tensor from;
    Tensor to;
  };
  std::array<Copy, 3> copies() const;
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(qkv);
    GATEFUSE_FIELD(q, Field::output);
    GATEFUSE_FIELD(k, Field::output);
    GATEFUSE_FIELD(v, Field::output);
  }
};

}  // namespace gatefuse
