// A model whose sequences the caller keeps: token ids in, logits or sampled tokens out, one step at a time.
#pragma once

#include "engine/runner.h"
#include "state/saved_state.h"

namespace gatefuse::engine {

// Tokens to append to one sequence.
struct Feed {
  int sequence = 0;
  std::span<const int32_t> tokens;
  int logit_rows = 0;          // how many of the last tokens get logits
  float* logits = nullptr;     // [logit_rows, vocabulary]
  Sampling sampling;           // without penalties or biases
  int32_t* sampled = nullptr;  // if given, it gets a token to follow the last one
};

// One call at a time. The device, and the file if reads_file(), must outlive it.
class Decoder {
 public:
  // Refuses what the constructor would refuse before it loads weights, and allocates nothing.
  static Setup plan(const models::Model& model, const Device& device, const Options& options);

  Decoder(const models::Model& model, Device& device, const Options& options);

  const models::Model& model() const { return runner_.model(); }
  const Setup& setup() const { return runner_.setup(); }
  bool reads_file() const { return runner_.reads_file(); }  // or else all weights were uploaded
  Runner& runner() { return runner_; }                      // for benchmarks

  // A call that is refused changes nothing. If the device fails midway or the file has changed, the sequences
  // that were fed are emptied.
  void step(std::span<const Feed> feeds);

  int length(int sequence) const;
  // A recurrent model can only be emptied.
  void truncate(int sequence, int length);

  size_t saved_bytes(int sequence) const { return saved_.bytes(checked(sequence)); }
  void save(int sequence, std::span<std::byte> bytes) const { saved_.save(checked(sequence), bytes); }
  void restore(int sequence, std::span<const std::byte> bytes) { saved_.restore(checked(sequence), bytes); }

 private:
  struct Chunk;

  int checked(int sequence) const;
  void check(std::span<const Feed> feeds) const;
  void add(Chunk& chunk, const Feed& feed, int first, int count);
  // Gives a sequence whose logits were not usable, if there is one.
  std::optional<int> run(const Chunk& chunk);

  Runner runner_;
  state::Sequences sequences_;
  state::SavedStates saved_;
};

}  // namespace gatefuse::engine
