// Decoding and the matrix product.
#include "backends/reference/operators.h"

namespace gatefuse::reference {

// Several partial sums, so that an addition need not wait for the one before.
double dot(const double* first, const double* second, int64_t count) {
  constexpr int lanes = 8;
  std::array<double, lanes> sums{};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += first[i + lane] * second[i + lane];
  }
  double sum = 0;
  for (; i < count; ++i) sum += first[i] * second[i];
  for (const double part : sums) sum += part;
  return sum;
}

void accumulate(std::span<Number> sum, double weight, std::span<const Number> term) {
  for (size_t i = 0; i < sum.size(); ++i) {
    const double size = weight * term[i].size;
    sum[i] = {sum[i].value + weight * term[i].value, std::sqrt(sum[i].size * sum[i].size + size * size)};
  }
}

Matrix project(const Matrix& x, const Tensor& weight, const Tensor& bias) {
  const int64_t columns = x.columns();
  std::vector<double> inputs;
  inputs.reserve(x.rows() * columns);
  std::vector<double> mean_squares(x.rows());
  for (int64_t token = 0; token < x.rows(); ++token) {
    for (const Number& number : x[token]) {
      inputs.push_back(number.value);
      mean_squares[token] += number.size * number.size / static_cast<double>(columns);
    }
  }
  const Matrix biases = load(bias);
  Matrix out(x.rows(), weight.rows());
  std::vector<double> decoded(columns);
  for (int64_t row = 0; row < out.columns(); ++row) {
    decode_row(weight, row, decoded.data());
    const double squares = dot(decoded.data(), decoded.data(), columns);
    const double offset = bias ? biases[0][row].value : 0;
    for (int64_t token = 0; token < x.rows(); ++token) {
      out[token][row] = {dot(decoded.data(), &inputs[token * columns], columns) + offset,
                         std::sqrt(squares * mean_squares[token] + offset * offset)};
    }
  }
  return out;
}

Matrix evaluate(const Dequantize& call) { return load(call.weight); }

Matrix evaluate(const GatherRows& call) {
  const Matrix ids = load(call.ids);
  Matrix out(ids.columns(), call.weight.columns());
  for (int64_t token = 0; token < out.rows(); ++token) {
    const double id = ids[0][token].value;
    if (id < 0 || id >= static_cast<double>(call.weight.rows())) continue;
    out.set_row(token, load(call.weight.select(0, static_cast<int64_t>(id)))[0]);
  }
  return out;
}

Matrix evaluate(const Linear& call) { return project(load(call.x), call.weight, call.bias); }

}  // namespace gatefuse::reference
