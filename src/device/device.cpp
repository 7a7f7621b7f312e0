#include "device/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/pages.h"
#include "device/plain_forms.h"

namespace gatefuse {
namespace {

Checker checked(const Operation& operation, Scrutiny scrutiny) {
  Checker checker(operation_name(operation), scrutiny);
  std::visit([&](const auto& arguments) { arguments.check(checker); }, operation);
  return checker;
}

}  // namespace

// The steps run one after another, so they share what the temporaries leave.
Plan Device::plan_steps(const Operation& operation) const {
  Plan whole;
  const auto add = [&](const Operation& step, const Execution& /*execution*/) {
    const Plan plan = plan_checked(step);
    whole.workspace_bytes = std::max(whole.workspace_bytes, plan.workspace_bytes);
    if (step.index() == operation.index()) whole.kernel = plan.kernel;
  };
  const size_t temporaries = for_each_step(info(), operation, {}, std::cref(add));
  whole.workspace_bytes += temporaries;
  return whole;
}

Plan Device::plan(const Operation& operation) const {
  return checked(operation, Scrutiny::shapes).writes_anything() ? plan_steps(operation) : Plan{};
}

void Device::admit(const Operation& operation, const Execution& execution, const StepVisitor& visit) const {
  const Checker checker = checked(operation, Scrutiny::addresses);
  if (!checker.writes_anything()) return;
  const size_t needed = plan_steps(operation).workspace_bytes;
  const size_t given = execution.workspace != nullptr ? execution.workspace_bytes : 0;
  checker.require(given >= needed, "workspace", "expected at least ", needed, " bytes, got ", given);
  checker.check_overlap(Tensor::dense(execution.workspace, Type::i8, {static_cast<int64_t>(needed)}));
  for_each_step(info(), operation, execution, visit);
}

void Device::run(const Operation& operation, const Execution& execution) {
  admit(operation, execution,
        [this](const Operation& step, const Execution& own) { run_checked(step, own); });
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
  std::vector<std::pair<Operation, Execution>> steps;
  for (const Operation& operation : operations) {
    admit(operation, execution,
          [&](const Operation& step, const Execution& own) { steps.emplace_back(step, own); });
  }
  return [this, steps = std::move(steps)] {
    for (const auto& [step, own] : steps) run_checked(step, own);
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
