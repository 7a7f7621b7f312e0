#include "conformance/cases/setting_list.h"

namespace gatefuse::conformance {
namespace {

void build(Problem& problem, const Setting& setting, bool has_ids) {
  auto& call = problem.start<TransposedMatmul>();
  Setting inputs = setting;
  inputs.columns = setting.rows;
  add_activations(problem, call.x, inputs, has_ids && setting.per_slot);
  add_scales(problem, call.weight_scale, setting, has_ids ? setting.experts : 1);
  if (has_ids) {
    add_weights(problem, call.weight, setting, setting.format,
                {setting.experts, setting.rows, setting.columns}, setting.weight_deviation);
    problem.input(call.ids, make_ids(problem, setting));
    problem.output(call.out, setting.output, {setting.tokens, setting.top_k, setting.columns});
  } else {
    add_weights(problem, call.weight, setting, setting.format, {setting.rows, setting.columns},
                setting.weight_deviation);
    problem.output(call.out, setting.output, {setting.tokens, setting.columns});
  }
  problem.expect("out", call.out, reference::evaluate(call), {matmul_tolerance(Precision::exact)});
}

void add(Cases& cases, Setting setting, bool has_ids) {
  // It has no bias, and is always exact.
  setting.bias = false;
  setting.arithmetic = {Precision::exact};
  add_case(cases, TransposedMatmul::name, has_ids ? Uses::bank : Uses::matrix, setting,
           [has_ids](Problem& problem, const Setting& same) { build(problem, same, has_ids); });
}

}  // namespace

// The settings of the other matmuls come in both precisions, of which one serves here.
void add_transposed_matmul_cases(Cases& cases) {
  size_t count = 0;
  for (const std::vector<Setting>& list : {matmul_settings(2), bank_settings(2)}) {
    const Setting* last = nullptr;
    for (const Setting& setting : list) {
      const bool is_twin = last != nullptr && last->label == setting.label &&
                           last->tokens == setting.tokens && last->format == setting.format &&
                           last->rows == setting.rows && last->columns == setting.columns &&
                           last->layout == setting.layout;
      last = &setting;
      if (is_twin || setting.label == "many-tiles") continue;
      add(cases, setting, setting.ids != Ids::uniform || setting.experts != 4 || ++count % 2 == 0);
    }
  }
  for (const int64_t tokens : {3, 300})
    add(cases, {.label = "tall", .tokens = tokens, .rows = 2100, .columns = 512}, false);
  // A GPU cuts the rows of few slots into parts, and gives a block several of many tiles.
  for (const Type format : {Type::q6_k, Type::mxfp4, Type::bf16}) {
    for (const auto& [tokens, experts] : {std::pair<int64_t, int64_t>{2, 3}, {40, 52}}) {
      add(cases,
          {.label = "parts",
           .tokens = tokens,
           .rows = tokens == 2 ? 700 : 270,
           .columns = 768,
           .experts = experts,
           .top_k = 3,
           .format = format,
           .output = format == Type::q6_k ? Type::bf16 : Type::f16,
           .scaled = true,
           .per_slot = true},
          true);
    }
  }
}

}  // namespace gatefuse::conformance
