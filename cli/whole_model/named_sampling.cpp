#include "whole_model/named_sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace gatefuse::cli {
namespace {

using Logits = std::vector<float>;

// Leaves out another quarter of the tokens at each position, so a mask that came late would show.
void rotating_mask(std::span<const int32_t> answer, std::span<uint32_t> mask) {
  std::ranges::fill(mask, ~(0x11111111U << answer.size() % 4));
}

// After the biases, the penalties and the mask.
Logits adjusted(const engine::Request& request, std::span<const int32_t> earlier,
                std::span<const float> given) {
  const engine::Sampling& sampling = request.sampling;
  Logits logits(given.begin(), given.end());
  for (const auto [token, bias] : sampling.biases) logits[token] += bias;
  std::map<int32_t, int> draws;
  for (const int32_t token : request.prompt) draws[token] = 0;
  for (const int32_t token : earlier) ++draws[token];
  for (const auto& [token, count] : draws) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (count != 0)
      logit -= sampling.presence_penalty + static_cast<float>(count) * sampling.frequency_penalty;
  }
  if (!request.masker) return logits;
  std::vector<uint32_t> mask((logits.size() + 31) / 32);
  request.masker(earlier, mask);
  for (size_t token = 0; token < logits.size(); ++token) {
    if ((mask[token / 32] >> token % 32 & 1) == 0) logits[token] = -INFINITY;
  }
  return logits;
}

double log_sum_exp(std::span<const float> logits) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

// The logit of the least likely token that can be drawn.
float lowest_candidate(const engine::Sampling& sampling, Logits logits) {
  if (sampling.temperature == 0) return std::ranges::max(logits);
  if (sampling.top_k != 0 && sampling.top_k < std::ssize(logits)) {
    std::ranges::nth_element(logits, logits.begin() + sampling.top_k, std::greater());
    logits.resize(sampling.top_k);
  }
  std::ranges::sort(logits, std::greater());
  const double total = log_sum_exp(logits);
  double share = 0;
  float lowest = logits.front();
  for (const float logit : logits) {
    if (share >= sampling.top_p || std::exp(logit - logits.front()) < sampling.min_p) break;
    share += std::exp(logit - total);
    lowest = logit;
  }
  return lowest;
}

double log_probability_error(const engine::Token& token, int likeliest, std::span<const float> logits) {
  if (std::ssize(token.likeliest) != likeliest) return INFINITY;
  const double total = log_sum_exp(logits);
  Logits best(likeliest);
  std::ranges::partial_sort_copy(logits, best, std::greater());
  double squares = std::pow(logits[token.id] - total - token.log_probability, 2);
  for (int rank = 0; rank < likeliest; ++rank)
    squares += std::pow(best[rank] - total - token.likeliest[rank].log_probability, 2);
  return std::sqrt(squares / (likeliest + 1));
}

double variance(std::span<const float> values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  return squares / count;
}

}  // namespace

std::vector<std::string> sampling_names() { return {"greedy", "default", "top-p", "all"}; }

engine::Request sampling_request(std::string_view name, int64_t vocabulary) {
  if (name == "greedy") return {};
  if (name == "top-p") return {.sampling = {.temperature = 0.8F, .top_p = 0.95F}};
  engine::Request request{.sampling = {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F}};
  if (name == "default") return request;
  if (name != "all") fail(Status::invalid_argument, "there is no sampling setting '", name, "'");
  request.sampling.repetition_penalty = 1.1F;
  request.sampling.presence_penalty = 0.5F;
  request.sampling.frequency_penalty = 0.2F;
  for (int32_t token = 0; token < std::min<int64_t>(16, vocabulary); ++token)
    request.sampling.biases.push_back({token, token % 2 == 0 ? 2.0F : -INFINITY});
  request.masker = rotating_mask;
  request.top_log_probabilities = static_cast<int>(std::min<int64_t>(20, vocabulary));
  return request;
}

double answer_error(const engine::Request& request, std::span<const engine::Token> answer,
                    std::span<const float> logits) {
  const size_t vocabulary = logits.size() / answer.size();
  std::vector<int32_t> earlier;
  double squares = 0;
  for (const engine::Token& token : answer) {
    const std::span<const float> row = logits.subspan(earlier.size() * vocabulary, vocabulary);
    const Logits own = adjusted(request, earlier, row);
    double error = std::max(lowest_candidate(request.sampling, own) - own.at(token.id), 0.0F);
    if (const auto likeliest = request.top_log_probabilities)
      error += log_probability_error(token, *likeliest, row);
    squares += error * error / variance(row);
    earlier.push_back(token.id);
  }
  return std::sqrt(squares / static_cast<double>(answer.size()));
}

}  // namespace gatefuse::cli
