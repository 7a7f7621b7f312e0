// The cases of causal_conv and gated_delta, which share their sequences.
#include <cstring>
#include <numeric>

#include "conformance/cases/rows.h"

namespace gatefuse::conformance {
namespace {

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

  int64_t tokens() const { return std::accumulate(counts.begin(), counts.end(), leading); }
  int64_t slot_count() const { return std::ssize(counts) + 1; }
};

HostTensor list_of(const std::vector<int32_t>& entries) {
  return HostTensor::copy_of(Tensor::dense(entries.data(), Type::i32, {std::ssize(entries)}));
}

void add_sequences(Problem& problem, const Mode& mode, Sequences& sequences, Tensor& state,
                   std::initializer_list<int64_t> state_shape) {
  const HostTensor content = synthetic::gaussian(Type::f32, state_shape, problem.random);
  std::vector<int32_t> starts;
  std::vector<int32_t> slots;
  std::vector<int32_t> lengths;
  auto start = static_cast<int32_t>(mode.leading);
  for (const int32_t count : mode.counts) {
    const auto index = static_cast<int32_t>(starts.size());
    const auto slot = static_cast<int32_t>(mode.slot_count() - 1 - index);
    const bool fresh = mode.lengths && index % 3 == 1 && count != 0 && !mode.outside;
    const Tensor own = content.view().select(0, slot);
    if (fresh) std::memset(own.data, 0xFF, own.bytes());
    starts.push_back(mode.outside && index == 3 ? -5 : start);
    slots.push_back(mode.outside && index < 2 ? turn(std::array{-1, slot + 2}, index) : slot);
    lengths.push_back(fresh ? count : count + 1);
    start += count;
  }
  problem.constant(sequences.starts, list_of(starts));
  problem.constant(sequences.slots, list_of(slots));
  if (mode.lengths) problem.constant(sequences.lengths, list_of(lengths));
  problem.view(state, problem.array({.content = content, .read = true, .written = true}));
}

template <class Call>
void expect_result(Problem& problem, const Call& call, Type input) {
  const reference::Advanced expected = reference::evaluate(call);
  expect_rows(problem, "out", call.out, expected.out, input);
  expect_rows(problem, "state", call.state, expected.state, Type::f32);
}

void build_convolution(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<CausalConv>();
  call.silu = mode.variant;
  const int64_t channels = setting.columns;
  problem.input(call.x, synthetic::gaussian(setting.input, {mode.tokens(), channels}, problem.random));
  problem.constant(call.weight, synthetic::gaussian(setting.side, {channels, mode.width}, problem.random));
  add_sequences(problem, mode, call.sequences, call.state, {mode.slot_count(), mode.width - 1, channels});
  problem.output(call.out, setting.output, {mode.tokens(), channels});
  expect_result(problem, call, setting.input);
}

void build_delta(Problem& problem, const Setting& setting, const Mode& mode) {
  auto& call = problem.start<GatedDelta>();
  call.tiled_heads = mode.variant;
  if (!mode.variant) call.eps = 0.5F;
  const int64_t tokens = mode.tokens();
  const auto draw = [&](Type type, std::initializer_list<int64_t> shape, float deviation = 1,
                        float mean = 0) {
    return synthetic::gaussian(type, shape, problem.random, deviation, mean);
  };
  problem.input_parts(draw(setting.input, {tokens, 2 * mode.key_heads, mode.key_size}), 1,
                      {{&call.q, mode.key_heads}, {&call.k, mode.key_heads}});
  problem.input(call.v, draw(setting.input, {tokens, mode.heads, mode.value_size}));
  problem.input_parts(draw(setting.side, {tokens, 2 * mode.heads}, setting.input_deviation), 1,
                      {{&call.decay, mode.heads}, {&call.strength, mode.heads}});
  problem.constant(call.decay_bias, draw(setting.side, {mode.heads}));
  problem.constant(call.decay_scale, draw(setting.side, {mode.heads}, 0.02F, -0.1F));
  add_sequences(problem, mode, call.sequences, call.state,
                {mode.slot_count(), mode.heads, mode.key_size, mode.value_size});
  problem.output(call.out, setting.output, {tokens, mode.heads, mode.value_size});
  expect_result(problem, call, setting.input);
}

void add(Cases& cases, const Setting& setting, const Mode& mode) {
  const std::string name =
      join_text("/", setting.label, "-", setting.input, "-", setting.output, "-T", mode.tokens());
  add_named_case(cases, join_text(CausalConv::name, name, "-W", mode.width, "-C", setting.columns), setting,
                 [mode](Problem& problem, const Setting& same) { build_convolution(problem, same, mode); });
  add_named_case(cases, join_text(GatedDelta::name, name, "-", mode.key_size, "x", mode.value_size), setting,
                 [mode](Problem& problem, const Setting& same) { build_delta(problem, same, mode); });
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
}

}  // namespace gatefuse::conformance
