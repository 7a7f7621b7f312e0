// The tokens of one pass through the model, and what is wanted of it.
#pragma once

#include <algorithm>

#include "blocks/block.h"
#include "engine/drafter.h"
#include "engine/sampling.h"

namespace gatefuse::engine {

// Steps of one shape run the same operations. They differ only in what the device's arrays hold.
struct StepShape {
  int tokens = 0;
  int sequences = 0;
  int outputs = 0;
  int reach = INT32_MAX;    // no sequence is longer
  bool has_drafts = false;  // each token is then an output

  auto operator<=>(const StepShape&) const = default;
};

// A token whose logits are wanted. One is always drawn from them, which also checks them.
struct Output {
  int slot = 0;
  int position = 0;
  const Sampling* sampling = nullptr;  // null is greedy
  bool is_masked = false;
  std::optional<int> top_log_probabilities;
  float* logits = nullptr;  // where they go on the host, if anywhere
  int drafts = 0;           // how many of the tokens up to its own are drafts
};

// What a head or a draft model drafts after a step in which each token draws.
struct Chains {
  int depth = 0;                // the drafts for each sequence, whose pages must be reserved
  int shortlist = 0;            // they come from this many of the first tokens
  std::vector<int32_t> states;  // for each sequence, if the drafter is recurrent: one that nothing else uses
};

// Lays arrays end to end, so that one upload serves them all.
class Packer {
 public:
  // A step needs no more than this.
  static size_t most_bytes(int tokens) {
    constexpr size_t for_drafts = size_t{most_drafts + 24} * most_round_tokens;
    return (256 + for_drafts + size_t{27} * tokens) * sizeof(int32_t);
  }

  explicit Packer(void* device_memory) : start_(reinterpret_cast<uintptr_t>(device_memory)) {}

  // Gives their view on the device.
  template <class Value>
  Tensor add(Type type, const std::vector<Value>& values) {
    const size_t offset = bytes_.size();
    const auto bytes = std::as_bytes(std::span(values));
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
    bytes_.resize(round_up(bytes_.size(), size_t{16}));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): there may be no memory
    return Tensor::dense(reinterpret_cast<void*>(start_ + offset), type, {std::ssize(values)});
  }
  const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  std::vector<std::byte> bytes_;
};

class Step {
 public:
  // A run of tokens that the step before has drawn or drafted. They never leave the device.
  struct Carried {
    int token;
    int output;  // of the step before, or the place in its table of drafts
    int count;
    bool is_drafted = false;
  };

  static Step of_shape(const StepShape& shape, const Chains& chains = {});  // for planning

  // Appends tokens of a sequence, from this position on. A sequence is added once.
  void add(int slot, int32_t recurrent_state, int position, std::span<const int32_t> tokens);
  void add_drawn(int slot, int32_t recurrent_state, int position, int earlier_output);
  // These four are for the sequence that was added last.
  // In a recurrent model, the state before each draft goes to one of `earlier_states`.
  void add_drafts(std::span<const int32_t> drafts, std::span<const int32_t> earlier_states);
  void carry_draft(int index, int place);  // that draft comes from the table on the device
  void follow_with(int32_t token) { followers_.back() = token; }  // where it is known, and not drawn
  // For the last positions, in order. Gives the output's number.
  int want(const Output& output);
  void end_with(Chains chains);

  StepShape shape() const;
  int longest() const {
    return lengths_.empty() ? 0 : std::ranges::max(lengths_) + chains_.depth;
  }  // of its sequences
  std::span<const Output> outputs() const { return outputs_; }
  std::span<const Carried> carried() const { return carried_; }
  blocks::Indices pack(Packer& packer) const;

  // For what follows the draws.
  const Chains& chains() const { return chains_; }
  bool draws_all() const;
  const std::vector<int32_t>& positions() const { return positions_; }
  const std::vector<int32_t>& token_states() const { return token_states_; }
  const std::vector<int32_t>& followers() const { return followers_; }
  std::vector<Carried> drawn_followers() const;  // from this step's own outputs
  std::vector<Output> first_outputs() const;     // of each sequence, if all draw

 private:
  void append(std::span<const int32_t> tokens);

  Chains chains_;
  bool has_drafts_ = false;
  int reach_ = 0;
  std::vector<int32_t> ids_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> token_slots_;
  std::vector<int32_t> token_states_;
  std::vector<int32_t> followers_;
  std::vector<int32_t> starts_;
  std::vector<int32_t> lengths_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> recurrent_states_;
  std::vector<int32_t> output_rows_;
  std::vector<int32_t> output_positions_;
  std::vector<int32_t> output_starts_;
  std::vector<Output> outputs_;
  std::vector<Carried> carried_;
};

}  // namespace gatefuse::engine
