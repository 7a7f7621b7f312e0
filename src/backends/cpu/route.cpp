#include <limits>

#include "backends/cpu/operators.h"
#include "base/half.h"

namespace gatefuse::cpu {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

// In double, so that the scores are correctly rounded and tie where the definition's do.
void score_in_place(Score score, int experts, float* values) {
  float largest = -infinity;
  for (int i = 0; i < experts; ++i) {
    if (!std::isfinite(values[i])) values[i] = values[i] > 0 ? half_max : -half_max;
    largest = std::max(largest, values[i]);
  }
  if (score == Score::sigmoid) {
    for (int i = 0; i < experts; ++i) values[i] = static_cast<float>(logistic(values[i]));
    return;
  }
  double powers[max_experts];
  double sum = 0;
  for (int i = 0; i < experts; ++i) sum += powers[i] = std::exp(double{values[i]} - largest);
  for (int i = 0; i < experts; ++i) values[i] = static_cast<float>(powers[i] / sum);
}

float rankable(float value) { return std::isnan(value) ? -infinity : value; }

// The best candidates so far, best first. Among equals, the earlier one wins.
class Ranking {
 public:
  Ranking(const float* ranks, int capacity, int32_t* best)
      : ranks_(ranks), capacity_(capacity), best_(best) {}

  void offer(int32_t candidate) {
    if (count_ == capacity_ && ranks_[candidate] <= ranks_[best_[count_ - 1]]) return;
    if (count_ < capacity_) ++count_;
    int place = count_ - 1;
    for (; place > 0 && ranks_[candidate] > ranks_[best_[place - 1]]; --place)
      best_[place] = best_[place - 1];
    best_[place] = candidate;
  }

 private:
  const float* ranks_;
  int capacity_;
  int count_ = 0;
  int32_t* best_;
};

// Writes the ids of the groups that take part, in ascending order.
void choose_groups(const Routing& routing, int members, const float* ranks, int32_t* chosen) {
  float group_ranks[max_experts];
  Ranking ranking(group_ranks, routing.top_groups, chosen);
  for (int group = 0; group < routing.groups; ++group) {
    float best = -infinity;
    float second = -infinity;
    for (int i = group * members; i < (group + 1) * members; ++i) {
      second = std::max(second, std::min(best, ranks[i]));
      best = std::max(best, ranks[i]);
    }
    group_ranks[group] = members == 1 ? best : rankable(best + second);
    ranking.offer(group);
  }
  std::sort(chosen, chosen + routing.top_groups);
}

void route_token(const Context& context, const Route& operation, int64_t token) {
  const Routing& routing = operation.routing;
  const auto experts = static_cast<int>(operation.logits.columns());
  float scores[max_experts];
  context.load(operation.logits, operation.logits.at(token), 0, experts, scores);
  score_in_place(routing.score, experts, scores);

  float biased[max_experts];
  if (routing.bias) {
    context.load(routing.bias, routing.bias.at(), 0, experts, biased);
    for (int i = 0; i < experts; ++i) biased[i] = rankable(biased[i] + scores[i]);
  }
  const float* ranks = routing.bias ? biased : scores;

  const int members = experts / routing.groups;
  int32_t groups[max_experts];
  groups[0] = 0;
  if (routing.groups > 1) choose_groups(routing, members, ranks, groups);
  auto* ids = reinterpret_cast<int32_t*>(operation.ids.at(token));
  Ranking ranking(ranks, routing.top_k, ids);
  for (const int32_t group : std::span(groups, routing.top_groups)) {
    for (int32_t id = group * members; id < (group + 1) * members; ++id) ranking.offer(id);
  }

  double sum = 0;
  for (int i = 0; i < routing.top_k; ++i) sum += scores[ids[i]];
  const double factor = routing.scale / (routing.normalize ? std::max(sum, 0x1p-14) : 1.0);
  auto* weights = reinterpret_cast<float*>(operation.weights.at(token));
  for (int i = 0; i < routing.top_k; ++i) weights[i] = static_cast<float>(scores[ids[i]] * factor);
}

}  // namespace

void execute(Context& context, const Route& operation) {
  if (context.planning()) return;
  constexpr int64_t values_a_logit_costs = 32;
  context.for_rows(operation.logits.shape[0], operation.logits.columns() * values_a_logit_costs,
                   [&](int64_t token) { route_token(context, operation, token); });
}

}  // namespace gatefuse::cpu
