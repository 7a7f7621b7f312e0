#include "backends/reference/sample.h"

#include <algorithm>
#include <numeric>

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

template <class Value>
Value* values_of(const Tensor& tensor, int64_t row = 0) {
  return reinterpret_cast<Value*>(tensor.at(row));
}

template <class Value>
Value* table_row(const Tensor& table, const Tensor& rows, int64_t row) {
  const int32_t index = rows ? values_of<int32_t>(rows)[row] : -1;
  return index >= 0 && index < table.shape[0] ? values_of<Value>(table, index) : nullptr;
}

// NaN counts as infinity.
template <class Values>
double peak_of(const Values& values) {
  double peak = -INFINITY;
  for (const double value : values) peak = std::isnan(value) ? INFINITY : std::max(peak, value);
  return peak;
}

}  // namespace

SampledRow::SampledRow(const Sample& call, int64_t row)
    : logits_(values_of<float>(call.logits, row), call.logits.columns()),
      settings_(sampling::settings_of(sampling::SettingArrays::of(call), row, call.logits.columns())),
      counts_(table_row<int32_t>(call.counts, call.count_rows, row)),
      adjusted_(logits_.begin(), logits_.end()) {
  const auto* bias = table_row<float>(call.bias, call.bias_rows, row);
  const auto* mask = table_row<uint32_t>(call.mask, call.mask_rows, row);
  const auto penalties = counts_ != nullptr ? sampling::penalties_of(values_of<float>(call.penalties, row))
                                            : sampling::Penalties{};
  std::vector<int32_t> seen(counts_, counts_ + (counts_ != nullptr ? adjusted_.size() : 0));
  if (call.drafts) {
    counts_ = nullptr;
    for (int64_t back = 0; back <= row && back < values_of<int32_t>(call.depths)[row]; ++back) {
      const int32_t draft = values_of<int32_t>(call.drafts)[row - back];
      if (draft >= 0 && draft < std::ssize(seen)) seen[draft] = sampling::with_another_draw(seen[draft]);
    }
  }
  for (size_t token = 0; token < adjusted_.size(); ++token) {
    double& logit = adjusted_[token];
    if (bias != nullptr) logit += bias[token];
    if (!seen.empty()) logit = sampling::penalized(logit, seen[token], penalties);
    if (mask != nullptr && ((mask[token / 32] >> (token % 32)) & 1U) == 0) logit = -INFINITY;
    if (std::abs(logit) > FLT_MAX) logit *= INFINITY;
  }
  peak_ = peak_of(adjusted_);
  if (!std::isfinite(peak_)) fault_ = peak_ < 0 ? nothing_allowed : unusable_logits;

  const double given_peak = peak_of(logits_);
  if (!std::isfinite(given_peak)) {
    fault_ = unusable_logits;
    return;
  }
  double total = 0;
  for (const double logit : logits_) total += std::exp(logit - given_peak);
  given_peak_ = given_peak;
  log_total_ = std::log(total);
}

double SampledRow::score(int32_t token) const {
  const double distance = adjusted_[token] - peak_;
  if (settings_.temperature == 0) return distance;
  const double uniform = sampling::uniform_of(sampling::noise_bits<uint32_t>(settings_.key, token));
  return distance / settings_.temperature - std::log(-std::log1p(-uniform));
}

double SampledRow::cut(double slack) const {
  const double least_likely = peak_ + std::min(0.0, std::log(settings_.min_p * (1 - slack)));
  if (settings_.top_k == 0 && settings_.top_p == 1) return least_likely;
  std::vector<double> kept = adjusted_;
  std::ranges::sort(kept, std::greater());
  if (settings_.top_k != 0) {
    const double last = kept[settings_.top_k - 1];
    std::erase_if(kept, [&](double logit) { return logit < last; });
  }
  if (settings_.top_p < 1) {
    double missing = 0;
    for (const double logit : kept) missing += std::exp(logit - peak_) * (settings_.top_p + slack);
    for (const double logit : kept) {
      missing -= std::exp(logit - peak_);
      if (missing <= 0) return std::max(least_likely, logit);
    }
  }
  return std::max(least_likely, kept.back());
}

int32_t SampledRow::winner(double cut) const {
  int32_t best = 0;
  double best_score = -INFINITY;
  for (int32_t token = 0; token < std::ssize(adjusted_); ++token) {
    if (adjusted_[token] < cut) continue;
    if (const double own = score(token); own > best_score) {
      best = token;
      best_score = own;
    }
  }
  return best;
}

double SampledRow::log_probability(int32_t token) const {
  return token < 0 ? NAN : logits_[token] - given_peak_ - log_total_;
}

std::vector<int32_t> SampledRow::likeliest(int64_t count) const {
  std::vector<int32_t> tokens(logits_.size(), unusable_logits);
  if (!std::isnan(log_total_)) {
    std::iota(tokens.begin(), tokens.end(), 0);
    std::ranges::partial_sort(tokens, tokens.begin() + count, [&](int32_t first, int32_t second) {
      return logits_[first] > logits_[second] || (logits_[first] == logits_[second] && first < second);
    });
  }
  tokens.resize(count);
  return tokens;
}

void perform(const Sample& call) {
  for (int64_t row = 0; row < call.logits.shape[0]; ++row) {
    const SampledRow sampled(call, row);
    const int32_t token = sampled.fault() != 0 ? sampled.fault() : sampled.winner(sampled.cut());
    values_of<int32_t>(call.tokens)[row] = token;
    if (token >= 0 && sampled.counts() != nullptr)
      sampled.counts()[token] = sampling::with_another_draw(sampled.counts()[token]);
    if (call.log_probabilities)
      values_of<float>(call.log_probabilities)[row] = sampled.log_probability(token);
    if (call.top_tokens.empty()) continue;
    const std::vector<int32_t> top = sampled.likeliest(call.top_tokens.columns());
    std::ranges::copy(top, values_of<int32_t>(call.top_tokens, row));
    std::ranges::transform(top, values_of<float>(call.top_log_probabilities, row),
                           [&](int32_t one) { return static_cast<float>(sampled.log_probability(one)); });
  }
}

}  // namespace gatefuse::reference
