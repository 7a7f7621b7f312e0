// The matmul kernels of one format, and what their launches must know of it.
#pragma once

#include "backends/cuda/matmul/hopper/arguments.h"
#include "backends/cuda/matmul/token/arguments.h"

namespace gatefuse::cuda {

struct MatmulKernels {
  void (*token)(TokenArguments, uint64_t*);
  void (*normed_token)(TokenArguments, uint64_t*);
  void (*general_tile)(TileArguments, uint64_t*);
  void (*byte_tile)(TileArguments, uint64_t*);  // of halves too, for a float format
  void (*hopper_tile)(HopperArguments, uint64_t*);
  // From Chunk.
  Order order;
  int span_bytes;
  int pitch;
  bool aligned;
};

template <class Format>
MatmulKernels matmul_kernels();

}  // namespace gatefuse::cuda
