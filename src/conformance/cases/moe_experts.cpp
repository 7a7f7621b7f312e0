#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

// An empty slot's weight must not matter, so it is NaN.
HostTensor slot_weights(Problem& problem, const MoeExperts& call, const Setting& setting) {
  const Matrix ids = reference::load(call.ids);
  Matrix weights(setting.tokens, setting.top_k);
  for (int64_t token = 0; token < setting.tokens; ++token) {
    for (int slot = 0; slot < setting.top_k; ++slot) {
      const double expert = ids[token][slot].value - static_cast<double>(call.experts.first_expert);
      const bool empty = expert < 0 || expert >= static_cast<double>(call.experts.count());
      weights[token][slot].value = empty ? NAN : (0.2 + problem.random.uniform()) / setting.top_k;
    }
  }
  HostTensor tensor(setting.side, {setting.tokens, setting.top_k});
  reference::store(weights, tensor.view());
  return tensor;
}

// The banks hold `count` of the setting's experts.
void build_part(Problem& problem, const Setting& setting, int64_t first, int64_t count) {
  auto& call = problem.start<MoeExperts>();
  Setting held = setting;
  held.experts = count;
  add_activations(problem, call.x, setting);
  add_experts(problem, call.experts, held);
  call.experts.first_expert = first;
  problem.input(call.ids, make_ids(problem, setting));
  problem.input(call.weights, slot_weights(problem, call, setting));
  add_hidden_output(problem, call.out, call.x, setting);
  call.arithmetic = setting.arithmetic;
  problem.expect("out", call.out, reference::evaluate(call),
                 {experts_tolerance(call.arithmetic.precision), setting.rows});
}

void build(Problem& problem, const Setting& setting) { build_part(problem, setting, 0, setting.experts); }

}  // namespace

void add_moe_experts_cases(Cases& cases) {
  std::vector<Setting> own;
  for (const int64_t tokens : {1, 6, 70}) {
    for (const Precision precision : precisions) {
      own.push_back({.label = "range-product",
                     .tokens = tokens,
                     .arithmetic = {precision},
                     .input = Type::f16,
                     .output = Type::f16,
                     .input_deviation = 300,
                     .down_deviation = 1e-3F});
    }
    own.push_back({.label = "long-ffn",
                   .tokens = tokens,
                   .rows = 14336,
                   .columns = 64,
                   .experts = 2,
                   .format = Type::q8_0,
                   .down_format = Type::q6_k});
    for (const int64_t ffn : {288, 1408, 2880}) {
      own.push_back(
          {.label = "long-ffn", .tokens = tokens, .rows = ffn, .columns = 96, .format = Type::mxfp4});
    }
    for (const int64_t first : {0, 3, 6}) {
      add_case(
          cases, MoeExperts::name, Uses::experts,
          {.label = "partial",
           .tokens = tokens,
           .experts = 9,
           .top_k = 4,
           .bias = true,
           .small = tokens == 6},
          [first](Problem& problem, const Setting& setting) { build_part(problem, setting, first, 3); },
          join_text(",3-from-", first));
    }
  }
  add_cases(cases, MoeExperts::name, Uses::experts,
            {bank_settings(3), matmul_settings(3), gated_settings(3), own}, build);
}

}  // namespace gatefuse::conformance
