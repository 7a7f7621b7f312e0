// A view of activations, ids or packed weights. It owns nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "base/type.h"

namespace gatefuse {

inline constexpr int max_rank = 4;

// Row-major. The shape counts values and strides count bytes, with any sign. The last axis is contiguous,
// so its stride is not used. Rank 0 marks an optional argument that was left out.
struct Tensor {
  void* data = nullptr;  // an address on the device that runs the operator
  Type type = Type::f32;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> strides{};

  static Tensor dense(const void* data, Type type, std::span<const int64_t> shape);
  static Tensor dense(const void* data, Type type, std::initializer_list<int64_t> shape) {
    return dense(data, type, std::span(shape.begin(), shape.size()));
  }

  explicit operator bool() const { return rank != 0; }
  int64_t columns() const { return shape[rank - 1]; }
  int64_t rows() const;  // the product of all axes but the last
  int64_t row_bytes() const { return gatefuse::row_bytes(type, columns()); }
  int64_t bytes() const { return rows() * row_bytes(); }  // without the gaps
  bool empty() const { return rank == 0 || rows() == 0 || columns() == 0; }

  // The start of the row at these leading indices.
  std::byte* at(int64_t first = 0, int64_t second = 0, int64_t third = 0) const {
    return static_cast<std::byte*>(data) + (first * strides[0] + second * strides[1] + third * strides[2]);
  }
  // The start of a row, counting through all leading axes.
  std::byte* row(int64_t index) const;

  Tensor slice(int axis, int64_t first, int64_t count) const;
  Tensor select(int axis, int64_t index) const;  // drops the axis
  // Inserts an axis that repeats the data, before the given one.
  Tensor repeat(int axis, int64_t count) const;
};

// The bytes that a view spans, as offsets from its data.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
};
Extent extent(const Tensor& tensor);

bool same_view(const Tensor& first, const Tensor& second);
// False only if no byte is shared. Views that interleave in one panel are told apart.
bool may_overlap(const Tensor& first, const Tensor& second);
// False only if all rows are apart.
bool may_overlap_itself(const Tensor& tensor);

std::string shape_text(std::span<const int64_t> shape);  // "[2, 3]"
std::string to_text(const Tensor& tensor);               // "F32 [2, 3]"

}  // namespace gatefuse
