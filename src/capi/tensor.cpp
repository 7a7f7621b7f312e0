#include "capi/tensor.h"

#include <algorithm>

#include "base/error.h"

namespace gatefuse::capi {
namespace {

static_assert(GF_MAX_RANK == max_rank);

bool has_countable_bytes(std::span<const int64_t> shape) {
  double values = 1;
  for (const int64_t size : shape) {
    if (size < 0) return false;
    values *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  return values < 0x1p56;
}

}  // namespace

Tensor from_c(const gf_tensor& given, const char* operation, const char* name) {
  if (given.rank == 0) {
    if (given.data == nullptr) return {};
    fail(Status::invalid_argument, operation, ": ", name, ": expected a rank to go with its data, got 0");
  }
  Tensor tensor{given.data, static_cast<Type>(given.type), given.rank};
  const TypeInfo* type = find_type(tensor.type);
  if (given.rank < 0 || given.rank > max_rank || type == nullptr) return tensor;
  const std::span shape(given.shape, given.rank);
  const std::span strides(given.strides, given.rank);
  const bool is_dense =
      std::all_of(strides.begin(), strides.end(), [](int64_t stride) { return stride == 0; });
  if (is_dense && has_countable_bytes(shape)) return Tensor::dense(given.data, tensor.type, shape);
  if (shape.back() > type->block_values && strides.back() != 0 && strides.back() != type->block_bytes) {
    fail(Status::invalid_argument, operation, ": ", name,
         ": expected a contiguous last axis, with a stride of ", type->block_bytes, " bytes, got ",
         strides.back());
  }
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  std::copy(strides.begin(), strides.end() - 1, tensor.strides.begin());
  return tensor;
}

gf_tensor to_c(const Tensor& tensor) {
  if (!tensor) return {};
  gf_tensor view{tensor.data, static_cast<gf_type>(tensor.type), tensor.rank};
  std::copy_n(tensor.shape.begin(), tensor.rank, view.shape);
  std::copy_n(tensor.strides.begin(), tensor.rank, view.strides);
  if (const TypeInfo* type = find_type(tensor.type)) view.strides[tensor.rank - 1] = type->block_bytes;
  return view;
}

}  // namespace gatefuse::capi
