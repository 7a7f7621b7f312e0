#include <cstring>

#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

enum class Mode { norm, in_place, added, gated, overwritten, affinity };
constexpr std::array mode_names{"norm", "in-place", "added", "gated", "overwritten", "affinity"};

void build(Problem& problem, const Setting& setting, Mode mode, int64_t streams) {
  auto& call = problem.start<StreamNorm>();
  const int64_t tokens = setting.tokens;
  const int64_t hidden = setting.columns;
  const bool has_y = mode >= Mode::added;
  call.overwrite = mode >= Mode::overwritten;
  call.y_scale = mode == Mode::gated ? 2 : 1;
  call.out_scale = mode == Mode::added ? 1 : 0.25F;
  call.eps = 1e-3F;
  const HostTensor x = make_rows(problem, setting, Type::f32, {tokens, streams, hidden});
  if (call.overwrite && x.bytes() != 0) std::memset(x.data(), 0xFF, x.bytes());
  problem.view(call.x, add_main_array(problem, setting,
                                      {.content = x, .per_token = true, .read = true, .written = has_y}));
  problem.constant(call.weight, synthetic::gaussian(setting.side, {streams, hidden}, problem.random));
  if (has_y) problem.input(call.y, make_rows(problem, setting, setting.input, {tokens, hidden}));
  if (mode == Mode::gated)
    problem.input(call.gate, synthetic::gaussian(setting.side, {tokens, streams}, problem.random, 3));
  if (mode == Mode::affinity) {
    problem.input(call.query, synthetic::gaussian(setting.output, {tokens, streams, hidden}, problem.random));
    const HostTensor key = synthetic::gaussian(setting.input, {tokens, streams, hidden}, problem.random);
    if (setting.label == "nan") std::memset(key.data(), 0xFF, sizeof(float));
    problem.input(call.key, key);
    problem.in_place(call.out, call.query);
  } else if (mode == Mode::in_place) {
    problem.in_place(call.out, call.x);
  } else {
    problem.output(call.out, setting.output, {tokens, streams, hidden});
  }
  const reference::NormedRows expected = reference::evaluate(call);
  if (has_y) expect_rows(problem, "x", call.x, expected.x, Type::f32);
  expect_rows(problem, "out", call.out, expected.out, Type::f32);
}

void add(Cases& cases, const Setting& setting, size_t mode, int64_t streams) {
  add_row_case(
      cases, StreamNorm::name, setting, join_text(mode_names.at(mode), ",S", streams),
      [=](Problem& problem, const Setting& same) { build(problem, same, static_cast<Mode>(mode), streams); });
}

}  // namespace

void add_stream_norm_cases(Cases& cases) {
  size_t index = 0;
  for (const Setting& setting : row_settings()) {
    ++index;
    add(cases, setting, index % mode_names.size(),
        setting.tokens * setting.columns > 100000 ? 1 : 1 + index % 5);
  }
  for (size_t mode = 0; mode < mode_names.size(); ++mode) {
    add(cases, {.label = "qwen4exp", .tokens = 2, .columns = 2560, .small = true}, mode, 4);
    add(cases, {.label = "long-rows", .tokens = 2, .columns = 9001}, mode, 2);
  }
  add(cases, {.label = "nan", .tokens = 2, .small = true}, static_cast<size_t>(Mode::affinity), 2);
}

}  // namespace gatefuse::conformance
