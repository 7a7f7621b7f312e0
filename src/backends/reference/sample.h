// One row of a Sample in its steps, so that a judge can tell a near tie from a wrong token.
#pragma once

#include <vector>

#include "ops/sample.h"
#include "ops/sample_rules.h"

namespace gatefuse::reference {

class SampledRow {
 public:
  SampledRow(const Sample& call, int64_t row);

  const sampling::Settings& settings() const { return settings_; }
  int32_t fault() const { return fault_; }     // what stands in place of a token, or 0
  int32_t* counts() const { return counts_; }  // where its draw is counted, if anywhere

  // These four are for a row without a fault.
  double adjusted(int32_t token) const { return adjusted_[token]; }
  double score(int32_t token) const;
  // The least adjusted logit that a candidate may have. `slack` widens top_p and min_p by that share.
  double cut(double slack = 0) const;
  int32_t winner(double cut) const;

  double log_probability(int32_t token) const;  // NaN for a fault in place of a token
  std::vector<int32_t> likeliest(int64_t count) const;

 private:
  std::span<const float> logits_;
  sampling::Settings settings_;
  int32_t* counts_;
  std::vector<double> adjusted_;
  double peak_;
  double given_peak_ = NAN;
  double log_total_ = NAN;
  int32_t fault_ = 0;
};

}  // namespace gatefuse::reference
