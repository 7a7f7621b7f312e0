#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

void build(Problem& problem, const Setting& setting) {
  auto& call = problem.start<Linear>();
  add_activations(problem, call.x, setting);
  add_weights(problem, call.weight, setting, setting.format, {setting.rows, setting.columns},
              setting.weight_deviation);
  add_bias(problem, call.bias, setting, {setting.rows});
  problem.output(call.out, setting.output, {setting.tokens, setting.rows});
  call.arithmetic = setting.arithmetic;
  problem.expect("out", call.out, reference::evaluate(call), {matmul_tolerance(call.arithmetic.precision)});
}

// The other operators take turns at these combinations; here they all run.
std::vector<Setting> all_types() {
  std::vector<Setting> settings;
  for (const Type format : formats::decodable_types) {
    for (const Precision precision : precisions) {
      for (const Type input : float_types) {
        for (const Type output : float_types) {
          settings.push_back({.label = "types",
                              .tokens = turn(std::array{1, 2, 7, 20, 33}, settings.size()),
                              .format = format,
                              .arithmetic = {precision},
                              .input = input,
                              .output = output});
        }
      }
    }
  }
  return settings;
}

}  // namespace

void add_linear_cases(Cases& cases) {
  const std::vector<Setting> own{
      {.label = "rows", .tokens = 3, .rows = 0},
      {.label = "rows-4GiB", .tokens = 1, .rows = 2, .layout = Layout::distant},
      {.label = "rows-4GiB", .tokens = 20, .rows = 2, .layout = Layout::distant},
      {.label = "many-tiles", .tokens = 1, .rows = 70001},
      {.label = "many-tiles", .tokens = 20, .rows = 70001, .columns = 64, .format = Type::q8_0},
      {.label = "many-tiles", .tokens = 70001, .rows = 17, .columns = 32, .format = Type::q5_0},
  };
  add_cases(cases, Linear::name, Uses::matrix, {matmul_settings(0), all_types(), own}, build);
}

}  // namespace gatefuse::conformance
