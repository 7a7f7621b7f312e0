// The matmuls of whole banks: they share panels out among the threads, and apply an epilogue.
#pragma once

#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {

// All write row `slot` of `out`, and leave empty slots as they are.

// weight x + bias
void project(const Context& context, const Schedule& schedule, const Bank& bank, const Tensor& out);

// residual + scale (weight x + bias), where the residual may be `out`
void project_onto(const Context& context, const Schedule& schedule, const Bank& bank, const Tensor& residual,
                  float scale, const Tensor& out);

// activation(gate x + bias, up x + bias)
void project_gated(const Context& context, const Schedule& schedule, const Bank& gate, const Bank& up,
                   const Activation& activation, const Tensor& out);

}  // namespace gatefuse::cpu
