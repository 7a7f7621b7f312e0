#pragma once

#include "ops/arithmetic.h"
#include "ops/experts.h"
#include "ops/route.h"

namespace gatefuse {

struct Relay;

// A dense expert that every token takes, with the routed experts' activation.
struct SharedExpert {
  Tensor gate;        // packed [S, H]; left out, with the rest, if there is no shared expert
  Tensor up;          // packed [S, H]
  Tensor down;        // packed [H, S]
  Tensor router;      // optional floats [H]: the expert's weight is logistic(router . x), and otherwise 1
  Tensor gate_scale;  // optional f32 [1], as are the next two
  Tensor up_scale;
  Tensor down_scale;
};

// A Hadamard transform that is folded into weights, and that their input therefore needs.
struct Fold {
  int block_size = 0;  // 0 for none
  Tensor signs;        // optional floats [K]

  explicit operator bool() const { return block_size != 0; }
};

// Where both gate and up pairs have one, it is the same. The routers are never folded.
struct MoeFolds {
  Fold gate_up, down, shared_gate_up, shared_down;

  explicit operator bool() const { return gate_up || down || shared_gate_up || shared_down; }
};

struct MoeWeights {
  Tensor router;       // packed [E, H]; its logits keep nearly f32's accuracy in either precision
  Tensor router_bias;  // optional floats [E], added to the logits
  Routing routing;
  Experts experts;  // all E, or a range of them from first_expert on
  SharedExpert shared;
  MoeFolds folds;  // only for a block that works in place, with a residual_scale of 1

  // With matrices in the place of banks.
  Experts shared_as_experts() const {
    return {{shared.gate, shared.up, {}, {}, experts.gate_up.activation, shared.gate_scale, shared.up_scale},
            shared.down,
            {},
            0,
            shared.down_scale};
  }
  void check(Checker& checker, bool is_cached = false) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    routing.fields(visit);
    GATEFUSE_FIELD(router, Field::packed);
    GATEFUSE_FIELD(router_bias, Field::optional);
    experts.fields(visit);
    GATEFUSE_FIELD_AS(shared_gate, shared.gate, Field::optional | Field::packed);
    GATEFUSE_FIELD_AS(shared_up, shared.up, Field::optional | Field::packed);
    GATEFUSE_FIELD_AS(shared_down, shared.down, Field::optional | Field::packed);
    GATEFUSE_FIELD_AS(shared_router, shared.router, Field::optional);
  }
  template <class Visit>
  constexpr void scale_fields(Visit& visit) {
    experts.scale_fields(visit);
    GATEFUSE_FIELD_AS(shared_gate_scale, shared.gate_scale, Field::optional);
    GATEFUSE_FIELD_AS(shared_up_scale, shared.up_scale, Field::optional);
    GATEFUSE_FIELD_AS(shared_down_scale, shared.down_scale, Field::optional);
  }
};

// The layer: out = moe(x). The block: out = x + residual_scale moe(rms(x) norm_weight).
struct MoeLayer {
  static constexpr const char* name = "moe_layer";
  Tensor x;  // floats [T, H]
  MoeWeights weights;
  Tensor out;  // floats [T, H]; may be x itself
  Arithmetic arithmetic;

  Tensor norm_weight;  // floats [H]; giving it makes this a block
  float eps = 1e-6F;
  float residual_scale = 1;

  Tensor chosen_ids;      // optional output, i32 [T, k]
  Tensor chosen_weights;  // optional output, f32 [T, k]

  bool settled = false;  // no operation that may still run writes the weights
  int index = -1;        // among a model's feed-forward layers, for the host that runs it
  int next_index = -1;   // of the one that the host runs next, if that has the same tokens

  // The banks may be those of an expert cache, which holds experts of many layers in any order. A layer then
  // runs twice, first only to route, and the host fills `places` in between. With a relay it runs once.
  struct Cached {
    Tensor places;             // dense i32 [T, k]: where each chosen expert lies in the banks, or -1
    bool only_routes = false;  // it writes chosen_ids and chosen_weights, and leaves out as it is
    const Relay* relay = nullptr;
  };
  Cached cached;

  bool is_cached() const { return static_cast<bool>(cached.places); }
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller passes a temporary
  const Tensor& ids_in_banks(const Tensor& chosen) const { return is_cached() ? cached.places : chosen; }
  bool is_block() const { return static_cast<bool>(norm_weight); }
  // Whether it is a plain feed-forward layer: one expert, whose weight is 1 whatever the router holds.
  bool is_dense() const;
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(x);
    weights.fields(visit);
    arithmetic.fields(visit);
    GATEFUSE_FIELD(norm_weight, Field::optional);
    GATEFUSE_FIELD(eps);
    GATEFUSE_FIELD(residual_scale);
    weights.scale_fields(visit);
    GATEFUSE_FIELD(out, Field::output);
    GATEFUSE_FIELD(chosen_ids, Field::optional | Field::output);
    GATEFUSE_FIELD(chosen_weights, Field::optional | Field::output);
  }
};

}  // namespace gatefuse
