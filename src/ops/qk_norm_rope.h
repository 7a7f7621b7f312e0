#pragma once

#include "ops/key_value_cache.h"

namespace gatefuse {

inline constexpr int largest_rotary_head = 1024;

// In place, each head gets bias_scale times its bias. A head of q or k is then normalized, weighted and
// rotated, and q is multiplied by q_scale. A position outside the tables reads as NaN.
struct QkNormRope {
  static constexpr const char* name = "qk_norm_rope";
  Tensor q;  // floats [T, heads, size] or [B, T, heads, size]
  Tensor k;  // the same, with a head count of its own
  Tensor v;  // optional; the same again, with a size of its own. It is touched only with v_bias or v_weight

  // F32 [T, pairs], or any number of rows with positions. [T, pairs, 1] gives the pairs a stride as well.
  // Leaving both out rotates nothing.
  Tensor cos;
  Tensor sin;
  Tensor positions;          // optional ids [T] or [B, T]
  bool interleaved = false;  // dimension 2j turns with 2j + 1, and not j with j + pairs

  bool norm = true;
  Tensor q_weight;  // optional floats [size], used with norm
  Tensor k_weight;
  float eps = 1e-6F;
  float q_scale = 1;

  Tensor q_bias;  // optional floats [heads, size]
  Tensor k_bias;
  Tensor v_bias;
  float bias_scale = 1;

  // With these, kv_append of k and v at `positions` follows, and operations that may still run must write no
  // argument but q, k, v and the caches.
  Tensor k_cache;
  Tensor v_cache;
  Tensor slots;
  Tensor page_table;  // optional

  Tensor v_weight;  // optional floats [v's size]: v is normalized and weighted, with or without `norm`

  bool changes_v() const { return v_bias || v_weight; }
  bool is_fused() const { return static_cast<bool>(k_cache); }

  // What happens to one of q, k and v.
  struct Part {
    Tensor heads;  // [B, T, heads, size], with no heads if nothing happens
    Tensor bias;
    Tensor weight;
    bool norm = false;
    int pairs = 0;
    float scale = 1;
  };
  std::array<Part, 3> parts() const;

  int pairs() const { return cos ? static_cast<int>(cos.shape[1]) : 0; }
  // The bytes from one pair of cos or sin to the next.
  static int64_t pair_stride(const Tensor& table) { return table.rank == 3 ? table.strides[1] : 4; }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q, Field::updated);
    GATEFUSE_FIELD(k, Field::updated);
    GATEFUSE_FIELD(cos, Field::optional | Field::any_stride);
    GATEFUSE_FIELD(sin, Field::optional | Field::any_stride);
    GATEFUSE_FIELD(v, Field::optional | Field::updated, "v", "v_bias", "v_weight");
    GATEFUSE_FIELD(q_weight, Field::optional);
    GATEFUSE_FIELD(k_weight, Field::optional);
    GATEFUSE_FIELD(q_bias, Field::optional);
    GATEFUSE_FIELD(k_bias, Field::optional);
    GATEFUSE_FIELD(v_bias, Field::optional);
    GATEFUSE_FIELD(positions, Field::optional);
    GATEFUSE_FIELD_AS(skip_norm, norm, Field::negated_in_c, "norm");
    GATEFUSE_FIELD(eps);
    GATEFUSE_FIELD(q_scale);
    GATEFUSE_FIELD(bias_scale);
    GATEFUSE_FIELD(interleaved);
    GATEFUSE_FIELD(k_cache, Field::optional | Field::cache | Field::updated);
    GATEFUSE_FIELD(v_cache, Field::optional | Field::cache | Field::updated);
    GATEFUSE_FIELD(slots, Field::optional);
    GATEFUSE_FIELD(page_table, Field::optional);
    GATEFUSE_FIELD(v_weight, Field::optional);
  }
};

}  // namespace gatefuse
