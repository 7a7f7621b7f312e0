// The tests of `gatefuse bench engine`, which all share one loaded model.
#pragma once

#include "engine/engine.h"

namespace gatefuse::cli {

// Requests that are submitted together, and all get the same number of tokens.
struct Crowd {
  int requests = 0;
  int prompt_tokens = 0;
  int answer_tokens = 0;
};

struct DecodingResult {
  double tokens_per_second = 0;
  size_t runs = 0;
  double difference = 0;  // the answer_error of the first request or the last, whichever is larger
};

struct FirstTokenResult {
  const char* cache = "";  // what it held
  double seconds = 0;
  size_t runs = 0;
  int cached_tokens = 0;
  double difference = 0;  // of the logits, from another and cold run's
};

class ScheduledRuns {
 public:
  explicit ScheduledRuns(engine::Engine& engine) : engine_(engine) {}

  // One result for each name of a sampling setting. They take turns.
  std::vector<DecodingResult> time_decoding(const Crowd& crowd, std::span<const std::string> samplings,
                                            double seconds);
  // Cold; after a request of just the shared tokens; and after one as long that differs from there on.
  std::vector<FirstTokenResult> time_first_token(int prompt_tokens, int shared_tokens, double seconds);

 private:
  struct Answer {
    engine::Request request;
    std::vector<engine::Token> tokens;
  };

  std::vector<int32_t> walk(int64_t first, int count) const;
  // The seconds per token of the steady decoding, unless none was seen.
  std::optional<double> decode(const Crowd& crowd, const std::string& sampling, std::vector<Answer>& answers);
  double seconds_per_token(const Crowd& crowd, const std::string& sampling, std::vector<Answer>& answers);
  double error_of(const Answer& answer);
  // Runs one request to its end, and gives its last update.
  engine::Update run_alone(engine::Request request);

  engine::Engine& engine_;
  uint64_t groups_ = 0;  // a request in a new cache group is cold
};

}  // namespace gatefuse::cli
