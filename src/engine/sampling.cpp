#include "engine/sampling.h"

#include <cmath>

namespace gatefuse::engine {

void Sampling::check(const Checker& checker, int64_t vocabulary) const {
  checker.not_negative("temperature", temperature);
  checker.require(top_k >= 0, "top_k", "expected a count, or 0 for all, got ", top_k);
  checker.require(top_p > 0 && top_p <= 1, "top_p", "expected a share above 0 and up to 1, got ", top_p);
  checker.require(min_p >= 0 && min_p <= 1, "min_p", "expected a share from 0 to 1, got ", min_p);
  // Within these limits, no finite logit of a real model overflows.
  constexpr float largest = 1e6;
  checker.require(repetition_penalty >= 1 / largest && repetition_penalty <= largest, "repetition_penalty",
                  "expected a factor from ", 1 / largest, " to ", largest, ", got ", repetition_penalty);
  const auto require_modest = [&](const char* name, float value) {
    checker.require(std::abs(value) <= largest, name, "expected a number from ", -largest, " to ", largest,
                    ", got ", value);
  };
  require_modest("presence_penalty", presence_penalty);
  require_modest("frequency_penalty", frequency_penalty);
  for (const auto& [token, bias] : biases) {
    check_tokens(checker, "logit_bias", {&token, 1}, vocabulary);
    if (bias != -INFINITY) require_modest("logit_bias", bias);
  }
}

void check_tokens(const Checker& checker, const char* name, std::span<const int32_t> ids,
                  int64_t vocabulary) {
  for (const int32_t id : ids)
    checker.require(id >= 0 && id < vocabulary, name, "expected ids from 0 to ", vocabulary - 1, ", got ",
                    id);
}

}  // namespace gatefuse::engine
