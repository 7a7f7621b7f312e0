// Rows of float64 values, which is all that the reference computes with.
#pragma once

#include <vector>

#include "base/tensor.h"

namespace gatefuse::reference {

struct Number {
  double value = 0;
  // The magnitude of the terms that the value came from. Rounding those by a fraction f moves the value by
  // about f * size, even where they cancel. It takes no part in any result; error bounds are made from it.
  double size = 0;
};

class Matrix {
 public:
  Matrix() = default;
  Matrix(int64_t rows, int64_t columns) : rows_(rows), columns_(columns), numbers_(rows * columns) {}

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  std::span<Number> operator[](int64_t row) { return std::span(numbers_).subspan(row * columns_, columns_); }
  std::span<const Number> operator[](int64_t row) const {
    return std::span(numbers_).subspan(row * columns_, columns_);
  }

  Matrix select(std::span<const int64_t> rows) const;
  void set_row(int64_t row, std::span<const Number> numbers);

 private:
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  std::vector<Number> numbers_;
};

// These take host views of ids, floats or packed weights, and count rows through all leading axes.
void decode_row(const Tensor& tensor, int64_t row, double* values);
Matrix load(const Tensor& tensor);                       // empty for an argument that was left out
void store(const Matrix& matrix, const Tensor& tensor);  // rounds to nearest; Q8_0 is its only packed type

}  // namespace gatefuse::reference
