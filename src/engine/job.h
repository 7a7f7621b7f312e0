// A request as the scheduler keeps it.
#pragma once

#include "engine/chain_drafter.h"
#include "engine/mailbox.h"

namespace gatefuse::engine {

struct Job {
  explicit Job(Submission submission);

  int known() const { return static_cast<int>(tokens.size()); }
  int answered() const { return known() - prompt_length; }
  std::span<const int32_t> prompt() const { return std::span(tokens).first(prompt_length); }
  std::span<const int32_t> answer() const { return std::span(tokens).subspan(prompt_length); }
  bool is_masked() const { return request.masker || request.guide; }
  bool is_paused() const;
  // Whether a step that took it now would have to wait for its mask.
  bool would_delay() const { return has_slow_guide && (drawing != 0 || !request.guide->is_ready()); }
  // Whether the tokens that are being drawn will end it, whatever they are.
  bool is_about_to_end(int context) const;
  // The tokens that may come from the cache: the others give logits that are wanted.
  std::span<const int32_t> resumable() const;

  // The most drafts that it can use in a step that takes it to this length.
  int draft_room(int length, int context) const;

  // Chooses where a recurrent state is worth keeping. The cache knew `known_tokens` of the tokens, and had
  // the state of `resumed`.
  void choose_checkpoints(int resumed, int known_tokens, int page_tokens);
  int next_checkpoint(int length) const;  // past this length, or INT_MAX
  bool wants_checkpoint(int length) const {
    return length != checkpointed && next_checkpoint(length - 1) == length;
  }

  RequestId id;
  Request request;  // whose prompt has moved to `tokens`
  std::shared_ptr<Signals> signals;
  std::vector<int32_t> tokens;  // the prompt, and the answer as far as the host knows it
  int prompt_length;
  std::vector<float> logits;

  int slot = -1;            // while it runs
  int drawing = 0;          // its tokens in steps that are queued
  int last_output = 0;      // the newest of those, among its step's outputs
  int attempt = 0;          // draws of an earlier attempt do not count
  bool has_tables = false;  // the sampler knows its biases and counts in this slot
  bool has_started = false;
  bool has_resumed = false;     // it has used state that was in the cache
  bool avoids_cache = false;    // and drafts
  bool has_slow_guide = false;  // its masks take longer than a step
  bool has_ended = false;

  std::vector<std::shared_ptr<Drafter>> drafters;
  std::shared_ptr<ChainDrafter> chain_drafter;  // among those, if the model has a head or a draft model
  DraftCounts drafts;

  std::vector<int> checkpoints;  // ascending
  int checkpoint_spacing = 0;    // 0 if it keeps none
  int checkpointed = 0;
};

}  // namespace gatefuse::engine
