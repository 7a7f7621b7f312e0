// How a sequence's tokens are drawn. ops/sample.h defines each setting.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/checker.h"

namespace gatefuse::engine {

struct TokenBias {
  int32_t token = 0;
  float bias = 0;  // minus infinity forbids the token
};

struct Sampling {
  float temperature = 0;  // 0 takes the most likely token
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  float repetition_penalty = 1;  // of the tokens of the prompt and the answer
  float presence_penalty = 0;    // these two are of the answer's alone
  float frequency_penalty = 0;
  std::vector<TokenBias> biases;

  bool penalizes() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
  void check(const Checker& checker, int64_t vocabulary) const;
};

void check_tokens(const Checker& checker, const char* name, std::span<const int32_t> ids, int64_t vocabulary);

}  // namespace gatefuse::engine
