#include "base/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/error.h"

namespace gatefuse {
namespace {

// A view as equal runs of bytes: its outer axes step from run to run, and the others lie within one.
struct Runs {
  int64_t first = 0;  // offset of the run's first byte
  int64_t length = 0;
  int64_t period = 0;  // divides the distance between any two runs; 0 for a single run
};

Runs runs_of(const Tensor& tensor, int outer_axes) {
  Tensor inner = tensor;
  int64_t period = 0;
  for (int axis = 0; axis < outer_axes; ++axis) {
    if (tensor.shape[axis] > 1) period = std::gcd(period, tensor.strides[axis]);
    inner.shape[axis] = 1;
  }
  const Extent span = extent(inner);
  return {span.begin, span.end - span.begin, period};
}

bool runs_are_apart(const Runs& first, const Runs& second, int64_t distance) {
  const int64_t period = std::gcd(first.period, second.period);
  if (period == 0) return false;
  const int64_t phase = ((distance + second.first - first.first) % period + period) % period;
  return phase >= first.length && phase + second.length <= period;
}

// Views that step alike along their first axis, by more than their entries span together, can meet only
// within one entry.
bool meet_only_in_step(const Tensor& first, const Tensor& second, int64_t distance) {
  if (first.rank < 2 || second.rank < 2) return false;
  if (first.shape[0] == 1 && second.shape[0] == 1) return true;
  if (first.strides[0] != second.strides[0]) return false;
  const Extent one = extent(first.select(0, 0));
  const Extent other = extent(second.select(0, 0));
  return std::max(one.end, distance + other.end) - std::min(one.begin, distance + other.begin) <=
         std::abs(first.strides[0]);
}

}  // namespace

Tensor Tensor::dense(const void* data, Type type, std::span<const int64_t> shape) {
  if (shape.empty() || shape.size() > max_rank) {
    fail(Status::invalid_argument, "a tensor has 1 to ", max_rank, " axes, got ", shape.size());
  }
  Tensor tensor{const_cast<void*>(data), type, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  int64_t stride = tensor.row_bytes();
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

int64_t Tensor::rows() const {
  int64_t count = 1;
  for (int axis = 0; axis + 1 < rank; ++axis) count *= shape[axis];
  return count;
}

std::byte* Tensor::row(int64_t index) const {
  int64_t offset = 0;
  for (int axis = rank - 2; axis > 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return static_cast<std::byte*>(data) + (offset + index * strides[0]);
}

Tensor Tensor::slice(int axis, int64_t first, int64_t count) const {
  Tensor part = *this;
  const int64_t offset = axis == rank - 1 ? gatefuse::row_bytes(type, first) : first * strides[axis];
  // A view that is only planned with has no data.
  if (data != nullptr) part.data = static_cast<std::byte*>(data) + offset;
  part.shape[axis] = count;
  return part;
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor part = slice(axis, index, 1);
  std::shift_left(part.shape.begin() + axis, part.shape.end(), 1);
  std::shift_left(part.strides.begin() + axis, part.strides.end(), 1);
  --part.rank;
  part.shape[part.rank] = part.strides[part.rank] = 0;
  return part;
}

Tensor Tensor::repeat(int axis, int64_t count) const {
  Tensor wider = *this;
  std::shift_right(wider.shape.begin() + axis, wider.shape.end(), 1);
  std::shift_right(wider.strides.begin() + axis, wider.strides.end(), 1);
  ++wider.rank;
  wider.shape[axis] = count;
  wider.strides[axis] = 0;
  return wider;
}

Extent extent(const Tensor& tensor) {
  if (tensor.empty()) return {};
  Extent span{0, tensor.row_bytes()};
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? span.begin : span.end) += reach;
  }
  return span;
}

bool same_view(const Tensor& first, const Tensor& second) {
  if (first.data != second.data || first.type != second.type || first.rank != second.rank) return false;
  for (int axis = 0; axis < first.rank; ++axis) {
    if (first.shape[axis] != second.shape[axis]) return false;
    const bool stride_is_used = axis + 1 < first.rank && first.shape[axis] > 1;
    if (stride_is_used && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

bool may_overlap(const Tensor& first, const Tensor& second) {
  if (first.empty() || second.empty()) return false;
  const auto distance = static_cast<int64_t>(reinterpret_cast<uintptr_t>(second.data) -
                                             reinterpret_cast<uintptr_t>(first.data));
  const Extent first_span = extent(first);
  const Extent second_span = extent(second);
  if (distance >= first_span.end - second_span.begin || distance <= first_span.begin - second_span.end) {
    return false;
  }
  for (int first_axes = 0; first_axes < first.rank; ++first_axes) {
    for (int second_axes = 0; second_axes < second.rank; ++second_axes) {
      if (runs_are_apart(runs_of(first, first_axes), runs_of(second, second_axes), distance)) return false;
    }
  }
  return !meet_only_in_step(first, second, distance) || may_overlap(first.select(0, 0), second.select(0, 0));
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.empty()) return false;
  // Each axis must step over all that the axes with smaller strides span.
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t step = std::abs(tensor.strides[axis]);
    int64_t covered = tensor.row_bytes();
    for (int other = 0; other + 1 < tensor.rank; ++other) {
      const int64_t other_step = std::abs(tensor.strides[other]);
      if (other != axis && other_step <= step) covered += (tensor.shape[other] - 1) * other_step;
    }
    if (step < covered) return true;
  }
  return false;
}

std::string shape_text(std::span<const int64_t> shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += join_text(text.size() > 1 ? ", " : "", size);
  return text + "]";
}

std::string to_text(const Tensor& tensor) {
  if (!tensor) return "nothing";
  return join_text(tensor.type, " ", shape_text(std::span(tensor.shape).first(tensor.rank)));
}

}  // namespace gatefuse
