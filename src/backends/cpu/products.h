// The matmuls of whole banks: they share panels out among the threads, and apply an epilogue.
#pragma once

#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {

struct Residual {
  Tensor rows;  // optional, shaped as `out`, which it may be
  float scale = 1;
};

// Both write row `slot` of `out`, and leave empty slots as they are.

// weight x + bias, or the residual's rows plus its scale times that
void project(const Context& context, const Schedule& schedule, const Bank& bank, const Tensor& out,
             const Residual& residual = {});

// activation(gate x + bias, up x + bias)
void project_gated(const Context& context, const Schedule& schedule, const Bank& gate, const Bank& up,
                   const Activation& activation, const Tensor& out);

}  // namespace gatefuse::cpu
