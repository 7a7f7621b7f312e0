#include "device/device.h"

#include <chrono>
#include <cstring>

#include "base/pages.h"

namespace gatefuse {
namespace {

Checker checked(const DeviceInfo& device, const Operation& operation, Scrutiny scrutiny) {
  Checker checker(operation_name(operation), scrutiny);
  std::visit(
      [&](const auto& arguments) {
        arguments.check(checker);
        if constexpr (requires { arguments.is_fused(); }) {
          const bool is_gated = std::holds_alternative<GatedDelta>(operation) ||
                                std::holds_alternative<CachedAttention>(operation);
          if (arguments.is_fused() && !(is_gated ? device.fuses_gates : device.fuses))
            fail(Status::unsupported, device.name, " has no fused ", arguments.name);
        }
      },
      operation);

  return checker;
}

}  // namespace

Plan Device::plan(const Operation& operation) const {
  return checked(info(), operation, Scrutiny::shapes).writes_anything() ? plan_checked(operation) : Plan{};
}

bool Device::admit(const Operation& operation, const Execution& execution) const {
  const Checker checker = checked(info(), operation, Scrutiny::addresses);
  if (!checker.writes_anything()) return false;
  const size_t needed = plan_checked(operation).workspace_bytes;
  const size_t given = execution.workspace != nullptr ? execution.workspace_bytes : 0;
  checker.require(given >= needed, "workspace", "expected at least ", needed, " bytes, got ", given);
  checker.check_overlap(Tensor::dense(execution.workspace, Type::i8, {static_cast<int64_t>(needed)}));
  return true;
}

void Device::run(const Operation& operation, const Execution& execution) {
  if (admit(operation, execution)) run_checked(operation, execution);
}

Handle Device::allocate(size_t bytes) {
  return {allocate_pages(bytes), [bytes](void* memory) { free_pages(memory, bytes); }};
}

Handle Device::reserve(size_t bytes) {
  if (!info().host_memory) return allocate(bytes);
  return {reserve_pages(bytes), [bytes](void* memory) { free_pages(memory, bytes); }};
}

void Device::upload(void* device_memory, const void* host_memory, size_t bytes, void* /*stream*/) {
  if (bytes != 0) std::memcpy(device_memory, host_memory, bytes);
}

void Device::download(void* host_memory, const void* device_memory, size_t bytes, void* /*stream*/) {
  if (bytes != 0) std::memcpy(host_memory, device_memory, bytes);
}

void Device::queue_copies(Direction direction, std::span<const Copy> copies, void* stream) {
  for (const auto& [to, from, bytes] : copies) {
    if (direction == Direction::download) {
      download(to, from, bytes, stream);
    } else {
      upload(to, from, bytes, stream);
    }
  }
}

Event Device::mark(void* /*stream*/) {
  return [] {};
}

Handle Device::create_stream() { return {}; }

void Device::synchronize(void* /*stream*/) {}

Replay Device::record(std::span<const Operation> operations, const Execution& execution) {
  std::vector<Operation> admitted;
  for (const Operation& operation : operations) {
    if (admit(operation, execution)) admitted.push_back(operation);
  }
  return [this, execution, admitted = std::move(admitted)] {
    for (const Operation& operation : admitted) run_checked(operation, execution);
  };
}

std::vector<StageTime> Device::profile(std::span<const Operation> operations, const Execution& execution) {
  std::vector<StageTime> stages;
  for (const Operation& operation : operations) {
    const auto start = std::chrono::steady_clock::now();
    run(operation, execution);
    synchronize(execution.stream);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    add_stage_time(stages, operation_name(operation), elapsed.count());
  }
  return stages;
}

Limits Device::measure_limits() {
  fail(Status::unsupported, "the device ", info().name, " has no limits to measure");
}

void add_stage_time(std::vector<StageTime>& stages, const char* name, double seconds) {
  for (StageTime& stage : stages) {
    if (stage.name == name) {
      stage.seconds += seconds;
      return;
    }
  }
  stages.push_back({name, seconds});
}

}  // namespace gatefuse
