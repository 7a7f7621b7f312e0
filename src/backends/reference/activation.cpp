#include <algorithm>
#include <numbers>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

// Every gated activation is a function of the gate times a function of the up value.
double gate_factor(const Activation& activation, double gate) {
  switch (activation.kind) {
    case ActivationKind::situ:
      return activation.gate_cap * std::tanh(gate / activation.gate_cap) * logistic(gate);
    case ActivationKind::swiglu_clamped:
      gate = std::min<double>(gate, activation.limit);
      return gate * logistic(activation.alpha * gate);
    case ActivationKind::geglu:  // (1 + tanh(z)) / 2 is logistic(2 z), which does not cancel
      return gate * logistic(2 * std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate));
    case ActivationKind::glu:
      return logistic(gate);
    case ActivationKind::bilinear:
      return gate;
    case ActivationKind::swiglu:
      break;
  }
  return gate * logistic(gate);
}

double up_factor(const Activation& activation, double up) {
  if (activation.kind == ActivationKind::situ) return activation.up_cap * std::tanh(up / activation.up_cap);
  if (activation.kind != ActivationKind::swiglu_clamped) return up;
  return std::clamp<double>(up, -activation.limit, activation.limit) + 1;
}

// The size comes from a step to either side, since a slope would miss a bend that lies just ahead.
Number apply(double (*factor)(const Activation&, double), const Activation& activation, Number input) {
  constexpr double step = 0.05;
  const double value = factor(activation, input.value);
  const double above = std::abs(factor(activation, input.value + step * input.size) - value);
  const double below = std::abs(factor(activation, input.value - step * input.size) - value);
  return {value, std::max(above, below) / step};
}

}  // namespace

Matrix activate(const Activation& activation, const Matrix& gate, const Matrix& up) {
  Matrix out(gate.rows(), gate.columns());
  for (int64_t row = 0; row < out.rows(); ++row) {
    for (int64_t i = 0; i < out.columns(); ++i) {
      const Number first = apply(gate_factor, activation, gate[row][i]);
      const Number second = apply(up_factor, activation, up[row][i]);
      const double product = first.value * second.value;
      out[row][i] = {product, std::hypot(product, first.size * second.value, first.value * second.size)};
    }
  }
  return out;
}

}  // namespace gatefuse::reference
