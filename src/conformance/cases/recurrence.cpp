// The cases of causal_conv and gated_delta, which share their sequences.
#include <cstring>
#include <numeric>

#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

// Of the heads of q, k and v. The last two need one size for all.
enum class Packing { apart, panel, gaps };

struct Mode {
  std::vector<int32_t> counts;  // of each sequence's tokens
  int64_t leading = 0;          // tokens before the first sequence
  bool outside = false;         // some slots lie outside the state, and one start goes back
  bool lengths = true;          // with which every third sequence is fresh, over a state of NaN
  int64_t width = 4;
  int64_t key_heads = 2;
  int64_t heads = 4;
  int64_t key_size = 32;
  int64_t value_size = 48;
  bool variant = true;  // SiLU, or tiled heads
  float decay = 0.1F;
  float deviation = 1;  // of the states, and of q, k and v
  bool batch_invariant = false;
  bool counters = true;
  Packing packing = Packing::apart;
  int32_t dilation = 1;
  bool logistic_gate = false;
  bool token_slots = false;  // every other sequence's last token names its own slot, or none

  int64_t tokens() const { return std::accumulate(counts.begin(), counts.end(), leading); }
  int64_t slot_count() const { return std::ssize(counts) + 1 + (token_slots ? tokens() : 0); }
  int32_t slot(int32_t index) const { return static_cast<int32_t>(slot_count() - 1 - index); }
  bool is_fresh(int32_t index) const { return lengths && index % 3 == 1 && counts[index] != 0 && !outside; }
};

HostTensor list_of(const std::vector<int32_t>& entries) {
  return HostTensor::copy_of(Tensor::dense(entries.data(), Type::i32, {std::ssize(entries)}));
}

void add_state(Problem& problem, const Mode& mode, Tensor& state, std::initializer_list<int64_t> shape) {
  const HostTensor content = synthetic::gaussian(Type::f32, shape, problem.random, mode.deviation);
  for (int32_t index = 0; index < std::ssize(mode.counts); ++index) {
    const Tensor own = content.view().select(0, mode.slot(index));
    if (mode.is_fresh(index)) std::memset(own.data, 0xFF, own.bytes());
  }
  problem.view(state, problem.array({.content = content, .read = true, .written = true}));
}

void add_sequences(Problem& problem, const Mode& mode, Sequences& sequences) {
  std::vector<int32_t> starts;
  std::vector<int32_t> slots;
  std::vector<int32_t> lengths;
  auto start = static_cast<int32_t>(mode.leading);
  for (const int32_t count : mode.counts) {
    const auto index = static_cast<int32_t>(starts.size());
    const int32_t slot = mode.slot(index);
    starts.push_back(mode.outside && index == 3 ? -5 : start);
    slots.push_back(mode.outside && index < 2 ? turn(std::array{-1, slot + 2}, index) : slot);
    lengths.push_back(mode.is_fresh(index) ? count : count + 1);
    start += count;
  }
  problem.constant(sequences.starts, list_of(starts));
  problem.constant(sequences.slots, list_of(slots));
  if (mode.lengths) problem.constant(sequences.lengths, list_of(lengths));
  if (!mode.token_slots) return;
  std::vector<int32_t> token_slots(mode.tokens());
  std::iota(token_slots.begin(), token_slots.end(), 0);
  for (int32_t index = 0; index < std::ssize(mode.counts); index += 2) {
    if (mode.counts[index] != 0)
      token_slots[starts[index] + mode.counts[index] - 1] = index % 4 == 0 ? mode.slot(index) : -1;
  }
  problem.input(sequences.token_slots, list_of(token_slots));
}

template <class Call>
void expect_result(Problem& problem, const Call& call, Type input) {
  const reference::Advanced expected = reference::evaluate(call);
  expect_rows(problem, "out", call.out, expected.out, input);
  expect_rows(problem, "state", call.state, expected.state, Type::f32);
  if constexpr (requires { call.fusion; }) {
    if (call.is_fused()) problem.expect("past", call.fusion.past, expected.past, {});
  }
}

void build_convolution(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<CausalConv>();
  call.silu = mode.variant;
  call.dilation = mode.dilation;
  const int64_t channels = setting.columns;
  problem.input(call.x, synthetic::gaussian(setting.input, {mode.tokens(), channels}, problem.random));
  problem.constant(call.weight, synthetic::gaussian(setting.side, {channels, mode.width}, problem.random));
  add_sequences(problem, mode, call.sequences);
  add_state(problem, mode, call.state, {mode.slot_count(), call.kept(), channels});
  problem.output(call.out, setting.output, {mode.tokens(), channels});
  expect_result(problem, call, setting.input);
}

