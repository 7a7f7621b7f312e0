#include "backends/reference/matrix.h"

#include <algorithm>
#include <cmath>

#include "formats/formats.h"
#include "formats/plain_block.h"

namespace gatefuse::reference {
namespace {

template <class Narrow>
void store_as(const Matrix& matrix, const Tensor& tensor, Narrow narrow) {
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    auto* target = reinterpret_cast<decltype(narrow(0.0))*>(tensor.row(row));
    for (const Number& number : matrix[row]) *target++ = narrow(number.value);
  }
}

}  // namespace

Matrix Matrix::select(std::span<const int64_t> rows) const {
  Matrix selected(std::ssize(rows), columns_);
  for (int64_t i = 0; i < selected.rows(); ++i) selected.set_row(i, (*this)[rows[i]]);
  return selected;
}

void Matrix::set_row(int64_t row, std::span<const Number> numbers) {
  std::copy(numbers.begin(), numbers.end(), (*this)[row].begin());
}

void decode_row(const Tensor& tensor, int64_t row, double* values) {
  const void* data = tensor.row(row);
  const int64_t count = tensor.columns();
  if (tensor.type == Type::i32) {
    std::copy_n(static_cast<const int32_t*>(data), count, values);
  } else if (tensor.type == Type::i64) {
    const auto* ids = static_cast<const int64_t*>(data);
    std::transform(ids, ids + count, values, [](int64_t id) { return static_cast<double>(id); });
  } else {
    formats::visit(tensor.type,
                   [&]<class Format>(Format) { formats::decode_values<Format>(data, 0, count, values); });
  }
}

Matrix load(const Tensor& tensor) {
  if (!tensor) return {};
  Matrix matrix(tensor.rows(), tensor.columns());
  if (tensor.empty()) return matrix;
  std::vector<double> values(tensor.columns());
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    decode_row(tensor, row, values.data());
    std::transform(values.begin(), values.end(), matrix[row].begin(), [](double value) {
      return Number{value, std::abs(value)};
    });
  }
  return matrix;
}

void store(const Matrix& matrix, const Tensor& tensor) {
  if (tensor.empty()) return;
  switch (tensor.type) {
    case Type::f32:
      return store_as(matrix, tensor, [](double value) { return static_cast<float>(value); });
    case Type::f16:
      return store_as(matrix, tensor, [](double value) { return float_to_half(static_cast<float>(value)); });
    case Type::bf16:
      return store_as(matrix, tensor,
                      [](double value) { return float_to_bfloat(static_cast<float>(value)); });
    case Type::i32:
      return store_as(matrix, tensor, [](double value) { return static_cast<int32_t>(value); });
    case Type::i64:
      return store_as(matrix, tensor, [](double value) { return static_cast<int64_t>(value); });
    default:
      fail(Status::internal, "the reference cannot write ", tensor.type);
  }
}

}  // namespace gatefuse::reference
