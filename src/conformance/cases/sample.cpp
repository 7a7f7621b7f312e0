#include "conformance/cases/sample_judge.h"
#include "conformance/cases/setting.h"
#include "ops/sample_rules.h"

namespace gatefuse::conformance {
namespace {

enum class Logits { flat, wide, peaked, rising, ties, huge, not_finite };

constexpr std::pair<const char*, Logits> kinds[] = {
    {"flat", Logits::flat},
    {"wide", Logits::wide},
    {"peaked", Logits::peaked},
    {"rising", Logits::rising},
    {"ties", Logits::ties},
    {"huge", Logits::huge},
    {"not-finite", Logits::not_finite},
};

struct Shape {
  int64_t rows;
  int64_t vocabulary;
  Logits logits = Logits::wide;
  bool settings = true;
  bool tables = true;
  bool counts = true;  // among the tables
  int top = 20;        // -1 for no log-probabilities at all
  Layout layout = Layout::dense;
  bool out_of_range = false;
  bool drafts = false;
};

float pick(synthetic::Random& random, std::initializer_list<float> choices) {
  return choices.begin()[random.below(std::ssize(choices))];
}

template <class Value, class Make>
HostTensor filled(Type type, std::initializer_list<int64_t> shape, const Make& make) {
  HostTensor tensor(type, shape);
  for (size_t i = 0; i < tensor.bytes() / sizeof(Value); ++i)
    tensor.data<Value>()[i] = static_cast<Value>(make(static_cast<int64_t>(i)));
  return tensor;
}

float draw_logit(synthetic::Random& random, const Shape& shape, int64_t row, int64_t token) {
  const float gaussian = random.gaussian();
  const bool rare = random.below(shape.vocabulary) < 6;
  switch (shape.logits) {
    case Logits::flat:
      return 0.02F * gaussian + static_cast<float>(row % 3 - 1) * 9;
    case Logits::peaked:
      return rare ? 18 + gaussian : 2 * gaussian;
    case Logits::rising:
      return static_cast<float>(token) / 64 - 5;
    case Logits::ties:
      // Both zeros, and in some rows nothing else.
      return std::copysign(static_cast<float>(rare ? row % 2 : random.below(1 + row % 3)), gaussian);
    case Logits::huge:
      return rare ? -1e36F : gaussian * (row % 2 == 0 ? 1e30F : 300);
    case Logits::not_finite:
      // Rows with one NaN, with one +inf, of -inf, and of mostly -inf.
      if (row % 6 >= 2) return row % 6 == 2 || !rare ? -INFINITY : gaussian;
      if (token != (shape.vocabulary - 1) / (1 + row / 6)) return gaussian;
      return row % 6 == 0 ? NAN : INFINITY;
    default:
      return 3 * gaussian;
  }
}

// High temperatures make the last token that a cut keeps as likely as any, so that a wrong cut shows.
void add_settings(Problem& problem, Sample& call, const Shape& shape) {
  synthetic::Random& random = problem.random;
  const auto floats = [&](Tensor& argument, std::initializer_list<float> choices, float too_high) {
    problem.input(argument, filled<float>(Type::f32, {shape.rows}, [&](int64_t) {
                    return shape.out_of_range && random.below(3) == 0 ? pick(random, {NAN, -1, 0, too_high})
                                                                      : pick(random, choices);
                  }));
  };
  floats(call.temperatures, {0, 1e-30F, 0.3F, 0.7F, 1, 1, 2, 50, 50, 3e38F}, INFINITY);
  floats(call.top_p, {1, 1, 1, 1e-9F, 0.02F, 0.5F, 0.8F, 0.95F, 0.999F}, 1.5F);
  floats(call.min_p, {0, 0, 0, 0, 0, 1e-6F, 0.05F, 0.5F, 1}, 1.5F);
  const auto size = static_cast<float>(shape.vocabulary);
  problem.input(call.top_k, filled<int32_t>(Type::i32, {shape.rows}, [&](int64_t) {
                  return pick(random, {0, 0, 0, 0, -3, 1, 2, 3, 5, 40, 700, size / 3, size - 1, size, 2e9F});
                }));
  problem.input(call.seeds, filled<int64_t>(Type::i64, {shape.rows}, [&](int64_t) { return random.bits(); }));
  problem.input(call.positions,
                filled<int32_t>(Type::i32, {shape.rows}, [&](int64_t) { return random.below(100000); }));
}

void add_tables(Problem& problem, Sample& call, const Shape& shape) {
  synthetic::Random& random = problem.random;
  const int64_t size = shape.vocabulary;
  // The last row of the bias and of the mask allows nothing, or spoils a logit.
  constexpr int64_t entries = 4;
  const auto some_entries = [&] {
    return filled<int32_t>(Type::i32, {shape.rows}, [&](int64_t) {
      return pick(random, {-1, -1, -1, -1, -9, entries, 0, 0, 0, 1, 1, 2, 2, 3});
    });
  };
  problem.constant(
      call.bias, filled<float>(Type::f32, {entries, size}, [&](int64_t i) {
        if (i / size == entries - 1) return shape.out_of_range && i % size == 0 ? NAN : -INFINITY;
        return random.below(i < size ? 3 : 200) == 0 ? pick(random, {-INFINITY, -2, 0.5F, 4}) : 0;
      }));
  problem.input(call.bias_rows, some_entries());
  const int64_t words = divide_up(size, 32);
  problem.constant(call.mask, filled<uint32_t>(Type::i32, {entries, words}, [&](int64_t i) -> uint64_t {
                     if (i / words == entries - 1) return 0;
                     return i < words && random.below(words) > 2 ? 0 : random.bits();
                   }));
  problem.input(call.mask_rows, some_entries());
}

void add_counts(Problem& problem, Sample& call, const Shape& shape) {
  synthetic::Random& random = problem.random;
  const int64_t size = shape.vocabulary;
  const HostTensor counts = filled<int32_t>(
      Type::i32, {shape.rows, size}, [&](int64_t) { return random.below(3) == 0 ? random.below(8) : 0; });
  problem.view(call.counts, problem.array({.content = counts, .read = true, .written = true}));
  problem.input(call.count_rows, filled<int32_t>(Type::i32, {shape.rows}, [&](int64_t row) {
                  return random.below(2) == 0 ? shape.rows - 1 - row : row % 2 == 0 ? -1 : shape.rows;
                }));
  // Powers of two keep ties exact.
  const float odd = shape.logits == Logits::ties ? 2 : 1.3F;
  problem.input(call.penalties, filled<float>(Type::f32, {shape.rows, 3}, [&](int64_t i) {
                  if (shape.out_of_range && random.below(2) == 0) return pick(random, {NAN, INFINITY, 0, -1});
                  return i % 3 == 0 ? pick(random, {1, 0.5F, odd}) : pick(random, {0, -0.25F, odd});
                }));
}

void add_drafts(Problem& problem, Sample& call, const Shape& shape) {
  const auto some = [&](int64_t least, int64_t end) {
    return filled<int32_t>(Type::i32, {shape.rows},
                           [&](int64_t) { return least + problem.random.below(end - least); });
  };
  problem.input(call.drafts, some(-1, shape.vocabulary + 1));
  problem.input(call.depths, some(-1, 40));
}

void build(Problem& problem, const Shape& shape) {
  auto& call = problem.start<Sample>();
  problem.layout = shape.layout;
  problem.input(call.logits, filled<float>(Type::f32, {shape.rows, shape.vocabulary}, [&](int64_t i) {
                  return draw_logit(problem.random, shape, i / shape.vocabulary, i % shape.vocabulary);
                }));
  problem.output(call.tokens, Type::i32, {shape.rows});
  if (shape.settings) add_settings(problem, call, shape);
  if (shape.tables) add_tables(problem, call, shape);
  if (shape.tables && shape.counts) add_counts(problem, call, shape);
  if (shape.drafts) add_drafts(problem, call, shape);
  if (shape.top >= 0) problem.output(call.log_probabilities, Type::f32, {shape.rows});
  if (shape.top > 0) {
    const int64_t top = std::min<int64_t>(shape.top, shape.vocabulary);
    problem.output(call.top_tokens, Type::i32, {shape.rows, top});
    problem.output(call.top_log_probabilities, Type::f32, {shape.rows, top});
  }
  expect_samples(problem, call);
}

void add(Cases& cases, const std::string& label, const Shape& shape, bool small = false,
         Property property = Property::none) {
  cases.push_back({join_text(Sample::name, "/", label, "/R", shape.rows, ",V", shape.vocabulary),
                   [=](Problem& problem) { build(problem, shape); }, property, small});
}

}  // namespace

void add_sample_cases(Cases& cases) {
  for (const auto& [label, logits] : kinds) {
    add(cases, label, {.rows = 120, .vocabulary = 13, .logits = logits}, true);
    add(cases, label, {.rows = 60, .vocabulary = 2500, .logits = logits, .top = most_top_tokens});
    add(cases, join_text(label, ",no-tables"),
        {.rows = 24, .vocabulary = 11000, .logits = logits, .tables = false, .top = 5});
  }
  // A GPU may spread a row further when there are few.
  for (int turn = 0; turn < 12; ++turn) {
    add(cases, join_text("few-rows-", turn),
        {.rows = 8,
         .vocabulary = 20000,
         .logits = kinds[turn % 6].second,
         .tables = turn % 4 == 0,
         .top = 3});
  }
  for (const int64_t vocabulary : {1, 2, 255, 256, 257})
    add(cases, "edges", {.rows = 20, .vocabulary = vocabulary});
  for (const Layout layout : strided_layouts) {
    add(cases, join_text("layouts/", static_cast<int>(layout)),
        {.rows = 9, .vocabulary = 601, .layout = layout}, true);
  }
  add(cases, "greedy",
      {.rows = 9, .vocabulary = 3000, .logits = Logits::ties, .settings = false, .tables = false, .top = -1},
      true);
  add(cases, "greedy,tables", {.rows = 20, .vocabulary = 3000, .settings = false, .top = 0});
  add(cases, "out-of-range", {.rows = 100, .vocabulary = 300, .top = -1, .out_of_range = true}, true);
  add(cases, "drafts", {.rows = 150, .vocabulary = 13, .drafts = true}, true);
  add(cases, "drafts",
      {.rows = 300, .vocabulary = 300, .logits = Logits::flat, .settings = false, .drafts = true});
  add(cases, "empty", {.rows = 0, .vocabulary = 300});
  add(cases, "flat", {.rows = 5, .vocabulary = 151936, .logits = Logits::flat});
  add(cases, "wide", {.rows = 3, .vocabulary = 262400});
  add(cases, "largest",
      {.rows = 1,
       .vocabulary = sampling::largest_vocabulary,
       .logits = Logits::rising,
       .tables = false,
       .top = most_top_tokens});
  for (const auto& [label, property] : property_labels) {
    // The others change what some rows draw, and with it the table of counts.
    const bool counts = property == Property::threads || property == Property::replay;
    add(cases, label, {.rows = 70, .vocabulary = 1500, .counts = counts}, false, property);
  }
}

}  // namespace gatefuse::conformance
