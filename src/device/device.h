// What a back end implements. Its methods may be called from several threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/foreign_threads.h"
#include "ops/operation.h"

namespace gatefuse {

struct DeviceOptions {
  int threads = 0;  // CPU only; 0 takes all that the process may use
  // One of DeviceInfo::kernel_sets, to be used wherever it can serve. Empty leaves the choice to the device.
  std::string kernel_set;
  ForeignThreads foreign_threads;  // CPU only
  std::string passed_over;         // for DeviceInfo
};

struct DeviceInfo {
  std::string name;             // "cpu", "cuda:0", "vulkan:0" or "reference"
  std::string description;      // the hardware
  bool host_memory = true;      // whether operators take ordinary host pointers
  bool fuses = false;           // whether it takes the fused forms of Linear, ResidualNorm and QkNormRope
  bool fuses_gates = false;     // and that of CachedAttention; see plain_forms.h
  bool fuses_delta = false;     // and that of GatedDelta
  bool fuses_adapters = false;  // and a small Adapter in Linear
  bool relays = false;          // whether operators reach staging memory, and a MoeLayer may have a Relay
  int threads = 0;
  size_t memory_bytes = 0;
  size_t largest_allocation = SIZE_MAX;  // where the driver limits it apart from the memory
  size_t cache_bytes = 0;                // the last level
  bool cache_is_assumed = false;         // the device does not say, so benchmarks allow for a large one
  std::string kernel_set;                // the one in use
  std::vector<std::string> kernel_sets;  // all that this hardware runs, the default first
  std::string kernel_set_reason;         // why that is the default, where it is not plain
  std::string passed_over;               // the better hardware that "auto" could not use, and why
};

struct Plan {
  // Depends on shapes, types and options only, and also serves the same call with fewer tokens.
  size_t workspace_bytes = 0;
  const char* kernel = "none";
};

struct Execution {
  void* stream = nullptr;     // the back end's own handle, such as a cudaStream_t; null is its default
  void* workspace = nullptr;  // device memory, at any alignment and with any contents
  size_t workspace_bytes = 0;
};

struct StageTime {
  std::string name;
  double seconds = 0;
};

struct Limits {
  double read_bytes_per_second = 0;
  double operations_per_second = 0;  // of the unit that fast matmuls use; a multiply-add counts as two
  double copy_bytes_per_second = 0;  // read and written together; 0 where it is not measured
};

// Device memory or a stream, which is released with its handle. It must not outlive its device.
using Handle = std::unique_ptr<void, std::function<void(void*)>>;
// Queues recorded operations again, on the stream that they were recorded with.
using Replay = std::function<void()>;
// Waits for all that was queued before it was made, and throws if the device failed.
using Event = std::function<void()>;

using StepVisitor = std::function<void(const Operation& step, const Execution& execution)>;

enum class Direction { upload, download, within };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Both check the arguments first, and throw Status::unsupported with the reason if the device cannot
  // serve them. Planning looks at no address. Running allocates nothing and does not wait for a GPU.
  Plan plan(const Operation& operation) const;
  void run(const Operation& operation, const Execution& execution);

  // The defaults of these serve a device that works in host memory and finishes within run().
  virtual Handle allocate(size_t bytes);
  // The same, but host memory is taken from the system only as it is written.
  virtual Handle reserve(size_t bytes);
  // Host memory that copies reach at their full speed.
  virtual Handle allocate_staging(size_t bytes) { return Device::allocate(bytes); }
  // Lets the device read this host memory as if it were staging memory, at the address that the handle gives.
  // Null if it cannot.
  virtual Handle pin(std::span<const std::byte> /*memory*/) { return {}; }
  // Copies are ordered on the stream, and complete on return.
  virtual void upload(void* device_memory, const void* host_memory, size_t bytes, void* stream);
  virtual void download(void* host_memory, const void* device_memory, size_t bytes, void* stream);
  // These are ordered too, but only queued. Their host memory comes from allocate_staging(), and is in use
  // until a later event. No copy of a call may write what another reads or writes.
  virtual void queue_copies(Direction direction, std::span<const Copy> copies, void* stream);
  // Queued uploads of many pieces, for a device that has nothing else to do meanwhile.
  virtual void queue_gather(std::span<const Copy> copies, void* stream) {
    queue_copies(Direction::upload, copies, stream);
  }
  virtual Event mark(void* stream);
  // What is queued on `stream` from now on waits for all that is queued on `other` so far.
  virtual void queue_wait(void* /*stream*/, void* /*other*/) {}
  virtual Handle create_stream();  // null where all work runs in the order of the calls
  virtual void synchronize(void* stream);
  // Runs nothing. The execution's stream must come from create_stream().
  virtual Replay record(std::span<const Operation> operations, const Execution& execution);

  // Runs the operations, and gives each stage's time summed over them, in order of first appearance.
  virtual std::vector<StageTime> profile(std::span<const Operation> operations, const Execution& execution);
  virtual Limits measure_limits();
  // What could be allocated now, as far as the device tells.
  virtual size_t free_memory() const { return info().memory_bytes; }

  // Further GPUs that were opened with this one, and take a share of a whole model's layers.
  std::vector<std::unique_ptr<Device>> companions;

 protected:
  // These get checked arguments with at least one output value, and a workspace of the planned size.
  virtual Plan plan_checked(const Operation& operation) const = 0;
  virtual void run_checked(const Operation& operation, const Execution& execution) = 0;

  // Makes all of run()'s checks, and then visits what there is to run: the operation, the steps of its plain
  // form, or nothing.
  void admit(const Operation& operation, const Execution& execution, const StepVisitor& visit) const;

 private:
  Plan plan_steps(const Operation& operation) const;
};

// Adds to the stage of that name, or appends it.
void add_stage_time(std::vector<StageTime>& stages, const char* name, double seconds);

}  // namespace gatefuse
