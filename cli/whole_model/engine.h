// What the whole-model benchmark asks of gatefuse, and of a peer.
#pragma once

#include <optional>

#include "engine/decoder.h"

namespace gatefuse::cli {

class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  // Afterwards there are at least this many sequences, all empty.
  virtual void reserve(int context, int sequences) = 0;
  // Of all sequences. False if the model cannot go back.
  virtual bool rewind(int length) = 0;
  // Appends an equal share of the ids to each of the first sequences, and gives the logits of the last
  // `logit_rows` tokens of each. They are valid until the next call.
  virtual std::span<const float> step(std::span<const int32_t> ids, int sequences, int logit_rows) = 0;
};

class OwnEngine final : public Engine {
 public:
  OwnEngine(models::Model model, Device& device, engine::Options options)
      : model_(std::move(model)), device_(device), options_(std::move(options)) {}

  void reserve(int context, int sequences) override;
  bool rewind(int length) override;
  std::span<const float> step(std::span<const int32_t> ids, int sequences, int logit_rows) override;

  engine::Decoder& decoder() { return *decoder_; }
  int64_t vocabulary() const { return model_.vocabulary(); }

 private:
  models::Model model_;
  Device& device_;
  engine::Options options_;
  std::unique_ptr<engine::Decoder> decoder_;
  std::vector<float> logits_;
};

// How an engine's expert cache has served it from now on.
class ExpertTally {
 public:
  explicit ExpertTally(OwnEngine& engine)
      : runner_(engine.decoder().runner()), before_(runner_.expert_counts()) {}

  weights::CacheCounts counts() const;
  std::string text() const;  // empty without a cache

 private:
  const engine::Runner& runner_;
  weights::CacheCounts before_;
};

}  // namespace gatefuse::cli
