// What the token kernel does with the sums of its strips. Thread 16r + 8s + g has row g of side s of strip r.
#pragma once

#include "backends/cuda/matmul/token/arguments.h"
#include "backends/cuda/moe/slots.cuh"

namespace gatefuse::cuda {

__device__ __forceinline__ int thread_row(const TokenArguments& arguments, int first_row) {
  const int strip = threadIdx.x / (2 * warp_pairs);
  if (strip >= arguments.rounds.strips) return INT_MAX;
  return first_row + strip * arguments.strip_rows + (threadIdx.x & (arguments.strip_rows - 1));
}

// The residual and the shared expert's share of one output.
__device__ __forceinline__ float load_addend(const Combination& combination, int token, int row) {
  float addend = 0;
  if (row < combination.residual.columns)
    addend = load(combination.residual.row(token), combination.residual.type, row);
  if (row < combination.shared.columns) {
    addend += combination.scale * shared_weight(combination, token) *
              load(combination.shared.row(token), combination.shared.type, row);
  }
  return addend;
}

// By whole warps. `out` is the row of the output.
__device__ __forceinline__ void finish_rows(const TokenArguments& arguments, const Choices& chosen, int slots,
                                            char* out, int row, float sum, float addend) {
  const Epilogue& epilogue = arguments.epilogue;
  const int side = threadIdx.x / warp_pairs % 2;
  const bool exists = row < epilogue.out.columns;
  const View& bias = epilogue.biases[side];
  if (bias.data != nullptr && exists) {
#pragma unroll 1
    for (int i = 0; i < slots; ++i) {
      if (chosen.ids[i] >= 0) sum += chosen.weights[i] * load(bias.row(chosen.ids[i]), bias.type, row);
    }
  }
  if (epilogue.gated) {
    const float up = __shfl_xor_sync(all_lanes, sum, warp_pairs);
    with_activation(epilogue.activation, [&](auto activate) { sum = activate(sum, up); });
    if (side == 1) return;
  } else if (arguments.combines) {
    sum = fmaf(sum, arguments.combination.scale, addend);
  }
  if (exists) store(out, epilogue.out.type, row, sum);
}

}  // namespace gatefuse::cuda
