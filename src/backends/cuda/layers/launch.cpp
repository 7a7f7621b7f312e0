#include "backends/cuda/layers/launch.h"

#include <algorithm>
#include <array>

namespace gatefuse::cuda::layers {

std::shared_ptr<void> Mails::take(Device& device, void* stream, size_t bytes) {
  const std::lock_guard lock(mutex_);
  std::erase_if(of_streams_, [](const auto& entry) { return entry.second.memory.expired(); });
  Mail& mail = of_streams_[stream];
  std::shared_ptr<void> memory = mail.memory.lock();
  if (!memory || mail.bytes < bytes) {
    memory = device.allocate(bytes);
    mail = {memory, bytes};
  }
  return memory;
}

Launch::Launch(const Plan& plan, Device& device, Mails& mails, void* stream)
    : operations_(plan.operations),
      names_(plan.names),
      arguments_(plan.arguments),
      opening_(plan.opening),
      shared_bytes_(plan.shared_bytes),
      stages_(device.allocate(plan.stages.size() * sizeof(Stage))),
      mail_(mails.take(device, stream, plan.opening.words * sizeof(float))) {
  device.upload(stages_.get(), plan.stages.data(), plan.stages.size() * sizeof(Stage), stream);
  arguments_.stages = static_cast<const Stage*>(stages_.get());
  arguments_.mail = opening_.mail = static_cast<float*>(mail_.get());
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel()),
                             cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_),
        "prepare a kernel");
}

void Launch::queue(const Gpu& gpu, const Execution& execution, Timeline* timeline) const {
  Launcher(gpu, execution, nullptr)
      .launch(opening_kernel(), {blocks_of(gpu.multiprocessors), 1024}, opening_);
  uint64_t* clocks = nullptr;
  if (timeline != nullptr) {
    clocks = timeline->clocks + timeline->stages.size();
    timeline->stages.insert(timeline->stages.end(), names_.begin(), names_.end());
  }
  // A cooperative launch starts only when all its blocks have room, whatever else runs on the GPU.
  Arguments arguments = arguments_;
  // NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion): CUDA takes their addresses
  std::array<void*, 2> parameters{&arguments, &clocks};
  check(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel()), blocks_of(gpu.multiprocessors),
                                    Block::threads, parameters.data(), shared_bytes_,
                                    static_cast<cudaStream_t>(execution.stream)),
        "launch a model's layers");
}

std::map<size_t, Launch> find_launches(const Gpu& gpu, std::span<const Operation> operations, Device& device,
                                       Mails& mails, void* stream) {
  // Freeing memory waits for the GPU, which must not be waiting for the host meanwhile.
  const auto asks_host = [](const Operation& operation) {
    const auto* layer = std::get_if<MoeLayer>(&operation);
    return layer != nullptr && layer->cached.relay != nullptr;
  };
  std::map<size_t, Launch> launches;
  if (std::ranges::any_of(operations, asks_host)) return launches;
  for (size_t first = 0; first < operations.size();) {
    const std::optional<Plan> plan = plan_layers(gpu, operations.subspan(first));
    if (plan) launches.try_emplace(first, *plan, device, mails, stream);
    first += plan ? plan->operations : 1;
  }
  return launches;
}

}  // namespace gatefuse::cuda::layers
