// The weights of a matmul, and their form as kernel arguments.
#pragma once

#include "backends/cuda/matmul/kernels.h"
#include "ops/experts.h"
#include "ops/linear.h"

namespace gatefuse::cuda {

// One bank, or a gate bank and an up bank of the same format. A dense matrix [N, K] counts as one expert.
struct Banks {
  Tensor first;
  Tensor first_bias;  // optional
  Tensor up;          // optional; makes the matmul gated
  Tensor up_bias;     // optional
  Activation activation;
  Tensor shared_first;  // optional [N, K], with the type and the row stride of its bank, which has no bias
  Tensor shared_up;
  Tensor first_scale;  // optional f32 [E]
  Tensor up_scale;

  static Banks of(const Projection& projection);
  static Banks of(const GateUp& gate_up);
  static Banks down_of(const Experts& experts) {
    return of(Projection{experts.down, experts.down_bias, experts.down_scale});
  }

  // [E, N, K]. Without an up bank, both sides come from the first.
  Tensor side(int index) const;
  int64_t experts() const { return side(0).shape[0]; }
  int rows() const { return static_cast<int>(side(0).shape[1]); }
};

MatmulKernels kernels_of(Type format);

// Without an up bank, the second side starts `offset` rows after the first, and both take every `step`th row.
Weights weights_of(const Banks& banks, int offset, int step);
Staging staging_of(const Weights& weights, const MatmulKernels& kernels, int spans);
Epilogue epilogue_of(const Banks& banks, const Tensor& out);

}  // namespace gatefuse::cuda
