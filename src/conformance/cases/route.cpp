#include "base/half.h"
#include "conformance/cases/setting.h"

namespace gatefuse::conformance {
namespace {

enum class Logits {
  gaussian,
  last_wins,
  negative,   // sigmoid scores of all sizes below a half
  vanishing,  // sigmoid scores whose sum is below the floor of the normalization
  ties,       // few distinct values
  not_finite,
};

struct Rule {
  Routing routing;  // top_k comes from the Setting
  Logits logits = Logits::gaussian;
};

double draw_logit(synthetic::Random& random, Logits kind, int64_t token, bool last) {
  const double gaussian = 2 * random.gaussian();
  switch (kind) {
    case Logits::last_wins:
      return last ? 12 : gaussian;
    case Logits::negative:
      return -std::abs(gaussian) - 0.1;
    case Logits::vanishing:
      return gaussian - 20;
    case Logits::ties:
      return static_cast<double>(random.below(1 + token % 3));
    case Logits::not_finite:
      // Rows of NaN, of -inf, of mostly NaN, and with a few +inf.
      if (token % 4 == 3) return random.below(8) == 0 ? INFINITY : gaussian;
      if (token % 4 == 2 && random.below(12) == 0) return gaussian;
      return token % 4 == 1 ? -INFINITY : NAN;
    default:
      return gaussian;
  }
}

// Whether the ids stay when the scores change by a few roundings. Equal logits move together, so true ties
// stay.
bool is_decisive(const Matrix& logits, const Routing& routing) {
  constexpr int64_t moves = 24;
  Matrix moved(moves, logits.columns());
  for (int64_t i = 0; i < logits.columns(); ++i) {
    const double logit = logits[0][i].value;
    const uint64_t signs = synthetic::Random(bit_cast<uint64_t>(logit + 0.0)).bits();
    for (int64_t move = 0; move < moves; ++move) {
      moved[move][i].value = logit + (((signs >> move) & 1U) != 0 ? 1e-4 : -1e-4);
    }
  }
  const Matrix ids = reference::route(moved, routing).ids;
  for (int64_t move = 1; move < moves; ++move) {
    if (!std::ranges::equal(ids[move], ids[0], {}, &Number::value, &Number::value)) return false;
  }
  return true;
}

// Rows with a near tie are drawn again, so that exactly the reference's ids can be asked for.
HostTensor make_logits(Problem& problem, const Setting& setting, Logits kind, const Routing& routing) {
  HostTensor logits(setting.input, {setting.tokens, setting.experts});
  Matrix values(1, setting.experts);
  for (int64_t token = 0; token < setting.tokens; ++token) {
    const Tensor row = logits.view().select(0, token);
    do {
      for (int64_t i = 0; i < setting.experts; ++i) {
        values[0][i].value = draw_logit(problem.random, kind, token, i + 1 == setting.experts);
      }
      reference::store(values, row);
    } while (!is_decisive(reference::load(row), routing));
  }
  return logits;
}

void build(Problem& problem, const Setting& setting, const Rule& rule) {
  auto& call = problem.start<Route>();
  call.routing = rule.routing;
  call.routing.top_k = setting.top_k;
  if (setting.bias) {
    problem.constant(call.routing.bias, synthetic::gaussian(setting.side, {setting.experts}, problem.random,
                                                            0.3F, setting.bias_mean));
  }
  problem.input(call.logits, make_logits(problem, setting, rule.logits, call.routing));
  problem.output(call.ids, Type::i32, {setting.tokens, setting.top_k});
  problem.output(call.weights, Type::f32, {setting.tokens, setting.top_k});
  reference::Choice choice = reference::evaluate(call);
  problem.expect("ids", call.ids, std::move(choice.ids), {});
  problem.expect("weights", call.weights, std::move(choice.weights),
                 {setting.input == Type::f32 ? single_tolerance : general_tolerance});
}

void add(Cases& cases, const Setting& setting, const Rule& rule) {
  const Routing& routing = rule.routing;
  std::string name =
      join_text(Route::name, "/", setting.label, routing.score == Score::softmax ? "/softmax/" : "/sigmoid/",
                setting.input, "/T", setting.tokens, ",E", setting.experts, ",k", setting.top_k,
                routing.normalize ? ",normalized" : "", setting.bias ? ",bias" : "");
  if (routing.groups > 1) name += join_text(",groups-", routing.top_groups, "-of-", routing.groups);
  add_named_case(cases, name, setting,
                 [rule](Problem& problem, const Setting& same) { build(problem, same, rule); });
}

void add_random(Cases& cases) {
  synthetic::Random random(6);
  for (int index = 0; index < 32; ++index) {
    Routing routing{.normalize = index % 3 != 0, .score = static_cast<Score>(index % 2), .scale = 2.5F};
    routing.groups = static_cast<int>(1 + random.below(index % 4 < 2 ? 16 : 1));
    routing.top_groups = static_cast<int>(1 + random.below(routing.groups));
    const int64_t members = 1 + random.below(40);
    add(cases,
        {.label = join_text("random-", index),
         .tokens = 1 + random.below(40),
         .experts = members * routing.groups,
         .top_k = static_cast<int>(1 + random.below(std::min<int64_t>(members * routing.top_groups, 12))),
         .input = turn(float_types, random.below(3)),
         .side = turn(float_types, random.below(3)),
         .layout = turn(strided_layouts, random.below(4)),
         .bias = random.below(2) == 0,
         .small = index < 4},
        {routing});
  }
}

}  // namespace

void add_route_cases(Cases& cases) {
  size_t index = 0;
  for (const Score score : {Score::softmax, Score::sigmoid}) {
    for (const int64_t experts : {1, 2, 31, 32, 33, 64, 65, 128, 129, 160, 256, 257, 512, 896, 4096}) {
      ++index;
      add(cases,
          {.label = "last-wins",
           .tokens = 9,
           .experts = experts,
           .top_k = std::min(static_cast<int>(experts), 10),
           .input = turn(float_types, index),
           .small = experts % 32 == 1},
          {{.normalize = index % 2 == 0, .score = score}, Logits::last_wins});
    }
    for (const Type input : float_types) {
      for (const int64_t experts : {12, 300}) {
        const Routing routing{.score = score};
        add(cases, {.label = "ties", .tokens = 9, .experts = experts, .top_k = 8, .input = input},
            {routing, Logits::ties});
        add(cases,
            {.label = "not-finite",
             .tokens = 16,
             .experts = experts,
             .top_k = 8,
             .input = input,
             .small = experts == 12},
            {routing, Logits::not_finite});
      }
    }
    const Routing grouped{.score = score, .groups = 8, .top_groups = 4, .scale = 2.5F};
    add(cases, {.label = "groups", .tokens = 33, .experts = 256, .top_k = 8, .bias = true, .small = true},
        {grouped});
    add(cases,
        {.label = "groups-negative", .tokens = 33, .experts = 64, .top_k = 8, .bias = true, .bias_mean = -3},
        {grouped});
    add(cases, {.label = "ties", .tokens = 3, .experts = 256, .top_k = 8}, {grouped, Logits::ties});
    add(cases, {.label = "not-finite", .tokens = 2, .experts = 64, .top_k = 8},
        {grouped, Logits::not_finite});
    add(cases, {.label = "most-groups", .tokens = 3, .experts = 4096, .top_k = 8},
        {{.score = score, .groups = 2048, .top_groups = 9}});
    for (const int64_t experts : {64, 700}) {
      add(cases, {.label = "most-slots", .tokens = 5, .experts = experts, .top_k = max_top_k},
          {{.score = score}});
    }
  }
  const Routing sigmoid{.score = Score::sigmoid};
  add(cases, {.label = "negative", .tokens = 20, .experts = 128, .top_k = 8, .bias = true},
      {sigmoid, Logits::negative});
  add(cases, {.label = "vanishing", .tokens = 20, .experts = 16}, {sigmoid, Logits::vanishing});
  for (const int64_t tokens : {0, 1, 8192})
    add(cases, {.label = "tokens", .tokens = tokens, .experts = 9, .top_k = 8}, {});
  for (const auto& [label, property] : property_labels) {
    add(cases, {.label = label, .tokens = 210, .experts = 60, .top_k = 4, .property = property}, {});
  }
  add_random(cases);
}

}  // namespace gatefuse::conformance
