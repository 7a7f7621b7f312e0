#include <cstring>

#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

enum class Packing { apart, gate_first, up_first };
enum class Target { own, gate, up };

struct Mode {
  ActivationKind kind = ActivationKind::swiglu;
  Packing packing = Packing::gate_first;
  Target target = Target::own;
  bool gate_bias = false;
  bool up_bias = false;
  bool constants = false;  // of the activation, and out_scale
};

void build(Problem& problem, Setting setting, const Mode& mode) {
  auto& call = problem.start<GatedActivation>();
  const int64_t columns = setting.columns;
  call.activation.kind = mode.kind;
  if (mode.constants) {
    call.activation = {mode.kind, 1.5F, 3, 2, 0.8F};
    call.out_scale = -0.37F;
  }
  // The product passes F16's range, and the result does not.
  if (setting.input_deviation > 1) call.out_scale = 0x1p-16F;
  // Wide enough to meet the caps and the limit.
  if (setting.input_deviation == 1) setting.input_deviation = 4;

  const int64_t halves = mode.packing == Packing::apart ? 1 : 2;
  const size_t panel = add_main_array(
      problem, setting,
      {.content = make_rows(problem, setting, setting.input, {setting.tokens, halves * columns}),
       .per_token = true,
       .read = true});
  const auto look = [&](Tensor& view, bool second) {
    problem.view(view, panel,
                 [=](const Tensor& whole) { return whole.slice(1, second ? columns : 0, columns); });
  };
  look(call.gate, mode.packing == Packing::up_first);
  if (mode.packing == Packing::apart) {
    problem.input(call.up, make_rows(problem, setting, setting.side, {setting.tokens, columns}));
  } else {
    look(call.up, mode.packing == Packing::gate_first);
  }
  if (mode.gate_bias)
    problem.constant(call.gate_bias, synthetic::gaussian(setting.side, {columns}, problem.random));
  if (mode.up_bias)
    problem.constant(call.up_bias, synthetic::gaussian(setting.side, {columns}, problem.random));
  if (mode.target == Target::own) {
    problem.output(call.out, setting.output, {setting.tokens, columns});
  } else {
    problem.in_place(call.out, mode.target == Target::gate ? call.gate : call.up);
    const Tensor& other = mode.target == Target::gate ? call.up : call.gate;
    if (halves == 2) expect_bits(problem, "the other half", other, HostTensor::copy_of(other));
  }
  expect_rows(problem, "out", call.out, reference::evaluate(call), setting.input);
}

void add(Cases& cases, const Setting& setting, const Mode& mode) {
  constexpr std::array kinds = names_of(ActivationKind{});
  constexpr std::array packings{"", ",gate-up", ",up-gate"};
  constexpr std::array targets{"", ",over-gate", ",over-up"};
  const std::string name =
      join_text(kinds.at(static_cast<size_t>(mode.kind)), packings.at(static_cast<size_t>(mode.packing)),
                targets.at(static_cast<size_t>(mode.target)), mode.gate_bias ? ",gate-bias" : "",
                mode.up_bias ? ",up-bias" : "", mode.constants ? ",constants" : "");
  add_row_case(cases, GatedActivation::name, setting, name,
               [mode](Problem& problem, const Setting& same) { build(problem, same, mode); });
}

// Each head's gate lies behind its other values, as in a gated attention layer.
void build_heads(Problem& problem, const Setting& setting) {
  auto& call = problem.start<GatedActivation>();
  const int64_t size = setting.columns;
  problem.input_parts(make_rows(problem, setting, setting.input, {setting.tokens, 3, 2 * size}), 2,
                      {{&call.up, size}, {&call.gate, size}});
  problem.constant(call.gate_bias, synthetic::gaussian(setting.side, {size}, problem.random));
  problem.output(call.out, setting.output, {setting.tokens, 3, size});
  expect_rows(problem, "out", call.out, reference::evaluate(call), setting.input);
}

// A damaged file shows only if no cap or limit turns its NaN into a number.
void build_with_nan(Problem& problem, const Setting& setting, ActivationKind kind) {
  auto& call = problem.start<GatedActivation>();
  call.activation.kind = kind;
  for (const auto& [view, damaged_token] : {std::pair{&call.gate, 0}, {&call.up, 1}}) {
    const HostTensor rows = make_rows(problem, setting, Type::f32, {setting.tokens, setting.columns});
    std::memset(rows.view().row(damaged_token), 0xFF, sizeof(float));
    problem.input(*view, rows);
  }
  problem.output(call.out, setting.output, {setting.tokens, setting.columns});
  expect_rows(problem, "out", call.out, reference::evaluate(call), Type::f32);
}

Mode random_mode(synthetic::Random& random, ActivationKind kind) {
  const auto coin = [&] { return random.below(2) == 0; };
  return {kind,
          static_cast<Packing>(random.below(3)),
          coin() ? Target::own : static_cast<Target>(random.below(3)),
          coin(),
          coin(),
          coin()};
}

}  // namespace

void add_gated_activation_cases(Cases& cases) {
  constexpr std::array kinds{ActivationKind::swiglu, ActivationKind::situ, ActivationKind::swiglu_clamped,
                             ActivationKind::geglu,  ActivationKind::glu,  ActivationKind::bilinear};
  synthetic::Random random(23);
  size_t index = 0;
  for (const Setting& setting : row_settings()) {
    if (setting.ids == Ids::outside) continue;
    if (setting.has_plain_range() && setting.property != Property::batches) {
      add(cases, setting, random_mode(random, turn(kinds, ++index)));
    } else {
      for (const ActivationKind kind : kinds) add(cases, setting, {kind});
    }
  }
  for (const ActivationKind kind : kinds) {
    for (const Packing packing : {Packing::apart, Packing::gate_first, Packing::up_first}) {
      for (const bool more : {false, true}) {
        add(cases, {.label = "modes", .tokens = 4, .columns = 1000},
            {kind, packing, Target::own, more, more, more});
      }
    }
    add_row_case(cases, GatedActivation::name, {.label = "nan", .tokens = 3, .columns = 40, .small = true},
                 names_of(kind).at(static_cast<size_t>(kind)),
                 [kind](Problem& problem, const Setting& same) { build_with_nan(problem, same, kind); });
    // A CPU has a loop of its own for rows of one 16-bit type.
    for (const Type type : {Type::f16, Type::bf16}) {
      for (const bool more : {false, true}) {
        add(cases, {.label = "one-type", .tokens = 4, .columns = 1000, .input = type, .output = type},
            {kind, Packing::gate_first, more ? Target::gate : Target::own, more, more, more});
      }
    }
  }
  for (const Layout layout : strided_layouts) {
    const Type type = turn(float_types, ++index);
    add_row_case(cases, GatedActivation::name,
                 {.label = "heads",
                  .tokens = 5,
                  .columns = 100,
                  .input = type,
                  .output = type,
                  .layout = layout,
                  .small = type == Type::f32},
                 join_text("swiglu,layout", static_cast<int>(layout)), build_heads);
  }
  for (int draw = 0; draw < 32; ++draw) {
    const Setting setting = random_row_setting(random, draw);
    add(cases, setting, random_mode(random, turn(kinds, draw)));
  }
}

}  // namespace gatefuse::conformance
