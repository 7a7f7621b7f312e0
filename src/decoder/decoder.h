// A language model with the state of its sequences: token ids in, logits or sampled tokens out.
#pragma once

#include "base/thread_pool.h"
#include "decoder/runner.h"
#include "decoder/sampler.h"

namespace gatefuse::decoder {

// Zeros take the defaults.
struct Options {
  int context = 0;    // the smaller of 8192 and the trained length
  int sequences = 0;  // 1
  int chunk_tokens = 0;
  std::optional<int> host_layers;  // as Placement's; by default, as few as make the rest fit
  size_t device_budget = 0;        // the free memory
  int threads = 0;                 // for the experts on the host, and for sampling
  Arithmetic arithmetic;
  Progress progress;
};

// Checks the options, and fills in their defaults.
Capacity capacity_of(const Model& model, const DeviceInfo& device, const Options& options);
// Refuses what a decoder would refuse before it loads weights, and allocates nothing.
Placement placement_of(const Model& model, const Device& device, const Options& options);

// Tokens to append to one sequence.
struct Feed {
  int sequence = 0;
  std::span<const int32_t> tokens;
  int logit_rows = 0;       // how many of the last tokens get logits
  float* logits = nullptr;  // [logit_rows, vocabulary]
  Sampling sampling;
  int32_t* sampled = nullptr;  // if given, it gets a token to follow the last one
};

// Gets the tokens of a step that are done, which advance within a pass, and their total. On a GPU, done means
// queued.
using StepProgress = std::function<void(double done, int64_t total)>;

// One call at a time. The device, and the file if any weights stay on the host, must outlive it.
class Decoder {
 public:
  Decoder(const Model& model, Device& device, const Options& options);

  const Model& model() const { return runner_.model(); }
  const Capacity& capacity() const { return capacity_; }
  const Placement& placement() const { return placement_; }
  bool is_recurrent() const;
  bool reads_file() const { return reads_file_; }  // or else all weights were uploaded

  // A call that is refused changes nothing. If the device fails midway or the file has changed, the sequences
  // that were fed are emptied. `progress` is called often, except in passes of one token for each sequence,
  // and may throw to stop the step. The sequences then go back to where they were, or are emptied if the
  // model is recurrent.
  void step(std::span<const Feed> feeds, const StepProgress& progress = {});

  int length(int sequence) const;
  // A recurrent model can only be emptied.
  void truncate(int sequence, int length);

  size_t saved_bytes(int sequence) const;
  void save(int sequence, std::span<std::byte> bytes);
  void restore(int sequence, std::span<const std::byte> bytes);

  // For benchmarks: runs the device's share of the last pass again, which spoils a recurrent state.
  std::vector<StageTime> profile_last_pass() { return runner_.profile_last_pass(); }

 private:
  // The part of a feed that one pass takes.
  struct Piece {
    const Feed* feed;
    int first;
    int count;
  };

  void check(std::span<const Feed> feeds) const;
  void run_passes(std::span<const Feed> feeds, const StepProgress& progress);
  void run(std::span<const Piece> pieces, const Runner::PassProgress& progress);
  // What the layers remember of a sequence of this length, in the order in which it is saved.
  std::vector<Tensor> state_views(int sequence, int64_t length) const;

  Capacity capacity_;
  Placement placement_;
  bool reads_file_;
  Runner runner_;
  std::vector<int> lengths_;
  std::atomic<int> spoiled_ = -1;  // a sequence whose logits were not usable in this step
  ThreadPool samplers_;
};

}  // namespace gatefuse::decoder
