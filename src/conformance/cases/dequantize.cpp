#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

// The setting's count of experts stands for the number of axes before the last.
void build(Problem& problem, const Setting& setting) {
  auto& call = problem.start<Dequantize>();
  const auto add = [&](std::initializer_list<int64_t> shape) {
    add_weights(problem, call.weight, setting, setting.format, shape, setting.weight_deviation);
    problem.output(call.out, setting.output, shape);
  };
  if (setting.experts == 0) add({setting.columns});
  if (setting.experts == 1) add({setting.rows, setting.columns});
  if (setting.experts == 2) add({2, setting.rows, setting.columns});
  if (setting.experts > 2) add({setting.experts, 2, setting.rows, setting.columns});
  problem.expect("out", call.out, reference::evaluate(call),
                 {setting.output == Type::f32 ? decode_tolerance : general_tolerance});
}

void add(Cases& cases, const Setting& setting) {
  const std::string name =
      join_text(Dequantize::name, "/", setting.label, "/", setting.format, "/", setting.output, "/axes",
                setting.experts + 1, ",N", setting.rows, ",K", setting.columns);
  add_named_case(cases, name, setting, build);
}

}  // namespace

void add_dequantize_cases(Cases& cases) {
  size_t index = 0;
  for (const Type format : formats::decodable_types) {
    const int64_t block = type_info(format).block_values;
    const int64_t columns = block == 1 ? 301 : 9 * block;
    for (const Type output : float_types) {
      add(cases, {.label = "formats",
                  .rows = 17,
                  .columns = columns,
                  .experts = static_cast<int64_t>(++index % 4),
                  .format = format,
                  .output = output,
                  .small = true});
    }
    for (const Layout layout : strided_layouts) {
      add(cases, {.label = "layouts",
                  .rows = 5,
                  .columns = 3 * block,
                  .experts = 2,
                  .format = format,
                  .output = turn(float_types, ++index),
                  .layout = layout});
    }
    add(cases, {.label = "range-tiny", .rows = 9, .experts = 1, .format = format, .weight_deviation = 1e-4F});
    // Every scale and minimum is subnormal in f16. Blocks of 256 have multipliers, which make them smaller.
    add(cases, {.label = "range-subnormal-scales",
                .rows = 9,
                .experts = 1,
                .format = format,
                .weight_deviation = block > 32 ? 1e-4F : 1e-5F});
    add(cases, {.label = "range-large", .rows = 9, .experts = 1, .format = format, .weight_deviation = 6e3F});
  }
  add(cases, {.label = "range-subnormal", .experts = 1, .format = Type::mxfp4, .weight_deviation = 2e-38F});
  add(cases, {.label = "rows", .rows = 0, .experts = 1, .small = true});
  add(cases, {.label = "rows", .rows = 70001, .columns = 32, .experts = 1, .format = Type::q8_0});
  add(cases, {.label = "threads", .experts = 3, .property = Property::threads});
  add(cases, {.label = "bank-4GiB", .rows = 3, .experts = 2, .layout = Layout::distant});
}

}  // namespace gatefuse::conformance
