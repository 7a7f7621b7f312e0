// Decoding and the matrix product.
#include <algorithm>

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

Matrix project(const Matrix& x, const Tensor& weight, const Tensor& bias, const Tensor& scale) {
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
  const double factor = scale ? load(scale)[0][0].value : 1;
  Matrix out(x.rows(), weight.rows());
  std::vector<double> decoded(columns);
  for (int64_t row = 0; row < out.columns(); ++row) {
    decode_row(weight, row, decoded.data());
    const double squares = dot(decoded.data(), decoded.data(), columns) * factor * factor;
    const double offset = bias ? biases[0][row].value : 0;
    for (int64_t token = 0; token < x.rows(); ++token) {
      out[token][row] = {factor * dot(decoded.data(), &inputs[token * columns], columns) + offset,
                         std::sqrt(squares * mean_squares[token] + offset * offset)};
    }
  }
  return out;
}

Matrix project_transposed(const Matrix& x, const Tensor& weight, const Tensor& scale) {
  const int64_t columns = weight.columns();
  const int64_t rows = weight.rows();
  std::vector<double> transposed(rows * columns);
  std::vector<double> decoded(columns);
  for (int64_t row = 0; row < rows; ++row) {
    decode_row(weight, row, decoded.data());
    for (int64_t column = 0; column < columns; ++column) transposed[column * rows + row] = decoded[column];
  }
  for (int64_t column = 0; column < columns; ++column)
    decoded[column] = dot(&transposed[column * rows], &transposed[column * rows], rows);
  const double factor = scale ? load(scale)[0][0].value : 1;
  Matrix out(x.rows(), columns);
  std::vector<double> inputs(rows);
  for (int64_t token = 0; token < x.rows(); ++token) {
    std::ranges::transform(x[token], inputs.begin(), &Number::value);
    const double mean_square = dot(inputs.data(), inputs.data(), rows) / static_cast<double>(rows);
    for (int64_t column = 0; column < columns; ++column) {
      out[token][column] = {factor * dot(&transposed[column * rows], inputs.data(), rows),
                            std::abs(factor) * std::sqrt(decoded[column] * mean_square)};
    }
  }
  return out;
}

Matrix normalize(Matrix x, const Matrix& weight, double eps) {
  for (int64_t token = 0; token < x.rows(); ++token) {
    double squares = 0;
    for (const Number& number : x[token]) squares += number.value * number.value;
    const double root = std::sqrt(squares / static_cast<double>(x.columns()) + eps);
    for (int64_t i = 0; i < x.columns(); ++i) {
      const double value = x[token][i].value / root * weight[0][i].value;
      x[token][i] = {value, std::abs(value)};
    }
  }
  return x;
}

Matrix add_residual(const Matrix& residual, double scale, Matrix term) {
  for (int64_t token = 0; token < term.rows(); ++token) {
    for (int64_t i = 0; i < term.columns(); ++i) {
      // The residual is added unrounded, so it brings nothing to the size.
      Number& number = term[token][i];
      number = {residual[token][i].value + scale * number.value, std::abs(scale) * number.size};
    }
  }
  return term;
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

Matrix evaluate(const Linear& call) {
  const Linear::Fusion& fusion = call.fusion;
  const Matrix x =
      fusion.norm_weight ? normalize(load(call.x), load(fusion.norm_weight), fusion.eps) : load(call.x);
  int64_t width = 0;
  for (const Projection& projection : call.projections()) width += projection.weight.shape[0];
  Matrix out(x.rows(), width);
  int64_t first = 0;
  for (const auto& [weight, bias, scale] : call.projections()) {
    if (!weight) continue;
    const Matrix own = project(x, weight, bias, scale);
    for (int64_t token = 0; token < x.rows(); ++token)
      std::ranges::copy(own[token], out[token].begin() + first);
    first += own.columns();
  }
  if (fusion.adapter) {
    const Matrix side = project(project(x, fusion.adapter.down), fusion.adapter.up);
    for (int64_t token = 0; token < x.rows(); ++token) accumulate(out[token], 1, side[token]);
  }
  return fusion.residual ? add_residual(load(fusion.residual), fusion.scale, out) : out;
}

}  // namespace gatefuse::reference
