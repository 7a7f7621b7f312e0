#include <cmath>
#include <cstring>

#include "conformance/cases/setting.h"
#include "synthetic/weights.h"

namespace gatefuse::conformance {
namespace {

Linear& start(Problem& problem, const Setting& setting) {
  auto& call = problem.start<Linear>();
  add_activations(problem, call.x, setting);
  add_weights(problem, call.weight, setting, setting.format, {setting.rows, setting.columns},
              setting.weight_deviation);
  add_bias(problem, call.bias, setting, {setting.rows});
  add_scales(problem, call.weight_scale, setting, 1);
  call.arithmetic = setting.arithmetic;
  return call;
}

void finish(Problem& problem, const Linear& call) {
  problem.expect("out", call.out, reference::evaluate(call), {matmul_tolerance(call.arithmetic.precision)});
}

void build(Problem& problem, const Setting& setting) {
  Linear& call = start(problem, setting);
  problem.output(call.out, setting.output, {setting.tokens, setting.rows});
  finish(problem, call);
}

// A damaged file shows only if no clamp or rounding turns its NaN into a number.
void build_with_nan(Problem& problem, const Setting& setting) {
  constexpr int64_t damaged_row = 3;
  auto& call = problem.start<Linear>();
  add_activations(problem, call.x, setting);
  const HostTensor weight =
      synthetic::weights(setting.format, {setting.rows, setting.columns}, problem.random, 0.05F);
  std::memset(weight.view().row(damaged_row), 0xFF, type_info(setting.format).block_bytes);
  problem.constant(call.weight, weight);
  problem.output(call.out, setting.output, {setting.tokens, setting.rows});
  call.arithmetic = setting.arithmetic;
  problem.expect([&problem, &call](const Outputs& outputs) {
    const Matrix got = reference::load(problem.result(outputs, call.out));
    for (int64_t token = 0; token < got.rows(); ++token) {
      if (const double value = got[token][damaged_row].value; !std::isnan(value))
        return failure(join_text("out: row ", token, ": expected NaN, got ", value));
    }
    return Verdict{};
  });
}

std::vector<Setting> nan_settings() {
  std::vector<Setting> settings;
  for (const Type format : formats::decodable_types) {
    if (format == Type::mxfp4 || format == Type::nvfp4) continue;  // they have no NaN
    for (const Precision precision : precisions) {
      for (const int64_t tokens : {1, 5, 70})
        settings.push_back({.label = "nan", .tokens = tokens, .format = format, .arithmetic = {precision}});
    }
  }
  return settings;
}

// MXFP4 rows from far below f16's range to above it, so that each needs a factor of its own. Some begin with
// zeros whose scale is 1, which says nothing about the row.
void build_with_uneven_rows(Problem& problem, const Setting& setting) {
  constexpr std::array exponents{102, 115, 127, 138, 160};
  const int block_bytes = type_info(Type::mxfp4).block_bytes;
  auto& call = problem.start<Linear>();
  add_activations(problem, call.x, setting);
  const HostTensor weight =
      synthetic::weights(Type::mxfp4, {setting.rows, setting.columns}, problem.random, 1);
  for (int64_t row = 0; row < setting.rows; ++row) {
    auto* bytes = reinterpret_cast<uint8_t*>(weight.view().row(row));
    const int exponent = exponents[problem.random.below(exponents.size())];
    for (int64_t start = 0; start < weight.view().row_bytes(); start += block_bytes)
      bytes[start] = static_cast<uint8_t>(exponent + problem.random.below(2));
    if (row % 3 != 0) continue;
    std::memset(bytes, 0, block_bytes);
    bytes[0] = 127;
  }
  problem.constant(call.weight, weight);
  problem.output(call.out, setting.output, {setting.tokens, setting.rows});
  call.arithmetic = setting.arithmetic;
  finish(problem, call);
}

std::vector<Setting> uneven_row_settings() {
  std::vector<Setting> settings;
  for (const Precision precision : precisions) {
    for (const int64_t tokens : {1, 5, 20, 70})
      settings.push_back({.label = "uneven-rows",
                          .tokens = tokens,
                          .rows = 300,
                          .format = Type::mxfp4,
                          .arithmetic = {precision}});
  }
  return settings;
}

void add_fused(Cases& cases, const Setting& setting, const std::string& suffix, Builder build_fused) {
  add_case(cases, Linear::name, Uses::matrix, setting, std::move(build_fused), suffix);
}

// With more projections of these formats and rows, and usually a norm.
void add_normed(Cases& cases, const Setting& setting, const std::vector<std::pair<Type, int64_t>>& others,
                bool norm = true) {
  std::string suffix = norm ? ",norm" : ",";
  for (const auto& [format, rows] : others) suffix += join_text("+", format, "-", rows);
  add_fused(cases, setting, suffix, [others, norm](Problem& problem, const Setting& same) {
    Linear& call = start(problem, same);
    call.fusion = {.eps = 0.5F, .settled = true};
    if (norm)
      problem.constant(call.fusion.norm_weight,
                       synthetic::gaussian(same.side, {same.columns}, problem.random, 0.2F, 1));
    int64_t all_rows = same.rows;
    for (size_t i = 0; i < others.size(); ++i) {
      const auto& [format, rows] = others[i];
      add_weights(problem, call.fusion.others.at(i).weight, same, format, {rows, same.columns}, 0);
      add_bias(problem, call.fusion.others.at(i).bias, same, {rows});
      add_scales(problem, call.fusion.others.at(i).scale, same, 1);
      all_rows += rows;
    }
    problem.output(call.out, same.output, {same.tokens, all_rows});
    finish(problem, call);
  });
}

void add_with_residual(Cases& cases, const Setting& setting, float scale) {
  const std::string suffix = join_text(",residual-", scale, setting.in_place ? ",in-place" : "");
  add_fused(cases, setting, suffix, [scale](Problem& problem, const Setting& same) {
    Linear& call = start(problem, same);
    call.fusion = {.scale = scale, .settled = true};
    problem.input(call.fusion.residual,
                  synthetic::gaussian(same.output, {same.tokens, same.rows}, problem.random, 0.1F));
    if (same.in_place) {
      problem.in_place(call.out, call.fusion.residual);
    } else {
      problem.output(call.out, same.output, {same.tokens, same.rows});
    }
    finish(problem, call);
  });
}

// Beside a norm and a second projection, or else beside a residual.
void add_adapted(Cases& cases, const Setting& setting, int64_t rank, bool norm) {
  add_fused(cases, setting, join_text(",rank-", rank, norm ? ",norm" : ",residual"),
            [=](Problem& problem, const Setting& same) {
              Linear& call = start(problem, same);
              Linear::Fusion& fusion = call.fusion;
              fusion = {.eps = 0.5F, .scale = 0.25F, .settled = same.tokens != 3};
              const int64_t rows = norm ? same.rows + 24 : same.rows;
              if (norm) {
                problem.constant(fusion.norm_weight,
                                 synthetic::gaussian(same.side, {same.columns}, problem.random, 0.2F, 1));
                add_weights(problem, fusion.others[0].weight, same, Type::q8_0, {24, same.columns}, 0);
                problem.output(call.out, same.output, {same.tokens, rows});
              } else {
                problem.input(fusion.residual,
                              synthetic::gaussian(same.output, {same.tokens, rows}, problem.random, 0.1F));
                problem.in_place(call.out, fusion.residual);
              }
              add_weights(problem, fusion.adapter.down, same, Type::f16, {rank, same.columns}, 0);
              add_weights(problem, fusion.adapter.up, same, Type::f16, {rows, rank}, 0);
              finish(problem, call);
            });
}

void add_adapter_cases(Cases& cases) {
  for (const int64_t tokens : {1, 3, 70}) {
    for (const auto& [rank, rows, columns] :
         {std::array<int64_t, 3>{8, 300, 96}, {48, 2100, 512}, {128, 260, 4096}, {16, 256, 14336}}) {
      for (const bool norm : {false, true}) {
        add_adapted(cases,
                    {.label = "adapter",
                     .tokens = tokens,
                     .rows = rows,
                     .columns = columns,
                     .format = Type::q8_0,
                     .arithmetic = {Precision::exact},
                     .small = rank == 8},
                    rank, norm);
      }
    }
  }
}

void add_fused_cases(Cases& cases) {
  for (const int64_t tokens : {1, 3, 8, 11, 70}) {
    const auto setting = [&](Type format, int64_t rows, int64_t columns) {
      return Setting{.label = "fused",
                     .tokens = tokens,
                     .rows = rows,
                     .columns = columns,
                     .format = format,
                     .arithmetic = {Precision::exact},
                     .bias = columns != 2048,
                     .scaled = columns == 9472 || (columns == 512 && format != Type::f16),
                     .in_place = columns != 4352,
                     .small = columns == 512};
    };
    add_normed(cases, setting(Type::q8_0, 1200, 2048), {{Type::f32, 64}});
    add_normed(cases, setting(Type::q5_k, 203, 4352),
               {{Type::bf16, 141}, {Type::q4_k, 96}, {Type::q6_k, 24}});
    add_normed(cases, setting(Type::f16, 30, 512), {{Type::q4_0, 300}, {Type::f32, 300}});
    add_normed(cases, setting(Type::f32, 7, 512), {{Type::mxfp4, 304}});
    add_normed(cases, setting(Type::q6_k, 304, 9472), {});
    add_normed(cases, setting(Type::q5_k, 1500, 5120),
               {{Type::q4_k, 700}, {Type::q8_0, 24}, {Type::q8_0, 23}});
    add_normed(cases, setting(Type::q8_0, 200, 2880), {{Type::mxfp4, 72}, {Type::f16, 9}});
    add_normed(cases, setting(Type::q4_k, 40, 512), {{Type::q8_0, 24}}, false);
    for (const int64_t columns : {256, 512, 2048, 3328, 4352, 9472})
      add_with_residual(cases, setting(Type::q6_k, 304, columns), columns == 512 ? 0.25F : 1);
  }
  // A block of the stream kernel has more sums of one tile than it can hold.
  add_normed(cases,
             {.label = "fused-sums", .tokens = 1000, .rows = 170, .columns = 4096, .format = Type::q8_0}, {});
  // A GPU may multiply long rows of any formats in one launch.
  for (const Type format : formats::decodable_types) {
    if (is_quantized(format))
      add_normed(cases,
                 {.label = "fused-formats", .tokens = 4, .rows = 80, .columns = 5120, .format = format},
                 {{Type::q8_0, 24}});
  }
  for (const auto& [label, property] : {std::pair{"fused-threads", Property::threads},
                                        {"fused-batches", Property::batches},
                                        {"fused-replay", Property::replay}}) {
    add_normed(cases,
               {.label = label,
                .tokens = 70,
                .rows = 68,
                .arithmetic = {.batch_invariant = property == Property::batches},
                .property = property},
               {{Type::q8_0, 24}});
  }
  add_with_residual(
      cases, {.label = "fused-threads", .tokens = 3, .rows = 1000, .property = Property::threads}, 0.25F);
  add_with_residual(cases,
                    {.label = "fused",
                     .tokens = 610,
                     .rows = 68,
                     .arithmetic = {.batch_invariant = true},
                     .in_place = true,
                     .property = Property::batches},
                    1);
}

// A few dozen tokens, for which a GPU cuts the projections of one input into equal shares of rows and
// columns.
void add_share_cases(Cases& cases) {
  constexpr std::array formats{Type::q4_k, Type::q5_k, Type::q6_k, Type::q8_0};
  size_t index = 0;
  for (const int64_t tokens : {9, 17, 33, 64}) {
    for (const int64_t columns : {512, 1024}) {
      ++index;
      add_normed(cases,
                 {.label = "shares",
                  .tokens = tokens,
                  .rows = 200,
                  .columns = columns,
                  .format = turn(formats, index),
                  .arithmetic = {Precision::exact},
                  .input = turn(float_types, index),
                  .output = turn(float_types, index / 2),
                  .bias = index % 2 == 0,
                  .scaled = index % 3 == 0,
                  .uneven_tokens = index % 4 == 1,
                  .small = columns == 512},
                 {{turn(formats, index + 1), 12}, {turn(formats, index + 2), 36}, {Type::q4_k, 7}});
    }
  }
  // More units of work than a GPU has multiprocessors, so that shares end inside rows and cross panels.
  add_with_residual(cases,
                    {.label = "shares",
                     .tokens = 33,
                     .rows = 580,
                     .columns = 8960,
                     .arithmetic = {Precision::exact},
                     .in_place = true},
                    0.25F);
}

// So many tokens that a GPU may first decode the weights into its workspace.
void add_prompt_cases(Cases& cases) {
  constexpr int64_t tokens = 2060;
  std::vector<Setting> settings{
      {.label = "prompt",
       .tokens = tokens,
       .rows = 264,
       .format = Type::q6_k,
       .output = Type::f16,
       .small = true},
      {.label = "prompt", .tokens = 1030, .rows = 4100, .columns = 32, .format = Type::q8_0},
      {.label = "prompt",
       .tokens = tokens,
       .rows = 260,
       .format = Type::q6_k,
       .arithmetic = {.batch_invariant = true},
       .property = Property::batches}};
  for (const Type format : formats::decodable_types) {
    const size_t index = settings.size();
    settings.push_back({.label = "prompt-formats",
                        .tokens = tokens,
                        .rows = 259,
                        .columns = round_up<int64_t>(160, type_info(format).block_values),
                        .format = format,
                        .arithmetic = {turn(precisions, index)},
                        .input = turn(float_types, index),
                        .output = turn(float_types, index / 3),
                        .layout = index % 3 == 0 ? turn(strided_layouts, index) : Layout::dense,
                        .bias = index % 4 == 1,
                        .scaled = index % 5 == 0});
  }
  add_cases(cases, Linear::name, Uses::matrix, {settings}, build);
  const Setting fused{.label = "prompt", .tokens = tokens, .rows = 520, .columns = 768, .in_place = true};
  add_normed(cases, fused, {{Type::f32, 16}, {Type::q6_k, 260}, {Type::q8_0, 24}});
  add_with_residual(cases, fused, 0.25F);
}

// Enough rows for a GPU to give each block several strips, and long ones, which it cuts into parts.
std::vector<Setting> large_settings() {
  std::vector<Setting> settings;
  for (const Type format : formats::decodable_types) {
    const int64_t columns = 2880 % type_info(format).block_values == 0 ? 2880 : 3328;
    for (const auto& [tokens, rows] : {std::pair{1, 3000}, {4, 3000}, {32, 296}})
      settings.push_back({.label = "large",
                          .tokens = tokens,
                          .rows = rows,
                          .columns = columns,
                          .format = format,
                          .arithmetic = {Precision::exact},
                          .bias = true});
  }
  settings.push_back({.label = "large", .tokens = 140, .rows = 130, .columns = 5376});
  return settings;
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
      {.label = "many-tiles", .tokens = 5, .rows = 70001},
      {.label = "many-tiles", .tokens = 20, .rows = 70001, .columns = 64, .format = Type::q8_0},
      {.label = "many-tiles", .tokens = 70001, .rows = 17, .columns = 32, .format = Type::q5_0},
  };
  add_cases(cases, Linear::name, Uses::matrix, {matmul_settings(0), all_types(), large_settings(), own},
            build);
  add_cases(cases, Linear::name, Uses::matrix, {nan_settings()}, build_with_nan);
  add_cases(cases, Linear::name, Uses::matrix, {uneven_row_settings()}, build_with_uneven_rows);
  add_fused_cases(cases);
  add_share_cases(cases);
  add_prompt_cases(cases);
  add_adapter_cases(cases);
}

}  // namespace gatefuse::conformance
