// One device's share of a model that runs: its weights, its state and its stream.
#pragma once

#include "engine/buffers.h"
#include "weights/host_layers.h"
#include "weights/host_lookups.h"

namespace gatefuse::engine {

// Each queues a part of a step.
using Parts = std::vector<std::function<void()>>;

// All that it is given must outlive it.
class Stage {
 public:
  // `host` is needed only if the share has an expert cache.
  Stage(const models::Model& model, const Setup& setup, const Share& share, Device& device,
        weights::HostExperts* host, bool may_pin, const weights::Progress& progress);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() { finish(); }

  const Share& share() const { return share_; }
  Device& device() const { return device_; }
  void* stream() const { return stream_.get(); }
  const Execution& execution() const { return execution_; }
  const state::Memory& state() const { return buffers_.state; }
  void* arguments() const { return buffers_.arguments; }
  std::byte* scratch_end() const { return static_cast<std::byte*>(buffers_.scratch) + share_.scratch_bytes; }
  program::Uploads& uploads() { return uploads_; }
  const std::optional<weights::HostLayers>& host_layers() const { return host_layers_; }

  // Their memory lasts as long as the stage.
  Allocate state_allocator();
  Allocate work_allocator();

  blocks::Pass pass_of(program::Program& program, const StepShape& shape) const;
  void compile(const std::vector<program::Segment>& segments, bool records, Parts& parts);
  void begin_step(const state::Changes& changes, const Packer& packed);
  void check();  // that the host has served the step
  void finish() noexcept;

 private:
  const Share& share_;
  Device& device_;
  Arithmetic arithmetic_;
  weights::PlacedCatalog weights_;
  std::vector<Handle> memory_;
  LayerBuffers buffers_;
  Handle stream_;
  Execution execution_;
  program::Uploads uploads_;
  std::optional<weights::HostLayers> host_layers_;
  std::optional<weights::HostLookups> host_lookups_;
};

}  // namespace gatefuse::engine
