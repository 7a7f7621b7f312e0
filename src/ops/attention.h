#pragma once

#include <optional>

#include "ops/checker.h"

namespace gatefuse {

inline constexpr int max_head_size = 256;
inline constexpr int head_size_step = 8;

// What both forms of attention share. Head h uses key head h / (heads / kv_heads), and a query that sees no
// key gives zeros. q and out have any float type; the keys and values share one.
struct AttentionOptions {
  std::optional<float> scale;    // of the scores; 1 / sqrt(size) if left out
  bool batch_invariant = false;  // a token's bits depend only on its own query and the keys that it sees

  double scale_for(int64_t size) const;
  // Checks the head counts and sizes of views that have been checked one by one.
  void check(const Checker& checker, const Tensor& q, const char* k_name, const Tensor& k) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(scale);
    GATEFUSE_FIELD(batch_invariant);
  }
};

// out = out_scale * softmax(scale * q k^T) v.
struct Attention {
  static constexpr const char* name = "attention";
  Tensor q;             // floats [B, Tq, heads, size]
  Tensor k;             // floats [B, Tk, kv_heads, size]
  Tensor v;             // as k
  Tensor out;           // floats, shaped as q
  bool causal = false;  // query i sees the keys up to i + Tk - Tq
  float out_scale = 1;
  AttentionOptions options;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(k);
    GATEFUSE_FIELD(v);
    GATEFUSE_FIELD(causal);
    GATEFUSE_FIELD(out_scale);
    options.fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
