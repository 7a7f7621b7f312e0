#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

void add_shared_expert(Matrix& out, const Matrix& x, const SharedExpert& shared,
                       const Activation& activation) {
  const Matrix hidden = activate(activation, project(x, shared.gate, {}, shared.gate_scale),
                                 project(x, shared.up, {}, shared.up_scale));
  const Matrix rows = project(hidden, shared.down, {}, shared.down_scale);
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
  const Choice choice{call.is_cached() ? load(call.cached.places) : tokens.choice.ids, tokens.choice.weights};
  Matrix out = mix_experts(tokens.input, weights.experts, choice);
  if (weights.shared.gate)
    add_shared_expert(out, tokens.input, weights.shared, weights.experts.gate_up.activation);
  return call.is_block() ? add_residual(tokens.x, call.residual_scale, out) : out;
}

}  // namespace gatefuse::reference
