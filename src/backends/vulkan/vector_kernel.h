// The shapes of the kernels that give each weight its own thread: vector_dot.comp and thin.comp.
#pragma once

#include <optional>

#include "backends/vulkan/launcher.h"

namespace gatefuse::vulkan {

// See scores.glsl.
inline constexpr size_t plain_scores_constant = 15;
inline bool has_plain_scores(const RouteArguments& route) {
  return route.sigmoid == 0 && route.logit_bias.data == 0 && route.bias.data == 0;
}

// The code of a weight near zero.
uint32_t middle_code(Type type);

// Whether the vector kernel takes these weights, given a plain x.
bool has_vector_kernel(const Launcher& launcher, Type weight);
// `arguments` are complete but for the grid. It chooses the experts itself if they have a route.
// x is rounded to 15 bits, unless it `keeps_all_bits`.
void launch_vector(Launcher& launcher, MatmulArguments arguments, const Tensor& first, const Tensor& second,
                   bool plain, bool keeps_all_bits);

// Returns false if the call is not one for that kernel.
bool launch_thin(Launcher& launcher, MatmulArguments arguments, const Tensor& weight);

}  // namespace gatefuse::vulkan
