// Describes a MoE layer.
#pragma once

#include "ops/moe_layer.h"

namespace gatefuse::cli {

// Prints the sizes, the types and the routing. Several layers are taken to differ only in their types.
void print_layers(std::span<const MoeWeights> layers);

// The formats of the layers' experts, such as "Q4_K+Q6_K".
std::string formats_text(std::span<const MoeWeights> layers);

}  // namespace gatefuse::cli
