// The MoE layers of real models, with the types that their Q4_K_M files hold.
#pragma once

#include <optional>

#include "ops/moe_layer.h"

namespace gatefuse::cli {

struct Shape {
  const char* name = "";
  int64_t hidden = 0;
  int64_t ffn = 0;
  int64_t experts = 0;
  Routing routing;
  bool selection_bias = false;
  int64_t shared_ffn = 0;
  bool shared_router = false;
  bool biases = false;  // on the router and on every expert
  ActivationKind activation = ActivationKind::swiglu;
  std::optional<Type> format;  // of all experts, in place of the mixture
  float residual_scale = 1;

  Type gate_up_type() const;
  Type down_type(int64_t layer, int64_t columns) const;
};

// The headline shape is the first.
std::span<const Shape> shapes();
const Shape& find_shape(std::string_view name);

}  // namespace gatefuse::cli
