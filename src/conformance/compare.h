// Compares results with the reference, row by row and element by element.
#pragma once

#include <limits>

#include "backends/reference/matrix.h"
#include "conformance/verdict.h"
#include "ops/arithmetic.h"

namespace gatefuse::conformance {

using reference::Matrix;
using reference::Number;

struct Tolerance {
  double relative = 0;  // of a row's L2 error; 0 asks for equal values
  // The narrowest row on the way to the result. Few values do not average their errors out.
  int64_t narrowest = std::numeric_limits<int64_t>::max();
  // What the operator added its own result to. The error is then relative to that result alone.
  const Matrix* residual = nullptr;
};

// The contract's table.
inline constexpr double decode_tolerance = 1e-6;
inline constexpr double single_tolerance = 1e-5;  // all else, with F32 in and out
inline constexpr double general_tolerance = 2e-3;
constexpr double matmul_tolerance(Precision precision) {
  return precision == Precision::fast ? 1.5e-2 : 1.5e-3;
}
constexpr double gate_up_tolerance(Precision precision) {
  return precision == Precision::fast ? 2.5e-2 : 2e-3;
}
constexpr double experts_tolerance(Precision precision) { return precision == Precision::fast ? 4e-2 : 3e-3; }

// `got` is a host view. A row that the reference does not give finite is free to hold anything.
Verdict compare(const char* name, const Tensor& got, const Matrix& expected, const Tolerance& tolerance);
// Whether one row of `got` matches `expected`.
bool row_matches(const Tensor& got, int64_t row, std::span<const Number> expected,
                 const Tolerance& tolerance);

inline Verdict failure(std::string detail) { return {.passed = false, .detail = std::move(detail)}; }

}  // namespace gatefuse::conformance
