#pragma once

#include <optional>

#include "ops/checker.h"

namespace gatefuse {

// Of keys and of values, which may differ in size.
inline constexpr int max_head_size = 512;
inline constexpr int head_size_step = 2;

// What all forms of attention share. Head h uses key head h / (heads / kv_heads), and a query that sees no
// key gives zeros. q and out have any float type; the keys and values share one.
struct AttentionOptions {
  std::optional<float> scale;    // of the scores; 1 / sqrt(size) if left out
  bool batch_invariant = false;  // a token's bits depend only on its own query and the keys that it sees

  double scale_for(int64_t size) const;
  void check(const Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(scale);
    GATEFUSE_FIELD(batch_invariant);
  }
};

// These two take views that have been checked one by one.
void check_head_size(const Checker& checker, const char* name, const Tensor& heads, int step = head_size_step,
                     int most = max_head_size);
void check_head_groups(const Checker& checker, const Tensor& q, const char* k_name, const Tensor& k);

// out = out_scale * softmax(scale * q k^T) v.
struct Attention {
  static constexpr const char* name = "attention";
  Tensor q;             // floats [B, Tq, heads, size]
  Tensor k;             // floats [B, Tk, kv_heads, size]
  Tensor v;             // of k's type, [B, Tk, kv_heads, value_size]
  Tensor out;           // floats [B, Tq, heads, value_size]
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
