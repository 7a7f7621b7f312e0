// The operators over expert banks. Each takes one expert at a time, so that its rows are decoded once.
#include <map>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

struct Users {
  std::vector<int64_t> slots;  // token * k + choice
  std::vector<int64_t> tokens;
};

// By expert. Empty slots are left out.
std::map<int64_t, Users> users_of(const Matrix& ids, int64_t experts, int64_t first_expert = 0) {
  std::map<int64_t, Users> users;
  for (int64_t token = 0; token < ids.rows(); ++token) {
    for (int64_t choice = 0; choice < ids.columns(); ++choice) {
      const double expert = ids[token][choice].value - static_cast<double>(first_expert);
      if (expert < 0 || expert >= static_cast<double>(experts)) continue;
      Users& list = users[static_cast<int64_t>(expert)];
      list.slots.push_back(token * ids.columns() + choice);
      list.tokens.push_back(token);
    }
  }
  return users;
}

Matrix project_expert(const Matrix& x, const Tensor& bank, const Tensor& bias, const Tensor& scale,
                      int64_t expert) {
  return project(x, bank.select(0, expert), bias ? bias.select(0, expert) : Tensor{},
                 scale ? scale.slice(0, expert, 1) : Tensor{});
}

Matrix gate_up_expert(const Matrix& x, const GateUp& banks, int64_t expert) {
  return activate(banks.activation, project_expert(x, banks.gate, banks.gate_bias, banks.gate_scale, expert),
                  project_expert(x, banks.up, banks.up_bias, banks.up_scale, expert));
}

// One row a slot, from compute(inputs, expert).
template <class Call, class Compute>
Matrix fill_slots(const Call& call, const Tensor& bank, int64_t width, Compute compute) {
  const Matrix x = load(call.x);
  Matrix out(call.ids.shape[0] * call.ids.shape[1], width);
  for (const auto& [expert, users] : users_of(load(call.ids), bank.shape[0])) {
    const Matrix rows = compute(x.select(call.x.rank == 3 ? users.slots : users.tokens), expert);
    for (int64_t i = 0; i < rows.rows(); ++i) out.set_row(users.slots[i], rows[i]);
  }
  return out;
}

}  // namespace

Matrix evaluate(const ExpertMatmul& call) {
  return fill_slots(call, call.weight, call.weight.shape[1], [&](const Matrix& x, int64_t expert) {
    return project_expert(x, call.weight, call.bias, call.weight_scale, expert);
  });
}

Matrix evaluate(const TransposedMatmul& call) {
  const Tensor& scale = call.weight_scale;
  if (!call.ids) return project_transposed(load(call.x), call.weight, scale);
  return fill_slots(call, call.weight, call.weight.columns(), [&](const Matrix& x, int64_t expert) {
    return project_transposed(x, call.weight.select(0, expert), scale ? scale.slice(0, expert, 1) : Tensor{});
  });
}

Matrix evaluate(const ExpertGateUp& call) {
  return fill_slots(call, call.gate_up.gate, call.gate_up.gate.shape[1],
                    [&](const Matrix& x, int64_t expert) { return gate_up_expert(x, call.gate_up, expert); });
}

Matrix evaluate(const Combine& call) {
  const Matrix slots = load(call.slots);
  const Matrix weights = load(call.weights);
  const Matrix shared = load(call.shared);
  const Matrix gates = load(call.shared_gate);
  Matrix out(weights.rows(), slots.columns());
  for (int64_t token = 0; token < out.rows(); ++token) {
    for (int64_t choice = 0; choice < weights.columns(); ++choice) {
      accumulate(out[token], weights[token][choice].value, slots[token * weights.columns() + choice]);
    }
    if (call.shared)
      accumulate(out[token], call.shared_gate ? logistic(gates[0][token].value) : 1, shared[token]);
  }
  return out;
}

Matrix mix_experts(const Matrix& x, const Experts& experts, const Choice& choice) {
  Matrix out(x.rows(), x.columns());
  for (const auto& [expert, users] : users_of(choice.ids, experts.count(), experts.first_expert)) {
    const Matrix hidden = gate_up_expert(x.select(users.tokens), experts.gate_up, expert);
    const Matrix rows = project_expert(hidden, experts.down, experts.down_bias, experts.down_scale, expert);
    for (int64_t i = 0; i < rows.rows(); ++i) {
      const int64_t token = users.tokens[i];
      accumulate(out[token], choice.weights[token][users.slots[i] % choice.ids.columns()].value, rows[i]);
    }
  }
  return out;
}

Matrix evaluate(const MoeExperts& call) {
  return mix_experts(load(call.x), call.experts, {load(call.ids), load(call.weights)});
}

}  // namespace gatefuse::reference