void add_fusion(Problem& problem, const Setting& setting, const Mode& mode, GatedDelta& call) {
  GatedDelta::Fusion& fusion = call.fusion;
  synthetic::Random& random = problem.random;
  fusion.logistic_gate = mode.logistic_gate;
  problem.constant(fusion.convolution,
                   synthetic::gaussian(setting.side, {call.channels(), mode.width}, random, 0.5F));
  add_state(problem, mode, fusion.past, {mode.slot_count(), mode.width - 1, call.channels()});
  problem.constant(fusion.norm_weight, synthetic::gaussian(setting.side, {mode.value_size}, random));
  const int64_t gap = mode.packing == Packing::gaps ? 16 : 0;
  problem.input_parts(
      synthetic::gaussian(Type::f32, {mode.tokens(), mode.heads, mode.value_size + gap}, random), 2,
      {{&fusion.gate, mode.value_size}});
  if (!mode.counters) return;
  const HostTensor zeros(Type::i32, {std::ssize(mode.counts) * mode.key_heads});
  problem.view(fusion.counters, problem.array({.content = zeros, .read = true, .written = true}));
  expect_bits(problem, "counters", fusion.counters, zeros);
}

void build_delta(Problem& problem, const Setting& setting, const Mode& mode, bool fused) {
  auto& call = problem.start<GatedDelta>();
  call.tiled_heads = mode.variant;
  call.batch_invariant = mode.batch_invariant;
  if (!mode.variant) call.eps = 0.5F;
  const int64_t tokens = mode.tokens();
  const auto draw = [&](Type type, std::initializer_list<int64_t> shape, float deviation = 1,
                        float mean = 0) {
    return synthetic::gaussian(type, shape, problem.random, deviation, mean);
  };
  if (mode.packing == Packing::apart) {
    problem.input_parts(draw(setting.input, {tokens, 2 * mode.key_heads, mode.key_size}, mode.deviation), 1,
                        {{&call.q, mode.key_heads}, {&call.k, mode.key_heads}});
    problem.input(call.v, draw(setting.input, {tokens, mode.heads, mode.value_size}, mode.deviation));
  } else {
    const int64_t size = mode.key_size;
    const int64_t step = mode.packing == Packing::gaps ? size + 16 : size;
    const size_t panel =
        problem.array({.content = draw(setting.input, {tokens, 2 * mode.key_heads + mode.heads, step}),
                       .per_token = true,
                       .read = true});
    const auto look = [&](Tensor& view, int64_t first, int64_t count) {
      problem.view(view, panel,
                   [=](const Tensor& whole) { return whole.slice(1, first, count).slice(2, 0, size); });
    };
    look(call.q, 0, mode.key_heads);
    look(call.k, mode.key_heads, mode.key_heads);
    look(call.v, 2 * mode.key_heads, mode.heads);
  }
  problem.input_parts(
      draw(fused ? Type::f32 : setting.side, {tokens, 2 * mode.heads}, setting.input_deviation), 1,
      {{&call.decay, mode.heads}, {&call.strength, mode.heads}});
  problem.constant(call.decay_bias, draw(setting.side, {mode.heads}));
  problem.constant(call.decay_scale, draw(setting.side, {mode.heads}, 0.2F * mode.decay, -mode.decay));
  add_sequences(problem, mode, call.sequences);
  add_state(problem, mode, call.state, {mode.slot_count(), mode.heads, mode.key_size, mode.value_size});
  if (fused) add_fusion(problem, setting, mode, call);
  problem.output(call.out, setting.output, {tokens, mode.heads, mode.value_size});
  // The promise is broken, so any values may come. The trial still sees a write outside the arguments.
  if (fused && mode.counters && mode.outside) return;
  expect_result(problem, call, setting.input);
}

void add(Cases& cases, const Setting& setting, const Mode& mode) {
  const std::string name =
      join_text("/", setting.label, "-", setting.input, "-", setting.output, "-T", mode.tokens());
  add_named_case(cases, join_text(CausalConv::name, name, "-W", mode.width, "-C", setting.columns), setting,
                 [mode](Problem& problem, const Setting& same) { build_convolution(problem, same, mode); });
  add_named_case(cases, join_text(GatedDelta::name, name, "-", mode.key_size, "x", mode.value_size), setting,
                 [mode](Problem& problem, const Setting& same) { build_delta(problem, same, mode, false); });
}

