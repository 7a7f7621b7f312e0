// The device's side of sampling: each sequence's tables, a step's settings, and where the draws go.
#pragma once

#include "engine/options.h"
#include "engine/request.h"
#include "engine/step.h"

namespace gatefuse::engine {

inline constexpr const char* unusable_logits_text =
    "the logits are not finite, so the weights are damaged or a value passed the cache's range; "
    "download the file again, or take another quantization";

// The results of one step's outputs, as they lie in memory on the device or on the host.
struct Draws {
  Draws() = default;
  Draws(std::span<const Output> outputs, int64_t vocabulary);
  static size_t most_bytes(int outputs) {
    return size_t{2} * outputs * (1 + most_top_tokens) * sizeof(int32_t);
  }

  size_t bytes() const;
  Draws at(void* memory) const;
  // On the host. The id may be `unusable_logits` or `nothing_allowed`.
  Token token(int output, std::optional<int> top = {}) const;

  Tensor tokens;
  Tensor log_probabilities;  // these three only if an output wants them
  Tensor top_tokens;
  Tensor top_log_probabilities;
};

class Sampler {
 public:
  Sampler(const Setup& setup, int64_t vocabulary, const state::Memory::Allocate& allocate);

  // Before a sequence's first output in this slot. The caller flushes the uploads.
  void begin(int slot, const Sampling& sampling, std::span<const int32_t> prompt,
             std::span<const int32_t> answer, program::Uploads& uploads) const;
  size_t mask_words() const { return mask_.columns(); }
  // Of a step's masked outputs, in their order. A copy for each would take longer than the sampling.
  void set_masks(std::span<const uint32_t> masks, program::Uploads& uploads) const;

  // One operation for each pass through the head, which fills as many rows of the logits as it can.
  // In a step with drafts, it needs the step's ids, and leaves it to AcceptDrafts to count the draws.
  std::vector<Sample> operations(std::span<const Output> outputs, const Tensor& logits, const Draws& draws,
                                 Packer& packer, const Tensor& drafted_ids = {}) const;
  // All but the logits, the tokens and the positions, for drafts of these outputs. It has the same form
  // whatever their settings, so that it can be recorded.
  Sample for_drafts(std::span<const Output> outputs, Packer& packer) const;

 private:
  Tensor bias_;
  Tensor mask_;
  Tensor counts_;
};

}  // namespace gatefuse::engine
