#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

enum class Packing { apart, panel, triples };  // three arrays, [Q | K | V], or [q k v] a head

struct Mode {
  int64_t size = 128;
  int64_t pairs = 48;  // -1 leaves the tables out
  int64_t heads = 6;
  int64_t kv_heads = 2;  // triples have as many as heads
  int64_t length = 0;    // if not 0, the setting's tokens are sequences of this length
  Packing packing = Packing::panel;
  bool norm = true;
  bool weights = true;
  bool biases = false;
  bool interleaved = false;
  bool one_table = false;  // cos and sin alternate in it
  int position_axes = 0;
};

constexpr Mode diffusion{};
constexpr Mode vision{.size = 64,
                      .pairs = 24,
                      .heads = 3,
                      .length = 2,
                      .packing = Packing::triples,
                      .weights = false,
                      .biases = true,
                      .one_table = true};
constexpr Mode decoder{.size = 64,
                       .pairs = 32,
                       .heads = 4,
                       .packing = Packing::apart,
                       .norm = false,
                       .interleaved = true,
                       .position_axes = 1};

void add_heads(Problem& problem, QkNormRope& call, const Setting& setting, const Mode& mode) {
  const auto add_array = [&](const Setting& own, Type type, int64_t heads, int64_t columns) {
    const HostTensor content = mode.length != 0
                                   ? make_rows(problem, own, type, {own.tokens, mode.length, heads, columns})
                                   : make_rows(problem, own, type, {own.tokens, heads, columns});
    return add_main_array(problem, own,
                          {.content = content, .per_token = true, .read = true, .written = true});
  };
  const auto look = [&](Tensor& view, size_t array, int from_last, int64_t first, int64_t count) {
    problem.view(view, array,
                 [=](const Tensor& whole) { return whole.slice(whole.rank - from_last, first, count); });
  };
  if (mode.packing == Packing::apart) {
    Setting nearby = setting;
    nearby.layout = problem.layout;
    problem.view(call.q, add_array(setting, setting.input, mode.heads, mode.size));
    problem.view(call.k, add_array(nearby, setting.output, mode.kv_heads, mode.size));
    problem.view(call.v, add_array(nearby, setting.input, mode.kv_heads, mode.size));
  } else if (mode.packing == Packing::panel) {
    const size_t panel = add_array(setting, setting.input, mode.heads + 2 * mode.kv_heads, mode.size);
    look(call.q, panel, 2, 0, mode.heads);
    look(call.k, panel, 2, mode.heads, mode.kv_heads);
    look(call.v, panel, 2, mode.heads + mode.kv_heads, mode.kv_heads);
  } else {
    const size_t panel = add_array(setting, setting.input, mode.heads, 3 * mode.size);
    look(call.q, panel, 1, 0, mode.size);
    look(call.k, panel, 1, mode.size, mode.size);
    look(call.v, panel, 1, 2 * mode.size, mode.size);
  }
}

void add_tables(Problem& problem, QkNormRope& call, const Setting& setting, const Mode& mode) {
  const bool batched = mode.length != 0;
  const int64_t tokens = batched ? mode.length : setting.tokens;
  const int64_t rows = mode.position_axes != 0 ? 50 : tokens;
  if (mode.position_axes == 2 && batched) {
    problem.input(call.positions, make_indices(problem, setting, rows, {setting.tokens, tokens}));
  } else if (mode.position_axes != 0) {
    problem.view(call.positions, problem.array({.content = make_indices(problem, setting, rows, {tokens}),
                                                .per_token = !batched,
                                                .read = true}));
  }
  const HostTensor both(Type::f32, {rows, mode.pairs, 2});
  for (int64_t i = 0; i < rows * mode.pairs; ++i) {
    const double angle = 7 * problem.random.uniform();
    both.data<float>()[2 * i] = static_cast<float>(std::cos(angle));
    both.data<float>()[2 * i + 1] = static_cast<float>(std::sin(angle));
  }
  const auto add_array = [&](const HostTensor& content) {
    return problem.array(
        {.content = content, .per_token = !batched && mode.position_axes == 0, .read = true});
  };
  const size_t shared = mode.one_table ? add_array(both) : 0;
  for (const int64_t index : {0, 1}) {
    Tensor& table = index == 0 ? call.cos : call.sin;
    const auto cut = [index](const Tensor& whole) { return whole.slice(2, index, 1); };
    if (mode.one_table) {
      problem.view(table, shared, cut);
    } else {
      const HostTensor own = HostTensor::copy_of(cut(both.view()));
      problem.view(table,
                   add_array(HostTensor::copy_of(Tensor::dense(own.data(), Type::f32, {rows, mode.pairs}))));
    }
  }
}