void add_fused(Cases& cases, const Setting& setting, const Mode& mode) {
  add_named_case(cases,
                 join_text(GatedDelta::name, "/fused-", setting.label, "-T", mode.tokens(), "-W", mode.width,
                           "-", mode.key_size, "x", mode.value_size),
                 setting,
                 [mode](Problem& problem, const Setting& same) { build_delta(problem, same, mode, true); });
}

void add_fused_cases(Cases& cases) {
  // A GPU takes a few tokens in turn, and more in chunks.
  for (const std::vector<int32_t>& counts : {std::vector{1, 2, 0, 5, 1}, {1, 2, 0, 31, 32, 33, 100}}) {
    add_fused(cases, {.label = "mixed", .small = true}, {counts});
    add_fused(cases, {.label = "no-lengths"}, {.counts = counts, .lengths = false, .variant = false});
    add_fused(cases, {.label = "saturated-gates", .input_deviation = 60}, {counts});
    for (const bool counters : {false, true}) {
      add_fused(cases,
                {.label = join_text("logistic-gate", counters ? "" : "-no-counters"), .small = counters},
                {.counts = counts, .counters = counters, .logistic_gate = true});
    }
    add_fused(cases, {.label = "quick-decay"}, {.counts = counts, .decay = 8});
    add_fused(cases, {.label = "range-large"}, {.counts = counts, .deviation = 1e7F});
    add_fused(cases, {.label = "range-small"}, {.counts = counts, .deviation = 1e-6F});
    add_fused(cases, {.label = "large-groups"}, {.counts = counts, .key_heads = 1, .heads = 19});
    add_fused(cases, {.label = "qwen3.5", .small = true},
              {.counts = counts, .heads = 6, .key_size = 128, .value_size = 128});
    add_fused(cases, {.label = "largest", .small = true},
              {.counts = counts, .width = 8, .key_heads = 1, .heads = 1, .key_size = 256, .value_size = 256});
    add_fused(cases, {.label = "batch-invariant", .small = true},
              {.counts = counts, .batch_invariant = true});
    add_fused(cases, {.label = "batch-invariant-padded", .layout = Layout::padded},
              {.counts = counts, .batch_invariant = true});
    add_fused(cases, {.label = "replay", .property = Property::replay}, {{counts.back()}});
  }
  const std::vector<int32_t> mixed{1, 2, 0, 17, 3, 40};
  add_fused(cases, {.label = "no-counters", .small = true},
            {.counts = mixed, .leading = 3, .outside = true, .counters = false});
  add_fused(cases, {.label = "threads", .property = Property::threads}, {mixed});
  add_fused(cases, {.label = "no-tokens"}, {{0, 0}});
  // Only the last start goes back, so no two sequences race for a token.
  for (const std::vector<int32_t>& counts : {std::vector{1, 2, 3, 1}, {40, 2, 70, 33}})
    add_fused(cases, {.label = "broken-promise", .small = true},
              {.counts = counts, .leading = 3, .outside = true});
  for (const bool counters : {false, true}) {
    for (const auto& [label, packing] : {std::pair{"panel", Packing::panel}, {"gaps", Packing::gaps}}) {
      add_fused(cases, {.label = join_text(label, counters ? "" : "-no-counters"), .small = true},
                {.counts = mixed, .value_size = 32, .counters = counters, .packing = packing});
    }
  }
  add_fused(cases, {.label = "decoding"}, {std::vector<int32_t>(300, 1)});
  add_fused(cases, {.label = "long"},
            {.counts = {2100, 333}, .key_heads = 1, .heads = 1, .key_size = 128, .decay = 1e-4F});

  synthetic::Random random(31);
  for (int index = 0; index < 16; ++index) {
    const auto count = [&] { return static_cast<int32_t>(1 + random.below(index % 2 == 0 ? 5 : 80)); };
    const int64_t key_heads = 1 + random.below(3);
    add_fused(cases,
              {.label = join_text("random-", index),
               .side = turn(float_types, index),
               .layout = index % 4 < 2 ? Layout::padded : Layout::dense},
              {.counts = {count(), count(), count()},
               .width = index < 10 ? 2 + index % 3 : 2 + index % 7,
               .key_heads = key_heads,
               .heads = key_heads * (1 + random.below(3)),
               .key_size = 16 * (1 + random.below(10)),
               .value_size = 16 * (1 + random.below(10)),
               .variant = index % 5 < 3});
  }
}

