// Stores the sums of two rows for two tokens.
#pragma once

#include "backends/cuda/access.cuh"
#include "backends/cuda/matmul/arguments.h"

namespace gatefuse::cuda {

// The address comes from shared memory, so the compiler would not know that it is a global one.
template <class Value>
__device__ __forceinline__ void store_global(char* row, int index, Value value) {
  __builtin_assume(__isGlobal(row));
  reinterpret_cast<Value*>(row)[index] = value;
}

// Sum i is of `rows[i / 2]`, and goes to `targets[i % 2]` unless that is null. The second row of a gated
// matmul is the first one's up row.
__device__ __forceinline__ void store_results(const Epilogue& epilogue, float (&sums)[4],
                                              const int (&rows)[2], char* const (&targets)[2]) {
  if (epilogue.gated) {
    with_activation(epilogue.activation, [&](auto activate) {
      sums[0] = activate(sums[0], sums[2]);
      sums[1] = activate(sums[1], sums[3]);
    });
  }
  const auto store_all = [&](auto convert) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows[i / 2] < epilogue.out.columns && targets[i % 2] != nullptr && (i < 2 || !epilogue.gated))
        store_global(targets[i % 2], rows[i / 2], convert(sums[i]));
    }
  };
  if (epilogue.out.type == Type::bf16) {
    store_all([](float value) { return __float2bfloat16_rn(value); });
  } else if (epilogue.out.type == Type::f32) {
    store_all([](float value) { return value; });
  } else {
    store_all([](float value) { return __float2half_rn(value); });
  }
}

}  // namespace gatefuse::cuda
