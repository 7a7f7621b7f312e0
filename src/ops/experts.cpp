#include "ops/experts.h"

#include "ops/route.h"

namespace gatefuse {

void check_bank(Checker& checker, const char* name, const Tensor& bank) {
  checker.packed(name, bank, {Checker::any, Checker::any, Checker::any});
  checker.require(bank.shape[0] <= max_experts, name, "expected at most ", max_experts, " experts, got ",
                  bank);
  checker.require(bank.columns() > 0, name, "expected rows of at least one value, got ", bank);
}

void check_slot_count(const Checker& checker, const char* name, int64_t tokens, int64_t top_k) {
  constexpr int64_t most_slots = int64_t{1} << 30;
  checker.require(top_k >= 1 && top_k <= max_top_k, name, "expected 1 to ", max_top_k,
                  " experts a token, got ", top_k);
  checker.require(tokens * top_k <= most_slots, name, "expected at most ", most_slots, " slots, got ",
                  tokens * top_k);
}

void check_slot_ids(Checker& checker, const Tensor& ids) {
  checker.ids("ids", ids, {Checker::any, Checker::any});
  check_slot_count(checker, "ids", ids.shape[0], ids.shape[1]);
}

void check_slot_input(Checker& checker, const Tensor& x, const Tensor& ids, int64_t columns) {
  if (x.rank == 3) {
    checker.floats("x", x, {ids.shape[0], ids.shape[1], columns});
  } else {
    checker.floats("x", x, {ids.shape[0], columns});
  }
}

void GateUp::check(Checker& checker) const {
  check_bank(checker, "gate", gate);
  checker.packed("up", up, {gate.shape[0], gate.shape[1], gate.shape[2]});
  checker.optional_floats("gate_bias", gate_bias, {gate.shape[0], gate.shape[1]});
  checker.optional_floats("up_bias", up_bias, {gate.shape[0], gate.shape[1]});
  checker.optional_scales("gate_scale", gate_scale, gate.shape[0]);
  checker.optional_scales("up_scale", up_scale, gate.shape[0]);
  activation.check(checker);
}

void Experts::check(Checker& checker) const {
  gate_up.check(checker);
  const Tensor& gate = gate_up.gate;
  checker.require(gate.shape[1] > 0, "gate", "expected at least one row an expert, got ", gate);
  checker.packed("down", down, {gate.shape[0], gate.shape[2], gate.shape[1]});
  checker.optional_floats("down_bias", down_bias, {count(), hidden_size()});
  checker.optional_scales("down_scale", down_scale, count());
  checker.require(first_expert >= 0 && first_expert <= max_experts, "first_expert", "expected 0 to ",
                  max_experts, ", got ", first_expert);
}

}  // namespace gatefuse
