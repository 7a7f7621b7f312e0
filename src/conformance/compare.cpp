#include "conformance/compare.h"

#include <algorithm>
#include <cmath>

namespace gatefuse::conformance {
namespace {

constexpr int64_t shortest_full_row = 256;
// Tolerances are about twice a typical error, so this puts an element's bound near ten deviations.
constexpr double element_factor = 5;

// The most that rounding a value to the type can change it.
double rounding(Type type, double value) {
  if (type == Type::f16) return std::max(std::abs(value) * 0x1p-11, 0x1p-25);
  if (type == Type::bf16) return std::max(std::abs(value) * 0x1p-8, 0x1p-134);
  return type == Type::f32 ? std::max(std::abs(value) * 0x1p-24, 0x1p-150) : 0;
}

struct RowError {
  double error = 0;
  double bound = 0;
  int64_t bad_elements = 0;
  int64_t first_bad = 0;
  int64_t last_bad = 0;
  double got = 0;  // the first bad element, and how far off it may be
  double allowed = 0;

  bool passed() const { return bad_elements == 0 && error <= bound; }
};

RowError measure(const Tensor& got, int64_t row, std::span<const Number> expected,
                 const Tolerance& tolerance) {
  const int64_t count = std::ssize(expected);
  double value_squares = 0;
  double size_squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double own =
        expected[i].value - (tolerance.residual != nullptr ? (*tolerance.residual)[row][i].value : 0);
    value_squares += own * own;
    size_squares += expected[i].size * expected[i].size;
  }
  RowError result{.bound = tolerance.relative};
  if (count == 0 || !std::isfinite(value_squares)) return result;

  std::vector<double> values(count);
  reference::decode_row(got, row, values.data());
  // The table's figures include F16's and F32's rounding, unless that falls on a residual or a subnormal.
  const bool rounds_apart = got.type == Type::bf16 || tolerance.residual != nullptr;
  // An element whose own terms vanish still feels approximations that scale with its row.
  const double least_size = std::sqrt(size_squares / static_cast<double>(count)) / 2;
  double error_squares = 0;
  double rounding_squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double difference = std::abs(values[i] - expected[i].value);
    const double rounded = rounding(got.type, expected[i].value);
    const double apart = rounds_apart ? rounded : rounding(got.type, 0);
    const double allowed =
        element_factor * tolerance.relative * std::max(expected[i].size, least_size) + rounded;
    error_squares += difference * difference;
    rounding_squares += apart * apart;
    if (difference <= allowed) continue;
    result.last_bad = i;
    if (result.bad_elements++ != 0) continue;
    result.first_bad = i;
    result.got = values[i];
    result.allowed = allowed;
  }

  double norm = std::sqrt(value_squares);
  if (const int64_t width = std::min(count, tolerance.narrowest); width < shortest_full_row) {
    norm = std::max(norm, std::sqrt(size_squares));
    result.bound *= 1 + 4 / std::sqrt(static_cast<double>(width));
  }
  if (norm > 0) {
    result.error = std::sqrt(error_squares) / norm;
    result.bound += std::sqrt(rounding_squares) / norm;
  }
  return result;
}

std::string row_index(const Tensor& tensor, int64_t row) {
  std::string text;
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    text.insert(0, join_text(row % tensor.shape[axis], ", "));
    row /= tensor.shape[axis];
  }
  return "[" + text;
}

std::string describe(const RowError& row, const std::string& index, std::span<const Number> expected) {
  const std::string whole = join_text("row error ", row.error, ", bound ", row.bound);
  if (row.bad_elements == 0) return join_text(index, ":]: ", whole);
  return join_text(index, row.first_bad, "]: got ", row.got, ", expected ", expected[row.first_bad].value,
                   " +- ", row.allowed, "; this row has ", row.bad_elements, " bad up to column ",
                   row.last_bad, ", ", whole);
}

}  // namespace

bool row_matches(const Tensor& got, int64_t row, std::span<const Number> expected,
                 const Tolerance& tolerance) {
  return measure(got, row, expected, tolerance).passed();
}

Verdict compare(const char* name, const Tensor& got, const Matrix& expected, const Tolerance& tolerance) {
  constexpr int64_t listed_rows = 12;
  Verdict verdict{.bound = tolerance.relative};
  int64_t bad_rows = 0;
  int64_t bad_elements = 0;
  std::string list;
  for (int64_t row = 0; row < expected.rows(); ++row) {
    const RowError error = measure(got, row, expected[row], tolerance);
    verdict.mean_error += error.error / static_cast<double>(expected.rows());
    if (std::isnan(error.error) || error.error * verdict.bound > verdict.error * error.bound) {
      verdict.error = error.error;
      verdict.bound = error.bound;
    }
    if (error.passed()) continue;
    if (bad_rows == 0) verdict.detail = describe(error, name + row_index(got, row), expected[row]);
    if (++bad_rows <= listed_rows) list += join_text(" ", row);
    bad_elements += error.bad_elements;
  }
  verdict.passed = bad_rows == 0;
  if (!verdict.passed) {
    verdict.detail += join_text("; in all ", bad_elements, " bad elements of ", got, ", and ", bad_rows,
                                " bad rows:", list, bad_rows > listed_rows ? " ..." : "");
  }
  return verdict;
}

}  // namespace gatefuse::conformance
