// Owns a model's memory on its devices, and queues steps there.
#pragma once

#include <deque>

#include "engine/draft_program.h"
#include "engine/handover.h"
#include "engine/logit_reader.h"
#include "program/recordings.h"
#include "state/saved_state.h"

namespace gatefuse::engine {

// What a step will have drawn. It is valid until the step after the next is queued.
struct Results {
  Event ready;
  Draws draws;
  Tensor drafts;  // i32 [depth, sequences]: what was drafted after the step before
};

// One thread at a time. The device, and the file if reads_file(), must outlive it.
class Runner {
 public:
  Runner(models::Model model, Device& device, Setup setup, const weights::Progress& progress);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  const models::Model& model() const { return model_; }
  const Setup& setup() const { return setup_; }
  const Buffers& buffers() const { return buffers_; }
  std::vector<state::PlacedPart> state_parts() const;
  // Both are of the device with the head, on which each step begins and ends.
  void* stream() const { return stages_.back().stream(); }
  program::Uploads& uploads() { return stages_.back().uploads(); }
  int64_t replayed_steps() const { return replayed_steps_; }
  // If the CPU computes, queueing a step is doing it, and the weights are read from the file as it goes.
  bool computes_on_host() const { return device_.info().host_memory || setup_.host_layers() != 0; }
  bool reads_file() const {
    return computes_on_host() || setup_.cached_file_bytes() != 0 || !model_.weights.host_tables.empty();
  }
  void check_file();  // and that the host has served the step
  weights::CacheCounts expert_counts() const;

  // A step is queued in two parts, between which masks may be uploaded. The first computes the logits. If the
  // CPU computes a prompt, `progress` gets the share that is done, and may throw to stop it.
  using Progress = std::function<void(double share)>;
  void queue_pass(const Step& step, const state::Changes& changes, const Progress& progress = {});
  // The second draws the tokens. It waits for the device only if an output wants its logits.
  // In a step with drafts it may be called again, after other masks were uploaded.
  Results queue_draws(const Step& step);
  // A third part follows if the step has drafts, or the model a drafter.
  void queue_drafts(const Step& step);

  // For benchmarks: the operations of a step.
  std::vector<Operation> operations(const StepShape& shape) const;
  // Runs the device's share of the last pass again, which spoils a recurrent state.
  std::vector<StageTime> profile_last_pass();
  std::vector<StageTime> profile_last_drafts();
  std::vector<float> last_draft_logits(int depth);  // of the first sequence

 private:
  // The layers with the first pass through the head, and each further pass through the head.
  using Compiled = std::vector<Parts>;
  // What one stage runs at a stretch.
  struct Leg {
    size_t stage;
    std::vector<program::Segment> segments;

    std::vector<Operation> operations() const;
  };

  std::deque<Stage> open_stages(const weights::Progress& progress);
  std::vector<Leg> emit(const StepShape& shape) const;
  program::Program emit_drafts() const;
  Compiled compile(const StepShape& shape, bool records);
  void queue_carried(std::span<const Step::Carried> runs, const Tensor& ids);
  const Execution& execution() const { return stages_.back().execution(); }

  models::Model model_;
  Device& device_;
  Setup setup_;
  std::optional<weights::HostExperts> host_experts_;
  std::deque<Stage> stages_;         // in the order of their layers
  std::vector<Handover> handovers_;  // to each, if there are several
  Buffers buffers_;
  LogitReader logit_reader_;
  std::array<Handle, 2> host_draws_;  // for the step that the caller reads, and the one that runs

  program::Recordings<StepShape, Compiled> recordings_;
  program::Recordings<DraftShape, Parts> draft_recordings_;
  int64_t replayed_steps_ = 0;
  // Of the last step:
  StepShape shape_;
  Compiled unrecorded_;
  const Compiled* compiled_ = nullptr;
  Draws draws_;
  std::vector<Sample> samples_;
  std::optional<DraftProgram> draft_program_;
  Tensor drafts_;
};

}  // namespace gatefuse::engine