void add_token_slot_cases(Cases& cases) {
  const Mode mode{.counts = {4, 3, 1, 0, 19}, .token_slots = true};
  add(cases, {.label = "token-slots", .columns = 300, .small = true}, mode);
  add(cases, {.label = "token-slots-replay", .property = Property::replay}, mode);
  add(cases, {.label = "token-slots-long", .columns = 40},
      {.counts = {150, 2}, .width = 8, .key_heads = 1, .heads = 1, .token_slots = true});
  add_named_case(
      cases, join_text(CausalConv::name, "/token-slots-dilated"), {.columns = 45, .small = true},
      [](Problem& problem, const Setting& same) {
        build_convolution(problem, same, {.counts = {4, 12, 1}, .dilation = 3, .token_slots = true});
      });
  add_fused(cases, {.label = "token-slots", .small = true}, mode);
  add_fused(cases, {.label = "token-slots-qwen3.5"},
            {.counts = {4, 2}, .heads = 6, .key_size = 128, .value_size = 128, .token_slots = true});
  // A GPU spreads one sequence's few tokens over several blocks.
  for (const int32_t tokens : {1, 2, 4, 5, 8}) {
    add_fused(cases, {.label = "token-slots-round", .small = tokens == 5},
              {.counts = {tokens}, .variant = tokens != 2, .token_slots = true});
  }
  for (const int64_t heads : {32, 48}) {
    add_fused(cases, {.label = join_text("token-slots-round-H", heads)},
              {.counts = {4},
               .key_heads = 16,
               .heads = heads,
               .key_size = 128,
               .value_size = 128,
               .token_slots = true});
  }
  add_fused(cases, {.label = "token-slots-unusual"},
            {.counts = {4, 2}, .width = 5, .key_size = 144, .token_slots = true});
}

}  // namespace

void add_recurrence_cases(Cases& cases) {
  const std::vector<int32_t> mixed{1, 2, 0, 17, 3, 40};
  add(cases, {.label = "mixed", .columns = 300, .small = true}, {mixed});
  add(cases, {.label = "outside", .small = true}, {.counts = mixed, .leading = 3, .outside = true});
  add(cases, {.label = "no-lengths"}, {.counts = mixed, .lengths = false, .variant = false});
  add(cases, {.label = "no-tokens"}, {{0, 0}});
  add(cases, {.label = "no-sequences"}, {.leading = 2});
  add(cases, {.label = "decoding"}, {std::vector<int32_t>(70, 1)});
  add(cases, {.label = "long", .columns = 65}, {.counts = {700, 333}, .key_heads = 1, .heads = 1});
  add(cases, {.label = "saturated-gates", .input_deviation = 60}, {mixed});
  add(cases, {.label = "qwen3.5", .columns = 8192},
      {.counts = {1, 9}, .key_heads = 4, .heads = 8, .key_size = 128, .value_size = 128});
  add(cases, {.label = "largest", .columns = 1, .small = true},
      {.counts = {3, 18}, .width = 8, .key_heads = 1, .heads = 1, .key_size = 256, .value_size = 256});
  add(cases, {.label = "threads", .columns = 1000, .property = Property::threads}, {mixed});
  add(cases, {.label = "replay", .property = Property::replay}, {mixed});
  for (const Mode& mode : {Mode{.counts = {1, 2, 0, 8, 9, 10, 300}, .dilation = 3},
                           Mode{.counts = mixed, .leading = 3, .outside = true, .width = 2, .dilation = 2},
                           Mode{.counts = {5, 900, 449}, .width = 8, .dilation = largest_dilation}}) {
    add_named_case(cases, join_text(CausalConv::name, "/dilated-", mode.dilation),
                   {.columns = 45, .small = mode.dilation == 3},
                   [mode](Problem& problem, const Setting& same) { build_convolution(problem, same, mode); });
  }

  synthetic::Random random(29);
  for (int index = 0; index < 16; ++index) {
    const auto count = [&] { return static_cast<int32_t>(random.below(20)); };
    const int64_t key_heads = 1 + random.below(3);
    add(cases,
        {.label = join_text("random-", index),
         .columns = 1 + random.below(600),
         .input = turn(float_types, index),
         .output = turn(float_types, index / 3),
         .side = turn(float_types, index / 2),
         .layout = turn(strided_layouts, index)},
        {.counts = {count(), count(), count()},
         .width = 2 + index % 7,
         .key_heads = key_heads,
         .heads = key_heads * (1 + random.below(3)),
         .key_size = 16 * (1 + random.below(10)),
         .value_size = 16 * (1 + random.below(6)),
         .variant = index % 5 < 3});
  }
  add_fused_cases(cases);
  add_token_slot_cases(cases);
}

}  // namespace gatefuse::conformance
