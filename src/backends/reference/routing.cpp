#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/reference/operators.h"
#include "base/half.h"

namespace gatefuse::reference {
namespace {

constexpr float lowest = -std::numeric_limits<float>::infinity();

std::vector<float> scores_of(std::span<const Number> logits, Score score) {
  std::vector<double> values;
  for (const Number& logit : logits) {
    values.push_back(std::isfinite(logit.value) ? logit.value : (logit.value > 0 ? half_max : -half_max));
  }
  const double largest = *std::max_element(values.begin(), values.end());
  for (double& value : values) value = score == Score::softmax ? std::exp(value - largest) : logistic(value);
  const double sum = score == Score::softmax ? std::accumulate(values.begin(), values.end(), 0.0) : 1;
  std::vector<float> scores(values.size());
  for (size_t i = 0; i < values.size(); ++i) scores[i] = static_cast<float>(values[i] / sum);
  return scores;
}

std::vector<int> range(int first, int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

// The candidates with the highest keys, best first. A tie goes to the lower index, and NaN comes last.
std::vector<int> best(std::vector<int> candidates, const std::vector<float>& keys, int count) {
  const auto rank = [&](int index) {
    return std::pair{std::isnan(keys[index]) ? lowest : keys[index], -index};
  };
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(),
                    [&](int first, int second) { return rank(first) > rank(second); });
  candidates.resize(count);
  return candidates;
}

std::vector<int> members_of_best_groups(const std::vector<float>& keys, const Routing& routing) {
  const int size = static_cast<int>(keys.size()) / routing.groups;
  std::vector<float> sums(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    for (const int member : best(range(group * size, size), keys, std::min(size, 2)))
      sums[group] += keys[member];
  }
  std::vector<int> members;
  for (const int group : best(range(0, routing.groups), sums, routing.top_groups)) {
    for (const int member : range(group * size, size)) members.push_back(member);
  }
  return members;
}

}  // namespace

Choice route(const Matrix& logits, const Routing& routing) {
  const Matrix bias = load(routing.bias);
  Choice choice{Matrix(logits.rows(), routing.top_k), Matrix(logits.rows(), routing.top_k)};
  for (int64_t token = 0; token < logits.rows(); ++token) {
    const std::vector<float> scores = scores_of(logits[token], routing.score);
    std::vector<float> keys = scores;
    for (int64_t i = 0; i < bias.columns(); ++i) keys[i] += static_cast<float>(bias[0][i].value);
    const std::vector<int> ids = best(members_of_best_groups(keys, routing), keys, routing.top_k);
    double sum = 0;
    for (const int id : ids) sum += scores[id];
    const double factor = routing.scale / (routing.normalize ? std::max(sum, 0x1p-14) : 1);
    for (int slot = 0; slot < routing.top_k; ++slot) {
      const double weight = scores[ids[slot]] * factor;
      choice.ids[token][slot].value = ids[slot];
      choice.weights[token][slot] = {weight, std::abs(weight)};
    }
  }
  return choice;
}

Choice evaluate(const Route& call) { return route(load(call.logits), call.routing); }

}  // namespace gatefuse::reference
