#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

// Sylvester's construction: the matrix of twice the size is [H H; H -H] / sqrt(2).
void transform(std::span<Number> block) {
  if (block.size() == 1) return;
  const size_t half = block.size() / 2;
  transform(block.first(half));
  transform(block.last(half));
  const double root = std::sqrt(0.5);
  for (size_t i = 0; i < half; ++i) {
    const Number first = block[i];
    const Number second = block[half + i];
    const double size = std::hypot(first.size, second.size) * root;
    block[i] = {(first.value + second.value) * root, size};
    block[half + i] = {(first.value - second.value) * root, size};
  }
}

}  // namespace

Matrix evaluate(const Hadamard& call) {
  const Matrix x = load(call.x);
  const Matrix signs = load(call.signs);
  Matrix out(call.x.shape[0], call.columns());
  for (int64_t token = 0; token < out.rows(); ++token) {
    const std::span<Number> row = out[token];
    const auto apply_signs = [&] {
      for (int64_t i = 0; i < signs.columns(); ++i)
        row[i] = {row[i].value * signs[0][i].value, row[i].size * std::abs(signs[0][i].value)};
    };
    for (int64_t i = 0; i < out.columns(); ++i)
      row[i] = x[(token * out.columns() + i) / x.columns()][i % x.columns()];
    if (!call.inverse) apply_signs();
    for (int64_t first = 0; first < out.columns(); first += call.block_size)
      transform(row.subspan(first, call.block_size));
    if (call.inverse) apply_signs();
  }
  return out;
}

}  // namespace gatefuse::reference
