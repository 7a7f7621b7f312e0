#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

void build(Problem& problem, const Setting& setting) {
  auto& call = problem.start<GatherRows>();
  add_weights(problem, call.weight, setting, setting.format, {setting.rows, setting.columns}, 1);
  const HostTensor ids = make_ids(problem, {.tokens = setting.tokens,
                                            .experts = setting.rows,
                                            .top_k = 1,
                                            .ids = setting.ids,
                                            .id_type = setting.id_type});
  problem.input(call.ids, HostTensor::copy_of(Tensor::dense(ids.data(), setting.id_type, {setting.tokens})));
  problem.output(call.out, setting.output, {setting.tokens, setting.columns});
  problem.expect("out", call.out, reference::evaluate(call),
                 {setting.output == Type::f32 ? single_tolerance : general_tolerance});
}

void add(Cases& cases, const Setting& setting) {
  add_named_case(
      cases,
      join_text(GatherRows::name, "/", setting.label, "/", setting.format, "/", setting.output, "/T",
                setting.tokens, ",N", setting.rows, ",K", setting.columns, ",", setting.id_type),
      setting, build);
}

}  // namespace

void add_gather_rows_cases(Cases& cases) {
  size_t index = 0;
  for (const Type format : formats::decodable_types) {
    const int64_t block = type_info(format).block_values;
    for (const Type output : float_types) {
      for (const Type id_type : {Type::i32, Type::i64}) {
        add(cases, {.label = "formats",
                    .tokens = 23,
                    .rows = 11,
                    .columns = block == 1 ? 301 : 3 * block,
                    .ids = Ids::outside,
                    .format = format,
                    .output = output,
                    .id_type = id_type,
                    .layout = id_type == Type::i32 ? Layout::dense : turn(strided_layouts, ++index),
                    .small = output == Type::f16});
      }
    }
  }
  for (const int64_t tokens : {0, 1, 70001}) {
    add(cases, {.label = "tokens", .tokens = tokens, .columns = 32, .format = Type::q8_0});
  }
  add(cases, {.label = "no-rows", .tokens = 3, .rows = 0, .ids = Ids::repeated});
  add(cases, {.label = "rows-4GiB", .tokens = 9, .rows = 2, .layout = Layout::distant});
  add(cases, {.label = "threads", .tokens = 300, .property = Property::threads});
  add(cases, {.label = "replay", .tokens = 9, .property = Property::replay});
}

}  // namespace gatefuse::conformance