void build(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<QkNormRope>();
  add_heads(problem, call, setting, mode);
  if (mode.pairs >= 0) add_tables(problem, call, setting, mode);
  call.norm = mode.norm;
  call.interleaved = mode.interleaved;
  call.q_scale = 0.1275F;
  for (Tensor* weight : {&call.q_weight, &call.k_weight}) {
    if (mode.weights)
      problem.constant(*weight, synthetic::gaussian(setting.side, {mode.size}, problem.random, 0.2F, 1));
  }
  if (mode.biases) {
    call.bias_scale = 0.6F;
    call.eps = 0.02F;
    for (const auto& [bias, heads] :
         {std::pair{&call.q_bias, &call.q}, {&call.k_bias, &call.k}, {&call.v_bias, &call.v}}) {
      problem.constant(*bias, synthetic::gaussian(setting.side, {heads->shape[heads->rank - 2], mode.size},
                                                  problem.random));
    }
  }
  const auto [q, k, v] = reference::evaluate(call);
  expect_rows(problem, "q", call.q, q, call.q.type);
  expect_rows(problem, "k", call.k, k, call.k.type);
  if (mode.biases) return expect_rows(problem, "v", call.v, v, call.v.type);
  expect_bits(problem, "v", call.v, HostTensor::copy_of(call.v));
}

void add(Cases& cases, Setting setting, const Mode& mode) {
  constexpr std::array packings{"apart", "panel", "triples"};
  setting.columns = mode.size;
  const std::string name =
      join_text(packings.at(static_cast<size_t>(mode.packing)), ",heads", mode.heads, ":", mode.kv_heads,
                ",pairs", mode.pairs, mode.length != 0 ? join_text(",length", mode.length) : "",
                mode.norm ? ",norm" : "", mode.weights ? ",weights" : "", mode.biases ? ",biases" : "",
                mode.interleaved ? ",interleaved" : "", mode.one_table ? ",one-table" : "",
                mode.position_axes != 0 ? join_text(",positions", mode.position_axes) : "");
  add_row_case(cases, QkNormRope::name, setting, name,
               [mode](Problem& problem, const Setting& same) { build(problem, same, mode); });
}

Mode random_mode(synthetic::Random& random) {
  const auto coin = [&] { return random.below(2) == 0; };
  const int64_t step = coin() ? 1 : 4;
  const int64_t size = step == 1 ? 1 + random.below(200) : 8 + 8 * random.below(32);
  return {size,
          step * random.below(size / 2 / step + 1),
          1 + random.below(20),
          1 + random.below(5),
          random.below(3),
          static_cast<Packing>(random.below(3)),
          coin(),
          coin(),
          coin(),
          coin(),
          coin(),
          static_cast<int>(random.below(3))};
}

}  // namespace

void add_qk_norm_rope_cases(Cases& cases) {
  for (const Setting& setting : row_settings()) {
    if (setting.label == "columns") continue;
    for (Mode mode : {diffusion, vision, decoder}) {
      // The setting's row becomes a token's heads.
      if (setting.columns % 4 != 0) mode.size += 3;
      if (setting.columns > 1024) mode.heads = setting.columns / mode.size;
      if (setting.columns == 8)
        mode = {.size = 8, .pairs = 4, .heads = 1, .kv_heads = 1, .packing = mode.packing};
      if (setting.ids == Ids::outside) mode.position_axes = 2;
      add(cases, setting, mode);
    }
  }
  constexpr std::array<std::pair<int64_t, int64_t>, 16> shapes{{{0, 0},
                                                                {1, 0},
                                                                {2, 1},
                                                                {8, 4},
                                                                {24, 8},
                                                                {64, 0},
                                                                {64, -1},
                                                                {72, 36},
                                                                {80, 16},
                                                                {96, 21},
                                                                {128, 64},
                                                                {256, 32},
                                                                {256, 128},
                                                                {264, 64},
                                                                {1023, 511},
                                                                {largest_rotary_head, 512}}};
  for (const auto& [size, pairs] : shapes) {
    for (const bool interleaved : {false, true}) {
      add(cases, {.label = "sizes", .tokens = 3, .small = size == 80 || size == 96},
          {.size = size, .pairs = pairs, .heads = 35, .biases = interleaved, .interleaved = interleaved});
    }
  }
  add(cases, {.label = "no-keys", .tokens = 3}, {.kv_heads = 0});
  add(cases, {.label = "no-queries", .tokens = 3}, {.heads = 0});
  add(cases, {.label = "vision-tile", .input = Type::f16},
      {.size = 64, .pairs = 24, .heads = 2, .length = 1797, .packing = Packing::triples, .biases = true});
  synthetic::Random random(22);
  for (int index = 0; index < 60; ++index) {
    const Setting setting = random_row_setting(random, index);
    add(cases, setting, random_mode(random));
  }
}

}  // namespace gatefuse::conformance
