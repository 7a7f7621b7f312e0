#include "conformance/cases/rows.h"

#include <cstring>
#include <utility>

namespace gatefuse::conformance {

std::vector<Setting> row_settings() {
  std::vector<Setting> settings;
  size_t index = 0;
  for (const Type input : float_types) {
    for (const Type output : float_types) {
      for (const Type side : float_types) {
        settings.push_back({.label = "types",
                            .tokens = 5,
                            .columns = 520,
                            .input = input,
                            .output = output,
                            .side = side,
                            .id_type = ++index % 2 == 0 ? Type::i32 : Type::i64,
                            .small = index % 7 == 0});
      }
    }
    for (const Layout layout : strided_layouts) {
      for (const int64_t columns : {264, 301}) {
        settings.push_back({.label = "layouts",
                            .tokens = 7,
                            .columns = columns,
                            .input = input,
                            .output = input,
                            .side = turn(float_types, ++index),
                            .layout = layout,
                            .small = input == Type::f16});
      }
    }
    settings.push_back({.label = "outside",
                        .tokens = 23,
                        .ids = Ids::outside,
                        .input = input,
                        .output = input,
                        .id_type = input == Type::f32 ? Type::i64 : Type::i32,
                        .small = true});
    settings.push_back({.label = "range-large",
                        .tokens = 9,
                        .input = input,
                        .output = Type::f16,
                        .side = input,
                        .input_deviation = 9000});
    settings.push_back({.label = "range-small", .tokens = 9, .input = input, .input_deviation = 3e-4F});
  }
  for (const int64_t columns : {0, 1, 3, 4, 31, 32, 33, 384, 388, 5376, 8192, 8196, 12288, 12292, 40001}) {
    settings.push_back({.label = "columns",
                        .tokens = 3,
                        .columns = columns,
                        .input = turn(float_types, ++index),
                        .small = columns == 3 || columns == 12292});
  }
  for (const int64_t tokens : {0, 1, 70001})
    settings.push_back({.label = "tokens", .tokens = tokens, .columns = 8});
  settings.push_back({.label = "rows-4GiB", .tokens = 2, .layout = Layout::distant});
  for (const auto& [label, property] : property_labels) {
    settings.push_back(
        {.label = label, .tokens = 210, .columns = 300, .layout = Layout::odd, .property = property});
  }
  // A GPU takes another form of its kernels for the whole than for the parts.
  settings.push_back({.label = "batches", .tokens = 210, .columns = 2560, .property = Property::batches});
  return settings;
}

Setting random_row_setting(synthetic::Random& random, int index) {
  const auto type = [&] { return turn(float_types, random.below(3)); };
  return {.label = join_text("random-", index),
          .tokens = 1 + random.below(20),
          .columns = random.below(2) == 0 ? 1 + random.below(1500) : 8 + 8 * random.below(200),
          .ids = random.below(4) == 0 ? Ids::outside : Ids::uniform,
          .input = type(),
          .output = type(),
          .side = type(),
          .id_type = random.below(2) == 0 ? Type::i32 : Type::i64,
          .layout = random.below(3) == 0 ? Layout::dense : turn(strided_layouts, random.below(4))};
}

void add_row_case(Cases& cases, const char* operation, const Setting& setting, const std::string& mode,
                  Builder build) {
  add_named_case(cases,
                 join_text(operation, "/", setting.label, "/", mode, "/", setting.input, "-", setting.output,
                           "/T", setting.tokens, ",H", setting.columns, ",tables-", setting.side),
                 setting, std::move(build));
}

HostTensor make_rows(Problem& problem, const Setting& setting, Type type,
                     std::initializer_list<int64_t> shape) {
  return synthetic::gaussian(type, shape, problem.random, setting.input_deviation);
}

size_t add_main_array(Problem& problem, const Setting& setting, Array array) {
  const Layout others = std::exchange(problem.layout, setting.layout);
  const size_t index = problem.array(std::move(array));
  problem.layout = others;
  return index;
}

HostTensor make_indices(Problem& problem, const Setting& setting, int64_t count,
                        std::initializer_list<int64_t> shape) {
  const HostTensor indices(setting.id_type, shape);
  const int64_t total = indices.view().rows() * indices.view().columns();
  const HostTensor drawn = make_ids(
      problem,
      {.tokens = total, .experts = count, .top_k = 1, .ids = setting.ids, .id_type = setting.id_type});
  return HostTensor::copy_of(Tensor::dense(drawn.data(), setting.id_type, shape));
}

void expect_rows(Problem& problem, const char* name, const Tensor& output, const Matrix& expected,
                 Type input) {
  const bool single = input == Type::f32 && output.type == Type::f32;
  problem.expect(name, output, expected, {single ? single_tolerance : general_tolerance});
  std::vector<std::pair<int64_t, int64_t>> missing;
  for (int64_t row = 0; row < expected.rows(); ++row) {
    for (int64_t i = 0; i < expected.columns(); ++i) {
      if (std::isnan(expected[row][i].value)) missing.emplace_back(row, i);
    }
  }
  if (missing.empty()) return;
  problem.expect([&problem, name, &output, missing](const Outputs& outputs) {
    const Matrix got = reference::load(problem.result(outputs, output));
    for (const auto& [row, i] : missing) {
      if (std::isnan(got[row][i].value)) continue;
      return failure(
          join_text(name, ": row ", row, ", column ", i, ": expected NaN, got ", got[row][i].value));
    }
    return Verdict{};
  });
}

void expect_bits(Problem& problem, const char* name, const Tensor& output, const HostTensor& expected) {
  problem.expect([&problem, name, &output, expected](const Outputs& outputs) {
    const Tensor got = problem.result(outputs, output);
    for (int64_t row = 0; !got.empty() && row < got.rows(); ++row) {
      if (std::memcmp(got.row(row), expected.view().row(row), got.row_bytes()) == 0) continue;
      return failure(join_text(name, ": row ", row, " of ", got, " has other bits than expected"));
    }
    return Verdict{};
  });
}

}  // namespace gatefuse::conformance
