#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

// A mode is a set of the optional arguments.
using Mode = uint32_t;
enum : Mode {
  y = 1,
  out = 2,
  weight = 4,
  rows = 8,
  gate = 16,
  scale = 32,
  shift = 64,
  bias = 128,
  layer_scale = 256,
  in_place = 512,
  constants = 1024,  // eps and out_scale
  centered = 2048,
};
constexpr std::array mode_names{"y",     "out",  "weight",      "rows",     "gate",      "scale",
                                "shift", "bias", "layer_scale", "in-place", "constants", "centered"};

constexpr Mode diffusion = y | out | weight | rows | gate | scale | shift;
constexpr Mode vision = y | out | weight | bias | layer_scale | constants;
constexpr int64_t table_rows = 3;

// The three tables are views into one array of six, as a model has them.
void add_tables(Problem& problem, ResidualNorm& call, const Setting& setting, Mode mode) {
  const HostTensor values =
      synthetic::gaussian(setting.side, {table_rows, 6, setting.columns}, problem.random, 0.3F);
  // Products beyond F16's range, where x can hold them.
  if (setting.input != Type::f16 && setting.input_deviation > 1) {
    synthetic::fill_gaussian(values.view().select(1, 2), problem.random, setting.input_deviation);
  }
  const size_t array = problem.array({.content = values, .read = true});
  const auto add = [&](Tensor& table, int64_t index) {
    problem.view(table, array, [index](const Tensor& six) { return six.select(1, index); });
  };
  if (mode & shift) add(call.shift, 0);
  if (mode & scale) add(call.scale, 5);
  if (mode & gate) add(call.gate, 2);
  if (mode & rows) problem.input(call.rows, make_indices(problem, setting, table_rows, {setting.tokens}));
}

void build(Problem& problem, const Setting& setting, Mode mode) {
  auto& call = problem.start<ResidualNorm>();
  const std::initializer_list<int64_t> shape{setting.tokens, setting.columns};
  problem.view(call.x, add_main_array(problem, setting,
                                      {.content = make_rows(problem, setting, setting.input, shape),
                                       .per_token = true,
                                       .read = true,
                                       .written = (mode & y) != 0}));
  if (mode & y) problem.input(call.y, make_rows(problem, setting, setting.output, shape));
  if (mode & out && mode & in_place) {
    problem.in_place(call.out, mode & y ? call.y : call.x);
  } else if (mode & out) {
    problem.output(call.out, setting.output, shape);
  }
  const auto add_vector = [&](Tensor& vector, float mean) {
    problem.constant(vector,
                     synthetic::gaussian(setting.side, {setting.columns}, problem.random, 0.2F, mean));
  };
  if (mode & weight) add_vector(call.weight, 1);
  if (mode & bias) add_vector(call.bias, mode & centered ? 30 : 0);
  if (mode & layer_scale) add_vector(call.layer_scale, 0.1F);
  add_tables(problem, call, setting, mode);
  call.centered = (mode & centered) != 0;
  if (mode & constants) {
    call.eps = 0.03F;
    call.out_scale = -0.37F;
  }
  const reference::NormedRows expected = reference::evaluate(call);
  if (mode & y) expect_rows(problem, "x", call.x, expected.x, setting.input);
  if (mode & out) expect_rows(problem, "out", call.out, expected.out, setting.input);
}

void add(Cases& cases, const Setting& setting, Mode mode) {
  std::string name;
  for (size_t bit = 0; bit < mode_names.size(); ++bit) {
    if (mode >> bit & 1) name += join_text(name.empty() ? "" : "+", mode_names.at(bit));
  }
  add_row_case(cases, ResidualNorm::name, setting, name,
               [mode](Problem& problem, const Setting& same) { build(problem, same, mode); });
}

void build_fused(Problem& problem, const Setting& setting, bool has_other, bool has_scales) {
  auto& call = problem.start<ResidualNorm>();
  ResidualNorm::Fusion& fusion = call.fusion;
  const std::initializer_list<int64_t> shape{setting.tokens, setting.columns};
  problem.view(call.x, add_main_array(problem, setting,
                                      {.content = make_rows(problem, setting, setting.input, shape),
                                       .per_token = true,
                                       .read = true,
                                       .written = true}));
  const auto add_vector = [&](Tensor& vector, int64_t size, float mean) {
    problem.constant(vector, synthetic::gaussian(setting.side, {size}, problem.random, 0.1F, mean));
  };
  problem.input(call.y, make_rows(problem, setting, setting.output, shape));
  add_vector(fusion.y_weight, setting.columns, 1);
  if (has_other) {
    problem.input(fusion.other, make_rows(problem, setting, setting.input, shape));
    add_vector(fusion.other_weight, setting.columns, 0.5F);
    add_vector(fusion.sum_weight, setting.columns, -1);
  }
  if (has_scales) {
    call.eps = 0.03F;
    fusion.y_scale = -0.37F;
    add_vector(fusion.x_scale, 1, 0.5F);
  }
  expect_rows(problem, "x", call.x, reference::evaluate(call).x, setting.input);
}

void add_fused(Cases& cases, const Setting& setting, bool has_other, bool has_scales) {
  add_row_case(
      cases, ResidualNorm::name, setting,
      join_text("y_weight", has_other ? "+other" : "", has_scales ? "+scales" : ""),
      [=](Problem& problem, const Setting& same) { build_fused(problem, same, has_other, has_scales); });
}

}  // namespace

void add_residual_norm_cases(Cases& cases) {
  for (const Setting& setting : row_settings()) {
    add(cases, setting, diffusion);
    add(cases, setting, setting.ids == Ids::outside ? y | out | rows | shift : vision);
    add(cases, setting, (setting.tokens % 2 == 0 ? diffusion : vision) | centered);
    if (setting.label != "columns") continue;
    for (const Mode mode : std::array<Mode, 4>{y, y | out | in_place, out | weight | in_place,
                                               out | shift | in_place | centered})
      add(cases, setting, mode);
  }
  for (const Mode update : std::array<Mode, 7>{0, y, y | gate, y | bias, y | layer_scale, y | bias | gate,
                                               y | bias | layer_scale | gate}) {
    for (const Mode norm :
         std::array<Mode, 6>{0, out, out | weight, out | scale, out | shift, out | weight | scale | shift}) {
      if ((update | norm) == 0) continue;
      add(cases, {.label = "modes", .tokens = 4}, update | norm);
      add(cases, {.label = "modes", .tokens = 9, .ids = Ids::outside}, update | norm | rows);
    }
  }
  size_t fused = 0;
  for (const Setting& setting : row_settings()) {
    if (setting.ids == Ids::outside) continue;
    add_fused(cases, setting, fused % 2 == 0, fused % 3 != 0);
    ++fused;
  }
  // A CPU has loops of their own for rows of one 16-bit type.
  for (const Type type : {Type::f16, Type::bf16}) {
    for (const Mode mode : {diffusion, vision})
      add(cases, {.label = "one-type", .tokens = 3, .columns = 12292, .input = type, .output = type}, mode);
  }
  synthetic::Random random(21);
  for (int index = 0; index < 40; ++index) {
    const Setting setting = random_row_setting(random, index);
    const auto mode = static_cast<Mode>(random.below(2 * constants));
    add(cases, setting, mode & y ? mode : mode | out);
  }
}

}  // namespace gatefuse::conformance
