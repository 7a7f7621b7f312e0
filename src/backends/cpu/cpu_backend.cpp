#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/kernel_sets.h"
#include "backends/cpu/limits.h"
#include "backends/cpu/operators.h"
#include "base/cpu_allowance.h"
#include "base/host.h"

namespace gatefuse::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : pool_(options.threads == 0 ? cpu_allowance() : options.threads, options.foreign_threads) {
    info_.name = "cpu";
    info_.description = host_processor_name();
    info_.threads = pool_.threads();
    info_.memory_bytes = host_memory_bytes();
    info_.cache_bytes = host_cache_bytes();
    const std::vector<KernelSet> sets = usable_kernel_sets();
    for (const KernelSet& set : sets) info_.kernel_sets.emplace_back(set.name);
    apply_options(info_, options);
    for (const KernelSet& set : sets) {
      if (info_.kernel_set == set.name) kernels_ = set;
    }
  }

  const DeviceInfo& info() const override { return info_; }

  std::vector<StageTime> profile(std::span<const Operation> operations, const Execution& execution) override {
    std::vector<StageTime> stages;
    for (const Operation& operation : operations) {
      admit(operation, execution,
            [&](const Operation& step, const Execution& own) { launch(step, own, &stages); });
    }
    return stages;
  }

  Limits measure_limits() override { return cpu::measure_limits(*this, kernels_, pool_); }

 private:
  static void dispatch(Context& context, const Operation& operation) {
    std::visit([&](const auto& arguments) { execute(context, arguments); }, operation);
  }

  Plan plan_checked(const Operation& operation) const override {
    Context context{kernels_, pool_.threads()};
    dispatch(context, operation);
    return {context.arena.bytes(), context.kernel_name};
  }

  void run_checked(const Operation& operation, const Execution& execution) override {
    launch(operation, execution, nullptr);
  }

  void launch(const Operation& operation, const Execution& execution, std::vector<StageTime>* stages) {
    Team team(pool_);
    const auto start = std::chrono::steady_clock::now();
    Context context{kernels_, pool_.threads(), Arena(execution.workspace), &team, stages, start};
    dispatch(context, operation);
    // An operator without stages of its own is one stage.
    if (context.stage_start == start) context.end_stage(operation_name(operation));
  }

  ThreadPool pool_;
  DeviceInfo info_;
  KernelSet kernels_{};
};

}  // namespace

Backend backend() {
  return {"cpu",
          [] {
            return Census{1, ""};
          },
          [](int /*index*/, const DeviceOptions& options) -> std::unique_ptr<Device> {
            return std::make_unique<CpuDevice>(options);
          }};
}

}  // namespace gatefuse::cpu
