// Runs passes through a model that lies on a device, with some of its experts on the CPU.
#pragma once

#include <map>

#include "base/thread_pool.h"
#include "decoder/placement.h"
#include "decoder/program.h"
#include "decoder/visits.h"

namespace gatefuse::decoder {

class Runner {
 public:
  // The model has host views. `threads` are for the experts that stay on the host.
  Runner(Model model, Device& device, const Capacity& capacity, const Placement& placement,
         Arithmetic arithmetic, int threads, const Progress& progress);

  // Gets one output's logits, which are valid during the call. Several of the readers may call it at once.
  using Receiver = std::function<void(int64_t output, std::span<const float> logits)>;
  // Gets the share of a pass that is done or queued, unless the pass is a recording. It may be empty.
  using PassProgress = std::function<void(double share)>;
  void run(const StepShape& shape, std::span<const int32_t> indices, const PassProgress& progress,
           ThreadPool& readers, const Receiver& receive);
  void wait() { device_.synchronize(stream_.get()); }
  std::vector<StageTime> profile_last_pass();

  const Model& model() const { return model_; }
  std::span<const LayerState> states() const { return buffers_.states; }
  // Dense views of the states.
  void download(std::byte* to, const Tensor& from) {
    device_.download(to, from.data, from.bytes(), stream_.get());
  }
  void upload(const Tensor& to, const std::byte* from) {
    device_.upload(to.data, from, to.bytes(), stream_.get());
  }

 private:
  using Pass = std::vector<std::function<void()>>;

  // The device's operations: before each block that runs on the host, and after the last.
  std::vector<std::vector<Operation>> segments(const StepShape& shape) const;
  Pass build(const StepShape& shape, bool recorded);
  std::function<void()> on_host(size_t layer, const Tensor& x);
  static void run_reporting(const Pass& pass, const PassProgress& progress);
  void deliver(int first, int count, ThreadPool& readers, const Receiver& receive);

  Model model_;
  Device& device_;
  Arithmetic arithmetic_;
  size_t host_layers_;
  std::vector<Handle> memory_;
  Buffers buffers_;
  Handle stream_;
  Execution execution_;
  Handle staging_;  // for logits, and for x on its way to the CPU

  std::unique_ptr<Device> cpu_;
  std::optional<Visits> visits_;
  Handle cpu_workspace_;
  size_t cpu_workspace_bytes_ = 0;

  StepShape last_shape_;
  std::map<int, Pass> recordings_;  // of steps with one token for each sequence, by their count
};

}  // namespace gatefuse::decoder
