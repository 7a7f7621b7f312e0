#pragma once

#include "ops/causal_conv.h"

namespace gatefuse {

inline constexpr int largest_delta_head = 256;
inline constexpr int delta_head_step = 16;
// Nearly all models keep to these.
inline constexpr int usual_delta_head = 128;
inline constexpr int usual_convolution = 4;

// The gated delta rule. Each head has a state S [key size, value size], and token by token:
//   k /= sqrt(|k|^2 + eps);  q /= sqrt((|q|^2 + eps) key size)
//   S *= exp(decay_scale softplus(decay + decay_bias))
//   S += k (logistic(strength) (v - S^T k))^T;  out = S^T q
struct GatedDelta {
  static constexpr const char* name = "gated_delta";
  Tensor q;            // floats [T, key_heads, key size]; both sizes are multiples of 16 up to 256
  Tensor k;            // floats, shaped as q
  Tensor v;            // floats [T, heads, value size]
  Tensor decay;        // floats [T, heads]
  Tensor decay_bias;   // floats [heads]
  Tensor decay_scale;  // floats [heads]; negative in a trained model
  Tensor strength;     // floats [T, heads]
  Tensor state;        // f32 [slots, heads, key size, value size]
  Sequences sequences;
  Tensor out;  // floats, shaped as v
  // Head h uses key head h % key_heads, as GGUF stores them, and not h / (heads / key_heads).
  bool tiled_heads = false;
  float eps = 1e-6F;

  // What a layer does around it: the first four, or none. Every view with an entry per token is then f32.
  struct Fusion {
    Tensor convolution;  // floats [C, W]: [q | k | v] first go through CausalConv, with SiLU
    Tensor past;         // f32 [slots, W - 1, C], its state
    Tensor norm_weight;  // floats [value size]: each head becomes rms(out) norm_weight silu(gate), with eps
    Tensor gate;         // shaped as v
    // Optional i32 [S key_heads], zeros before and after. They allow fused kernels, in which a token's last
    // bits follow its batch, and promise what those need for a right result: the starts rise from 0, the
    // slots exist, and no operation that may still run writes an argument other than the views with an entry
    // for each token.
    Tensor counters;
    bool logistic_gate = false;  // the factor is logistic(gate), and not silu(gate)
  };
  Fusion fusion;
  bool batch_invariant = false;  // with the fusion too, a token's bits do not depend on its batch

  bool is_fused() const { return static_cast<bool>(fusion.convolution); }
  bool has_usual_sizes() const {
    return q.columns() <= usual_delta_head && v.columns() <= usual_delta_head &&
           fusion.convolution.columns() <= usual_convolution;
  }
  int64_t channels() const { return 2 * q.shape[1] * q.columns() + v.shape[1] * v.columns(); }
  int64_t key_head(int64_t head) const {
    return tiled_heads ? head % q.shape[1] : head / (v.shape[1] / q.shape[1]);
  }
  StretchList stretches() const { return sequences.stretches(q.shape[0], state.shape[0]); }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(k);
    GATEFUSE_FIELD(v);
    GATEFUSE_FIELD(decay);
    GATEFUSE_FIELD(decay_bias);
    GATEFUSE_FIELD(decay_scale);
    GATEFUSE_FIELD(strength);
    GATEFUSE_FIELD(state, Field::updated);
    sequences.fields(visit);
    GATEFUSE_FIELD(tiled_heads);
    GATEFUSE_FIELD(eps);
    GATEFUSE_FIELD_AS(convolution, fusion.convolution, Field::optional);
    GATEFUSE_FIELD_AS(past, fusion.past, Field::optional | Field::updated);
    GATEFUSE_FIELD_AS(norm_weight, fusion.norm_weight, Field::optional);
    GATEFUSE_FIELD_AS(gate, fusion.gate, Field::optional);
    GATEFUSE_FIELD_AS(counters, fusion.counters, Field::optional | Field::updated);
    GATEFUSE_FIELD(batch_invariant);
    GATEFUSE_FIELD_AS(logistic_gate, fusion.logistic_gate);
    GATEFUSE_FIELD_AS(token_slots, sequences.token_slots, Field::optional);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
