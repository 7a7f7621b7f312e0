#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

enum class Shared { none, plain, gated };

void build(Problem& problem, const Setting& setting, Shared shared) {
  auto& call = problem.start<Combine>();
  add_activations(problem, call.slots, setting, true);
  problem.input(call.weights,
                synthetic::gaussian(setting.side, {setting.tokens, setting.top_k}, problem.random, 0.3F));
  if (shared != Shared::none) add_activations(problem, call.shared, setting);
  if (shared == Shared::gated) {
    problem.input(call.shared_gate, synthetic::gaussian(setting.side, {setting.tokens}, problem.random, 2));
  }
  problem.output(call.out, setting.output, {setting.tokens, setting.columns});
  const bool single = setting.input == Type::f32 && setting.output == Type::f32;
  problem.expect("out", call.out, reference::evaluate(call), {single ? single_tolerance : general_tolerance});
}

void add(Cases& cases, const Setting& setting, Shared shared) {
  constexpr std::array shared_names{"", ",shared", ",gated-shared"};
  add_named_case(cases,
                 join_text(Combine::name, "/", setting.label, "/", setting.input, "-", setting.output, "/T",
                           setting.tokens, ",H", setting.columns, ",k", setting.top_k, ",weights-",
                           setting.side, shared_names.at(static_cast<size_t>(shared))),
                 setting, [shared](Problem& problem, const Setting& same) { build(problem, same, shared); });
}

}  // namespace

void add_combine_cases(Cases& cases) {
  synthetic::Random random(5);
  for (const Shared shared : {Shared::none, Shared::plain, Shared::gated}) {
    for (const Type input : float_types) {
      for (const Type output : float_types) {
        add(cases,
            {.label = "types",
             .tokens = 5,
             .columns = 520,
             .top_k = 8,
             .input = input,
             .output = output,
             .side = turn(float_types, random.below(3)),
             .small = input == output},
            shared);
      }
    }
    for (const Layout layout : strided_layouts) {
      for (const Type type : float_types) {
        add(cases,
            {.label = "random",
             .tokens = 1 + random.below(40),
             .columns = 1 + random.below(2100),
             .top_k = static_cast<int>(1 + random.below(10)),
             .input = type,
             .output = type,
             .layout = layout,
             .small = type == Type::f16},
            shared);
      }
    }
  }
  for (const int64_t tokens : {0, 1, 70001})
    add(cases, {.label = "tokens", .tokens = tokens, .columns = 7}, Shared::gated);
  add(cases, {.label = "most-slots", .tokens = 3, .top_k = max_top_k}, Shared::none);
  add(cases, {.label = "range-large", .tokens = 9, .top_k = 64, .input = Type::f16, .input_deviation = 1e4F},
      Shared::plain);
  for (const auto& [label, property] : property_labels) {
    add(cases, {.label = label, .tokens = 210, .columns = 301, .top_k = 3, .property = property},
        Shared::gated);
  }
}

}  // namespace gatefuse::conformance
