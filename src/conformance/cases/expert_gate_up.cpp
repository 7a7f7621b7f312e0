#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

void build(Problem& problem, const Setting& setting) {
  auto& call = problem.start<ExpertGateUp>();
  add_activations(problem, call.x, setting, setting.per_slot);
  add_gate_up(problem, call.gate_up, setting);
  problem.input(call.ids, make_ids(problem, setting));
  problem.output(call.out, setting.output, {setting.tokens, setting.top_k, setting.rows});
  call.arithmetic = setting.arithmetic;
  problem.expect("out", call.out, reference::evaluate(call), {gate_up_tolerance(call.arithmetic.precision)});
}

}  // namespace

void add_expert_gate_up_cases(Cases& cases) {
  add_cases(cases, ExpertGateUp::name, Uses::gate_up,
            {bank_settings(2), matmul_settings(2), gated_settings(2)}, build);
}

}  // namespace gatefuse::conformance
