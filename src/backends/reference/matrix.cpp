#include "backends/reference/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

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

// In F32, as ggml does it. A block with NaN or infinity keeps that as its scale.
void store_block(std::span<const Number> numbers, std::byte* block) {
  float largest = 0;
  for (const Number& number : numbers) {
    const float magnitude = std::abs(static_cast<float>(number.value));
    if (magnitude > largest || std::isnan(magnitude)) largest = magnitude;
  }
  const float scale = largest / 127;
  const uint16_t half = float_to_half(scale);
  std::memcpy(block, &half, sizeof(half));
  std::byte* code = block + sizeof(half);
  for (const Number& number : numbers) {
    const float steps = std::isnormal(scale) ? static_cast<float>(number.value) * (1 / scale) : 0;
    *code++ = static_cast<std::byte>(std::lround(steps));
  }
}

void store_q8_0(const Matrix& matrix, const Tensor& tensor) {
  using formats::Q8_0;
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (int64_t block = 0; block < matrix.columns() / Q8_0::block_values; ++block) {
      store_block(matrix[row].subspan(block * Q8_0::block_values, Q8_0::block_values),
                  tensor.row(row) + block * Q8_0::block_bytes);
    }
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
    case Type::q8_0:
      return store_q8_0(matrix, tensor);
    case Type::i32:
      return store_as(matrix, tensor, [](double value) { return static_cast<int32_t>(value); });
    case Type::i64:
      return store_as(matrix, tensor, [](double value) { return static_cast<int64_t>(value); });
    default:
      fail(Status::internal, "the reference cannot write ", tensor.type);
  }
}

}  // namespace gatefuse::reference
