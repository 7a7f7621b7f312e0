// A tensor of at most three axes as a kernel argument.
#pragma once

#include "base/portable.h"
#include "base/tensor.h"

namespace gatefuse::cuda {

struct View {
  char* data = nullptr;  // null for an argument that was left out
  int64_t strides[2] = {0, 0};
  Type type = Type::f32;
  int columns = 0;
  bool vectors = false;  // whether the rows divide into aligned runs of four values

  GATEFUSE_INLINE char* row(int64_t first = 0, int64_t second = 0) const {
    return data + first * strides[0] + second * strides[1];
  }
};

// An axis that the tensor lacks gets stride 0, so [T, K] also serves as [T, k, K].
inline View view_of(const Tensor& tensor) {
  if (!tensor) return {};
  View view{static_cast<char*>(tensor.data), {0, 0}, tensor.type, static_cast<int>(tensor.columns())};
  for (int axis = 0; axis + 1 < tensor.rank && axis < 2; ++axis) {
    view.strides[axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  }
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(view.data) | view.strides[0] | view.strides[1];
  view.vectors = view.columns % 4 == 0 && address_bits % (tensor.type == Type::f32 ? 16 : 8) == 0;
  return view;
}

}  // namespace gatefuse::cuda
