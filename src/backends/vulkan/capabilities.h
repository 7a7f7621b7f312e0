// What choosing a kernel needs to know of a device.
#pragma once

#include <cstdint>

namespace gatefuse::vulkan {

// matrix_matmul is matrix with attention in f32.
enum class KernelSet { baseline, dot, matrix_matmul, matrix };

inline bool has_matrix_matmuls(KernelSet set) { return set >= KernelSet::matrix_matmul; }

// A cooperative product of m x k and k x n f16 values, in subgroups of this size.
struct MatrixShape {
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
  uint32_t subgroup = 0;
};

// The defaults are the least that Vulkan allows.
struct Capabilities {
  uint32_t most_threads = 128;
  uint32_t shared_bytes = 16384;
  bool software = false;          // where small kernels compile much faster, and are no slower
  bool keeps_subnormals = false;  // of f16, in shaders that ask for it
  bool has_subgroup_arithmetic = false;
  bool has_dots = false;  // 8-bit dot products that are worth using
  MatrixShape matrix;
  MatrixShape direct;  // a shape whose elements lie as direct_matrix.comp needs them, if there is one
  bool sums_lie_as_left = false;  // of `matrix`: a lane has the same elements of both
};

}  // namespace gatefuse::vulkan
