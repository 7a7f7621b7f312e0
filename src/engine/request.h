// What goes into the engine, and what comes out.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "engine/drafter.h"
#include "engine/guide.h"
#include "engine/sampling.h"

namespace gatefuse::engine {

using RequestId = uint64_t;  // never 0, and never used twice

// Sets bit v % 32 of word v / 32 for each token v that may follow the answer so far. The words start as
// zeros. It runs on the engine's thread while the device computes the logits, so it should be quick, and it
// must not call the engine. If it throws, the request fails.
using Masker = std::function<void(std::span<const int32_t> answer, std::span<uint32_t> mask)>;

struct Request {
  std::vector<int32_t> prompt;
  std::optional<int> max_tokens;    // 0 only reads the prompt
  std::vector<int32_t> end_tokens;  // each ends the answer, and is not part of it
  Sampling sampling;
  Masker masker;
  std::shared_ptr<Guide> guide;  // in place of a masker
  // If given, each token comes with its log-probability, and with those of this many of the likeliest.
  std::optional<int> top_log_probabilities;
  int logit_rows = 0;  // how many of the prompt's last tokens get their logits

  // Lengths of the prompt at which a later one will probably differ, such as the end of its last message. A
  // recurrent model keeps a checkpoint at each.
  std::vector<int> resume_points;
  uint64_t cache_group = 0;          // only requests of one group share prefixes
  int most_unread = 0;               // it pauses while this many tokens wait to be polled; 0 for no limit
  std::shared_ptr<Drafter> drafter;  // in place of the engine's own
};

// The numbers are those of the C API.
enum class Ending { none = 0, end_token = 1, max_tokens = 2, context = 3, cancelled = 4, failed = 5 };

struct RankedToken {
  int32_t id = 0;
  float log_probability = 0;  // by the model's own logits, before any setting applies
};

struct Token : RankedToken {
  std::vector<RankedToken> likeliest;
};

// A request gets rounds + accepted_tokens tokens, with its end token.
struct DraftCounts {
  int64_t rounds = 0;  // the steps that drew for it, with drafts or without
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
};

// What has happened to a request since it was last polled.
struct Update {
  std::vector<Token> tokens;
  int cached_tokens = 0;      // of the prompt, which did not have to be computed
  int read_tokens = 0;        // of the prompt so far, with the cached ones
  std::vector<float> logits;  // [logit_rows, vocabulary], in the update that has the ending
  Ending ending = Ending::none;
  Status status = Status::ok;  // why it failed
  std::string error;
  DraftCounts drafts;  // so far
};

struct Statistics {
  int running = 0;
  int waiting = 0;
  int64_t pages = 0;         // of all pools
  int64_t used_pages = 0;    // by running requests
  int64_t cached_pages = 0;  // kept only for later ones
  // Since the start:
  int64_t steps = 0;
  int64_t replayed_steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // among those
  int64_t generated_tokens = 0;
  // The experts that steps have needed of an expert cache:
  int64_t expert_hits = 0;
  int64_t experts_copied = 0;
  int64_t experts_on_cpu = 0;
  DraftCounts drafts;  // of all requests
};

}  // namespace gatefuse::engine
