#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

void build(Problem& problem, const Setting& setting) {
  auto& call = problem.start<ExpertMatmul>();
  add_activations(problem, call.x, setting, setting.per_slot);
  add_weights(problem, call.weight, setting, setting.format, {setting.experts, setting.rows, setting.columns},
              setting.weight_deviation);
  problem.input(call.ids, make_ids(problem, setting));
  add_bias(problem, call.bias, setting, {setting.experts, setting.rows});
  add_scales(problem, call.weight_scale, setting, setting.experts);
  problem.output(call.out, setting.output, {setting.tokens, setting.top_k, setting.rows});
  call.arithmetic = setting.arithmetic;
  problem.expect("out", call.out, reference::evaluate(call), {matmul_tolerance(call.arithmetic.precision)});
}

}  // namespace

void add_expert_matmul_cases(Cases& cases) {
  add_cases(cases, ExpertMatmul::name, Uses::bank, {bank_settings(1), matmul_settings(1)}, build);
}

}  // namespace gatefuse::conformance
