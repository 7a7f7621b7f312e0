#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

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

void add_shared_expert(Matrix& out, const Matrix& x, const SharedExpert& shared,
                       const Activation& activation) {
  const Matrix rows =
      project(activate(activation, project(x, shared.gate), project(x, shared.up)), shared.down);
  const Matrix gates = shared.router ? project(x, shared.router) : Matrix();
  for (int64_t token = 0; token < x.rows(); ++token) {
    accumulate(out[token], shared.router ? logistic(gates[token][0].value) : 1, rows[token]);
  }
}

}  // namespace

RoutedTokens route_tokens(const MoeLayer& call) {
  RoutedTokens tokens{load(call.x)};
  tokens.input = call.is_block() ? normalize(tokens.x, load(call.norm_weight), call.eps) : tokens.x;
  tokens.logits = project(tokens.input, call.weights.router, call.weights.router_bias);
  tokens.choice = route(tokens.logits, call.weights.routing);
  return tokens;
}

Matrix evaluate(const MoeLayer& call, const RoutedTokens& tokens) {
  const MoeWeights& weights = call.weights;
  Matrix out = mix_experts(tokens.input, weights.experts, tokens.choice);
  if (weights.shared.gate)
    add_shared_expert(out, tokens.input, weights.shared, weights.experts.gate_up.activation);
  if (!call.is_block()) return out;
  for (int64_t token = 0; token < out.rows(); ++token) {
    for (int64_t i = 0; i < out.columns(); ++i) {
      // The residual is added unrounded, so it brings nothing to the size.
      Number& number = out[token][i];
      number = {tokens.x[token][i].value + call.residual_scale * number.value,
                std::abs(call.residual_scale) * number.size};
    }
  }
  return out;
}

}  // namespace gatefuse::reference
