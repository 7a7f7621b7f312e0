#include "conformance/layer_judge.h"

#include <algorithm>
#include <set>

#include "conformance/compare.h"
#include "synthetic/random.h"

namespace gatefuse::conformance {
namespace {

using reference::Choice;

// How far a logit of nearly f32's accuracy may be off, as a fraction of its size.
constexpr double logit_slack = 1e-4;
// Logits nearer than this can have the same f32 score.
constexpr double score_slack = 1e-6;

std::vector<double> values_of(std::span<const Number> numbers) {
  std::vector<double> values;
  for (const Number& number : numbers) values.push_back(number.value);
  return values;
}

// The other choices that one token's logits give when they move within their slack. The first move favours
// the device's ids, if they are known. The rest are random, which also serves rules that involve groups.
std::vector<Choice> near_choices(const Matrix& logits, const Routing& routing,
                                 std::span<const Number> favoured) {
  constexpr int64_t moves = 64;
  synthetic::Random random(3);
  Matrix moved(moves, logits.columns());
  for (int64_t move = 0; move < moves; ++move) {
    for (int64_t expert = 0; expert < logits.columns(); ++expert) {
      const auto place = std::find_if(favoured.begin(), favoured.end(), [&](const Number& id) {
        return id.value == static_cast<double>(expert);
      });
      const double lead = static_cast<double>(favoured.end() - place) / routing.top_k;
      const double shift = move == 0 ? 2 * lead - 1 : static_cast<double>(2 * random.below(2) - 1);
      moved[move][expert].value =
          logits[0][expert].value + shift * (logit_slack * logits[0][expert].size + score_slack);
    }
  }
  const Choice all = reference::route(moved, routing);
  std::set<std::vector<double>> seen{values_of(reference::route(logits, routing).ids[0])};
  std::vector<Choice> choices;
  for (int64_t move = 0; move < moves; ++move) {
    if (!seen.insert(values_of(all.ids[move])).second) continue;
    choices.push_back({all.ids.select({&move, 1}), all.weights.select({&move, 1})});
  }
  return choices;
}

}  // namespace

LayerJudge::LayerJudge(const MoeLayer& call)
    : call_(call), tokens_(reference::route_tokens(call)), expected_(reference::evaluate(call, tokens_)) {}

Verdict LayerJudge::judge(const Tensor& out, const Tensor& chosen_ids, const Tensor& chosen_weights) const {
  const Tolerance tolerance{experts_tolerance(call_.arithmetic.precision), call_.weights.experts.ffn_size(),
                            call_.is_block() ? &tokens_.x : nullptr};
  const Matrix ids = reference::load(chosen_ids);
  Matrix expected = expected_;
  Choice choice = tokens_.choice;
  for (int64_t token = 0; token < expected.rows(); ++token) {
    const auto explains = [&](std::span<const Number> some_ids, std::span<const Number> row) {
      return chosen_ids ? row_matches(chosen_ids, token, some_ids, {})
                        : row_matches(out, token, row, tolerance);
    };
    if (explains(choice.ids[token], expected[token])) continue;
    const std::span<const int64_t> one(&token, 1);
    reference::RoutedTokens alone{tokens_.x.select(one), tokens_.input.select(one),
                                  tokens_.logits.select(one)};
    const auto favoured = chosen_ids ? ids[token] : std::span<const Number>();
    for (Choice& other : near_choices(alone.logits, call_.weights.routing, favoured)) {
      alone.choice = std::move(other);
      const Matrix row = reference::evaluate(call_, alone);
      if (!explains(alone.choice.ids[0], row[0])) continue;
      expected.set_row(token, row[0]);
      choice.ids.set_row(token, alone.choice.ids[0]);
      choice.weights.set_row(token, alone.choice.weights[0]);
      break;
    }
  }
  // A wrong choice explains a wrong output, so it is reported first.
  if (chosen_ids) {
    if (Verdict verdict = compare("chosen_ids", chosen_ids, choice.ids, {}); !verdict.passed) return verdict;
  }
  if (chosen_weights) {
    Verdict verdict = compare("chosen_weights", chosen_weights, choice.weights, {general_tolerance});
    if (!verdict.passed) return verdict;
  }
  return compare("out", out, expected, tolerance);
}

Verdict judge_layer(const MoeLayer& call) {
  return LayerJudge(call).judge(call.out, call.chosen_ids, call.chosen_weights);
}

}  // namespace gatefuse::conformance
